"""Gives a running FlashInfer its modules, cubins and headers from the catalog.

Callers import FlashInfer's functions by name, so only methods, and the globals that those
functions read, are replaced. A served module looks to FlashInfer like one that it was shipped.
"""

from __future__ import annotations

import ctypes
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from artifact_loader.family import Entry, Family
from artifact_loader.files import replacing
from artifact_loader.flashinfer import recording
from artifact_loader.flashinfer.inputs import Build, holds_modules
from artifact_loader.libraries import recorded
from artifact_loader.libraries.catalog import UNAVAILABLE, Catalog
from artifact_loader.runtime import modules
from kernel_meta.arch import Device, parse_device
from kernel_meta.errors import (
    ArtifactError,
    KernelNotFound,
)


def serve(catalog: Catalog) -> None:
    _Modules(catalog).attach(importlib.import_module("flashinfer.jit.core"))
    _Files(catalog, importlib.import_module("flashinfer.jit.cubin_loader")).attach()


class _Served(str):
    """This is the name by which the dynamic linker knows a mapped module. No file has it."""

    module: Any

    def exists(self) -> bool:
        return True

    def resolve(self) -> _Served:
        return self


class _Modules:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def attach(self, core: Any) -> None:
        spec_type = getattr(core, "JitSpecNvcc", core.JitSpec)
        own_path, write_ninja = spec_type.aot_path.fget, spec_type.write_ninja
        own_load = spec_type.load
        recorder = recording.Recorder(self._catalog, core) if self._catalog.recording else None

        def aot_path(spec: Any) -> Any:
            if isinstance(found := self._find(spec), _Served):
                return found
            if recorder and own_path(spec).exists():
                recorder.note_shipped(spec, own_path(spec))
            return own_path(spec)

        def before_compiling(spec: Any) -> None:
            if isinstance(miss := self._find(spec), ArtifactError):
                if not self._catalog.may_compile:
                    raise miss
                if not recorder:
                    self._catalog.warn(f"FlashInfer compiles {spec.name}, since {miss}")
            write_ninja(spec)
            if recorder:
                recorder.expect(spec)

        def load(spec: Any, so_path: Any = None) -> Any:
            if not isinstance(so_path, _Served):
                return own_load(spec, so_path)
            adapt = getattr(spec, "post_load_adapter", None)
            return adapt(so_path.module) if adapt else so_path.module

        spec_type.aot_path, spec_type.load = property(aot_path), load
        spec_type.write_ninja = before_compiling
        if hasattr(spec_type, "aot_artifacts"):
            env, own_artifacts = core.jit_env, core.jit_env.get_aot_artifacts

            def aot_artifacts(spec: Any) -> Any:
                if isinstance(path := aot_path(spec), _Served):
                    return (env.AOTArtifact("artifact-loader", path, None),)
                return own_artifacts(spec.name)

            def by_name(name: str) -> Any:
                """FlashInfer chooses a MoE module by what is installed, and then by having nvcc."""
                entry, own = next(self._entries(name, []), None), own_artifacts(name)
                if own or not entry or entry["flashinfer"] != _version():
                    return own
                absent = env.FLASHINFER_AOT_DIR / name / f"{name}.so"
                return (env.AOTArtifact("artifact-loader", absent, None),)

            spec_type.aot_artifacts, env.get_aot_artifacts = property(aot_artifacts), by_name

    def _find(self, spec: Any) -> _Served | ArtifactError:
        """FlashInfer asks several times, so a spec keeps the answer until a field of it changes."""
        fields = repr(spec)
        if vars(spec).get("_artifact_loader", [None])[0] != fields:
            spec._artifact_loader = fields, self._load(spec)
        found: _Served | ArtifactError = spec._artifact_loader[1]
        return found

    def _load(self, spec: Any) -> _Served | ArtifactError:
        if getattr(spec, "embedded_cubin_factory", None):
            return KernelNotFound(f"{spec.name} {recording.EMBEDS_CUBINS}")
        build, failures, reasons = Build(spec), list[ArtifactError](), []
        for entry in self._entries(spec.name, failures):
            if not (reason := build.difference(entry)):
                try:
                    return self._map(entry, build)
                except UNAVAILABLE as error:
                    failures.append(error)
                except ArtifactError as error:
                    reason = str(error)
            reasons.append(reason)
        why = f"the nearest entry differs: {reasons[0]}" if reasons else "no module has this name"
        return failures[0] if failures else KernelNotFound(f"{spec.name} is not recorded; {why}")

    def _entries(self, name: str, failures: list[ArtifactError]) -> Iterator[Entry]:
        """It gives one entry for each build, and recorded builds before imported ones."""
        builds: dict[object, Entry] = {}
        for family in recorded("flashinfer", self._catalog.families):
            try:
                if holds_modules(family.table):
                    builds |= {(family, *e.values.values()): e for e in family.select(module=name)}
            except UNAVAILABLE as error:
                failures.append(error)
        yield from sorted(
            builds.values(), key=lambda one: (one["flashinfer"] != _version(), not one["source"])
        )

    def _map(self, entry: Entry, build: Build) -> _Served:
        family = entry.family
        for target in build.targets:
            device = modules.on_this_host(parse_device(Device(target, _driver())), family.table)
            entry = family.resolve(arch=device, **entry.values)
        path = _Served(modules.module_path(entry.row, family.read))
        path.module = modules.load_module(entry.row, family.read)
        recording.note_served(self._catalog)
        return path


