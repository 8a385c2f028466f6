"""Builds a family, and checks every binary against what the family declares of it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from artifact_loader.build.builders.base import BuildJob, Built
from artifact_loader.build.cache import Progress, run_builds
from artifact_loader.build.spec import Spec, Variant
from artifact_loader.settings import read_settings
from artifact_loader.store.cache import Cache
from kernel_meta.binaries import inspect_kernel
from kernel_meta.columns import format_values
from kernel_meta.errors import BinaryError, InputError
from kernel_meta.launch import check_launch, check_row, constant_shared_bytes, size_names
from kernel_meta.model import Blob, Contents, Draft, Json, Kernel, Row
from kernel_meta.table_writer import encode_table
from kernel_meta.userfiles import as_list, check_keys, expect


def build_family(spec: Spec, progress: Progress = lambda done, total: None) -> Draft:
    sizes = size_names(spec.call, spec.columns) if spec.call else []
    about = {"description": spec.description} if spec.description else {}
    contents = Contents(spec.name, list(spec.columns.values()), [], [], {}, spec.call, sizes, about)
    jobs = [jobs_of(spec, variant) for variant in spec.variants]
    _refuse_before_building(spec, contents, jobs)
    flat = [job for of_variant in jobs for job in of_variant]
    results = iter(run_builds(flat, Cache(read_settings()), progress))
    assembler = _Assembler(spec)
    rows = [
        assembler.row(variant, of_variant, list(islice(results, len(of_variant))))
        for variant, of_variant in zip(spec.variants, jobs, strict=True)
    ]
    contents = contents._replace(rows=rows, blobs=assembler.blobs)
    return Draft(contents, lambda sha256: assembler.sources[sha256]().image)


def _refuse_before_building(
    spec: Spec, contents: Contents, jobs: Sequence[Sequence[BuildJob]]
) -> None:
    """Twins need no binary to be seen, and a build can take an hour."""
    rows = [
        Row(variant.arch, variant.values, (Kernel(f"variant {number}", ""),), variant.guard)
        for number, (variant, of_variant) in enumerate(zip(spec.variants, jobs, strict=True), 1)
        if not any("file" in job.build for job in of_variant)  # Toolkits may differ.
    ]
    encode_table(contents._replace(rows=rows))


def jobs_of(spec: Spec, variant: Variant) -> list[BuildJob]:
    where = f"{spec.path}: launch {variant.launch}"
    kernels = as_list(expect(spec.launches[variant.launch], dict, where).get("kernels", []))
    if not kernels:
        raise InputError(f"{where} has no [[launch.{variant.launch}.kernels]]")
    jobs = []
    for kernel in kernels:
        description = dict(expect(kernel, dict, f"{where}: each kernel"))
        build = expect(description.pop("build", None), dict, f"{where}: each kernel's build")
        named = f"{spec.name} {variant.arch} {format_values(variant.values)}".rstrip()
        folder = spec.path.parent
        jobs.append(BuildJob(named, folder, build, *variant[:2], spec.call, description))
    return jobs


class _Assembler:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._launches: dict[str, Json] = {}
        self.blobs: list[Blob] = []
        self.sources: dict[str, Callable[[], Built]] = {}

    def row(
        self, variant: Variant, jobs: Sequence[BuildJob], results: Sequence[Callable[[], Built]]
    ) -> Row:
        kernels, descriptions, guards, min_driver = [], [], [variant.guard], 0
        workspaces: list[Json] = []
        for job, result in zip(jobs, results, strict=True):
            built = result()
            where = job.text("file") or job.where
            facts = inspect_kernel(built.image, built.symbol, job.arch, where)
            kernels.append(facts.kernel._replace(shared_bytes=built.shared_bytes))
            descriptions.append(built.description or job.description)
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
        if spec.call is None:
            where += " (the family has no [call], so it launches from raw bytes)"
            check_keys(spec.launches[name], where, ["kernels"])
            if len(kernels) > 1:
                raise InputError(f"{where} can have only one kernel")
            check_keys(kernels[0], where, optional=["shared_bytes"])
            expect(kernels[0].get("shared_bytes", 0), int, f"{where}: shared_bytes")
            return None
        launch = {**spec.launches[name], "kernels": kernels}
        if workspaces:
            launch["workspaces"] = [*as_list(launch.get("workspaces", [])), *workspaces]
        key = json.dumps(launch, default=str)
        if key not in self._launches:
            self._launches[key] = check_launch(launch, spec.call, spec.columns, where)
        return self._launches[key]
