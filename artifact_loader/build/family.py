"""Builds a family, and checks every binary against what the family declares of it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from artifact_loader.build.compiling import Builder, Built, Progress, run_builds
from artifact_loader.build.nvrtc import NvrtcBuilder
from artifact_loader.build.spec import BuildJob, CudaBuild, FileBuild, Spec, TritonBuild, Variant
from artifact_loader.build.triton import TritonBuilder
from artifact_loader.settings import Settings, read_settings
from artifact_loader.store.cache import Cache
from kernel_meta import limits
from kernel_meta.binaries import inspect_kernel
from kernel_meta.errors import BinaryError, InputError
from kernel_meta.launch import check_launch, check_row, constant_shared_bytes, size_names
from kernel_meta.model import Blob, Contents, Draft, Json, Kernel, Row
from kernel_meta.table_writer import encode_table
from kernel_meta.userfiles import as_list, parse_record


class _RawKernel(NamedTuple):
    shared_bytes: int = 0


class _RawLaunch(NamedTuple):
    kernels: list[_RawKernel]


def build_family(
    spec: Spec, progress: Progress = lambda done, total: None, settings: Settings | None = None
) -> Draft:
    sizes = size_names(spec.call, spec.columns) if spec.call else []
    about = {"description": spec.description} if spec.description else {}
    contents = Contents(spec.name, list(spec.columns.values()), [], [], {}, spec.call, sizes, about)
    builders: dict[type, Builder] = {CudaBuild: NvrtcBuilder(), TritonBuild: TritonBuilder()}
    jobs = [_split(spec.jobs(variant), builders) for variant in spec.variants]
    _refuse_before_building(spec, contents, jobs)
    flat = [job for of_variant in jobs for job in of_variant]
    work = [(builders[type(job.build)], job) for job in flat if type(job.build) in builders]
    compiled = iter(run_builds(work, Cache(settings or read_settings()), progress))
    results = (
        next(compiled) if type(j.build) in builders else partial(_read_file, j) for j in flat
    )
    assembler = _Assembler(spec)
    rows = [
        assembler.row(variant, of_variant, list(islice(results, len(of_variant))))
        for variant, of_variant in zip(spec.variants, jobs, strict=True)
    ]
    contents = contents._replace(rows=rows, blobs=assembler.blobs)
    return Draft(contents, lambda sha256: assembler.sources[sha256]().image)


def _split(jobs: list[BuildJob[Any]], builders: dict[type, Builder]) -> list[BuildJob[Any]]:
    parts: list[BuildJob[Any]] = []
    for job in jobs:
        builder = builders.get(type(job.build))
        parts += builder.split(job) if builder else [job]
    return [job._replace(number=number) for number, job in enumerate(parts)]


def _read_file(job: BuildJob[FileBuild]) -> Built:
    path = job.folder / job.fill(job.build.file)
    try:
        if path.stat().st_size > limits.BLOB_BYTES:
            raise InputError(f"{path} is over the limit of {limits.BLOB_BYTES} bytes")
        return Built(path.read_bytes(), job.fill(job.build.symbol or "") or None, job.description)
    except OSError as error:
        raise InputError(f"{job.where}: cannot read {path}: {error.strerror}") from None


def _refuse_before_building(
    spec: Spec, contents: Contents, jobs: Sequence[Sequence[BuildJob[Any]]]
) -> None:
    """Twins need no binary to be seen, and a build can take an hour."""
    rows = [
        Row(variant.arch, variant.values, (Kernel(f"variant {number}", ""),), variant.guard)
        for number, (variant, of_variant) in enumerate(zip(spec.variants, jobs, strict=True), 1)
        if not any(isinstance(job.build, FileBuild) for job in of_variant)  # Toolkits may differ.
    ]
    encode_table(contents._replace(rows=rows))


class _Assembler:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._launches: dict[str, Json] = {}
        self.blobs: list[Blob] = []
        self.sources: dict[str, Callable[[], Built]] = {}

    def row(
        self,
        variant: Variant,
        jobs: Sequence[BuildJob[Any]],
        results: Sequence[Callable[[], Built]],
    ) -> Row:
        kernels, descriptions, guards, min_driver = [], [], [variant.guard], 0
        workspaces: list[Json] = []
        for job, result in zip(jobs, results, strict=True):
            built = result()
            where = job.fill(job.build.file) if isinstance(job.build, FileBuild) else job.where
            facts = inspect_kernel(built.image, built.symbol, job.arch, where)
            kernels.append(facts.kernel._replace(shared_bytes=built.shared_bytes))
            descriptions.append(built.description)
            workspaces += built.workspaces
            guards.append(built.guard)
            min_driver = max(min_driver, facts.min_driver)
            self.blobs.append(Blob(facts.kernel.sha256, len(built.image), job.arch))
            self.sources[facts.kernel.sha256] = result
        guards = list(dict.fromkeys(filter(None, guards)))
        guard = guards[0] if len(guards) == 1 else " and ".join(f"({one})" for one in guards)
        launch = self._launch(variant.launch, descriptions, workspaces)
        row = Row(variant.arch, variant.values, tuple(kernels), guard, launch, min_driver)
        if self._spec.call is None:
            shared = [description.get("shared_bytes", 0) for description in descriptions]
        else:
            try:
                check_row(row, self._spec.call, self._spec.columns)
            except BinaryError as error:
                raise BinaryError(f"{jobs[0].where}: {error}") from None
            shared = constant_shared_bytes(row)
        stated = zip(kernels, shared, strict=True)
        return row._replace(
            kernels=tuple(k._replace(shared_bytes=size or k.shared_bytes) for k, size in stated)
        )

    def _launch(self, name: str, kernels: list[Any], workspaces: list[Json]) -> Json | None:
        spec, where = self._spec, f"{self._spec.path}: launch {name}"
        launch = {**spec.launches[name].description, "kernels": kernels}
        if spec.call is None:
            where += " (the family has no [call], so it launches from raw bytes)"
            if len(parse_record(_RawLaunch, launch, where).kernels) > 1:
                raise InputError(f"{where} can have only one kernel")
            return None
        if workspaces:
            launch["workspaces"] = [*as_list(launch.get("workspaces", [])), *workspaces]
        key = json.dumps(launch, default=str)
        if key not in self._launches:
            self._launches[key] = check_launch(launch, spec.call, spec.columns, where)
        return self._launches[key]