class _Files:
    """FlashInfer opens some files by path, so each is also put into its folder."""

    def __init__(self, catalog: Catalog, loader: Any) -> None:
        self._catalog, self._loader = catalog, loader
        self._load, self._download = loader.load_cubin, loader.download_file
        self._missed: set[str] = set()

    def attach(self) -> None:
        self._loader.load_cubin, self._loader.download_file = self._load_cubin, self._download_file

    def _load_cubin(self, path: str, sha256: str) -> Any:
        own = self._load(path, sha256)
        # This comes first whatever FlashInfer has, since a usage log must miss no file.
        data = self._first(lambda one: one.fetcher.find_local({one.name: one.pin}, sha256))
        if not own and data is None and path not in self._missed:
            data = self._fetch(path, lambda one: sha256 if one.table.blob(sha256) else None)
        if data is not None and not own:
            _put(path, data)
        if self._catalog.recording and data is not None:
            recording.note_served(self._catalog)
        elif self._catalog.recording and own:
            recording.note_file(self._catalog, self._name(path), path, own)
        return own if own or data is None else data

    def _download_file(self, source: str, destination: str, *args: Any, **kwargs: Any) -> Any:
        """FlashInfer fetches some lists of hashes by their path alone."""
        if (path := str(destination)) not in self._missed:
            data = self._fetch(path, lambda one: one.table.file(self._name(path)))
            if data is not None and _put(path, data):
                return True
        return self._download(source, destination, *args, **kwargs)

    def _fetch(self, path: str, hash_in: Callable[[Family], str | None]) -> bytes | None:
        failures: list[ArtifactError] = []

        def read(family: Family) -> bytes | None:
            try:
                return family.read(sha256) if (sha256 := hash_in(family)) else None
            except UNAVAILABLE as error:
                failures.append(error)
                return None

        if (data := self._first(read)) is not None:
            return data
        miss = failures[0] if failures else KernelNotFound(f"no family has {self._name(path)}")
        if not self._catalog.may_compile:
            # If a module's callback raises, the module goes on with the cubin that it had before.
            for library in list(self._loader.dll_cubin_handlers):
                ctypes.CDLL(library).FlashInferSetCurrentCubin(b"", 0)
            raise miss
        self._missed.add(path)
        if not self._catalog.recording:
            self._catalog.warn(f"FlashInfer looks for a file itself, since {miss}")
        return None

    def _first(self, read: Callable[[Family], bytes | None]) -> bytes | None:
        """A family of imported cubins may have any name, but Triton's hold none."""
        families = self._catalog.families
        others = recorded("triton", families)
        found = (read(family) for family in families if family not in others)
        return next((data for data in found if data is not None), None)

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._loader.FLASHINFER_CUBIN_DIR)


def _driver() -> int | None:
    """This does not initialise CUDA, so a process that only builds modules may still fork."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value or None


def _version() -> object:
    return importlib.import_module("flashinfer").__version__


def _put(path: str, data: bytes) -> bool:
    with suppress(OSError):
        with replacing(path, durable=False) as file:
            file.write(data)
        return True
    return False
