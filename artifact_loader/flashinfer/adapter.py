"""FlashInfer's `get_artifact` and native callback, on our cache. Only verified bytes come out."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from artifact_loader.files import replacing
from artifact_loader.manifest import read_manifests
from artifact_loader.registry import Registry
from artifact_loader.settings import parse_switch, read_settings
from artifact_loader.store.layout import TABLES, blob_name, digests_in
from artifact_loader.store.mirrors import Answer, explain
from artifact_loader.store.objects import wanted_file
from artifact_loader.store.search import Search
from artifact_loader.transports import open_store
from artifact_loader.transports.folder import FolderStore
from kernel_meta.errors import (
    ArtifactError,
    FormatError,
    IntegrityError,
    KernelNotFound,
    StoreUnavailable,
)
from kernel_meta.names import check_path, parse_digest
from kernel_meta.table import Table

# A library calls back for as long as the process lives, also into a callback that was replaced.
_callbacks: list[object] = []


class CubinLoader:
    """Looks in everything local, then in the manifest's remote stores, then in the repository."""

    def __init__(
        self,
        manifest: str | os.PathLike[str] | None = None,
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        settings = read_settings(environment)
        if parse_switch("FLASHINFER_NO_DOWNLOAD", environment.get("FLASHINFER_NO_DOWNLOAD", "")):
            settings, self._why_offline = settings._replace(offline=True), "FLASHINFER_NO_DOWNLOAD"
        else:
            self._why_offline = "ARTIFACT_LOADER_OFFLINE" if settings.offline else ""
        folder = environment.get("FLASHINFER_CUBIN_DIR", "").strip()
        repository = environment.get("FLASHINFER_CUBINS_REPOSITORY", "").strip()
        self._folders = [FolderStore(os.path.abspath(folder))] if folder else []
        self._repositories = [open_store(repository, settings)] if repository else []
        ambient = (one for path in settings.manifests for one in read_manifests(path))
        self._registries = [
            Registry(one, settings) for one in ([manifest] if manifest else ambient)
        ]
        self._search = Search(self._repositories, settings)
        self._reads_any_table = manifest is None
        self._pulled: dict[str, Table] = {}

    def get_artifact(self, name: str, sha256: str, session: object = None) -> bytes:
        """Raises an ArtifactError where FlashInfer's gives empty bytes. `session` is not used.

        FlashInfer goes on to open some files by path, so they are also put into its folder.
        """
        return self._get(name, sha256, copy_to=self._folders)

    def setup_cubin_loader(self, library_path: str | os.PathLike[str]) -> None:
        """Answer a native module's requests for cubins. A failure is logged, and gives it none."""
        import ctypes
        import logging

        try:
            library = ctypes.CDLL(os.fspath(library_path))
            register, hand_over = (
                library.FlashInferSetCubinCallback,
                library.FlashInferSetCurrentCubin,
            )
        except (OSError, AttributeError) as error:
            raise ArtifactError(f"{library_path} is not a FlashInfer module: {error}") from None
        hand_over.argtypes, hand_over.restype = (ctypes.c_char_p, ctypes.c_int), None

        def provide(name: bytes, sha256: bytes) -> None:
            # The library keeps the previous cubin until told otherwise, and has no error channel.
            hand_over(b"", 0)
            try:
                cubin = self._get(name.decode(), sha256.decode(), copy_to=())
            except ArtifactError as error:
                logging.getLogger("artifact_loader").error("%s", error)
            else:
                hand_over(cubin, len(cubin))

        callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(provide)
        _callbacks.append(callback)
        register(callback)

    def _get(self, name: str, sha256: str, copy_to: Sequence[FolderStore]) -> bytes:
        # FlashInfer joins some paths with a doubled slash.
        path, sha256 = check_path(name.replace("//", "/")), parse_digest(sha256, name)
        answers: list[Answer] = []
        for registry in (one for one in self._registries if one.settings.usage_log):
            # Only a read through a family is recorded, and the log must miss no kernel.
            registry.fetcher.find_local(registry.manifest.pins, sha256)
        if (
            data := self._search.read(wanted_file(path, sha256), self._folders, answers)
        ) is not None:
            return data
        data = self._fetch(path, sha256, answers)
        for folder in copy_to:
            with suppress(OSError), replacing(folder.path(path), durable=False) as file:
                file.write(data)
        return data

    def _fetch(self, path: str, sha256: str, answers: list[Answer]) -> bytes:
        search, wanted = self._search, wanted_file(path, sha256)
        data = search.cache.read_unpacked(sha256, wanted.limit_bytes)
        for registry in self._registries:
            data = data or registry.fetcher.find_local(registry.manifest.pins, sha256)
        if data is None and self._reads_any_table:
            data = self._find_pulled(sha256, answers)
        if data is None:
            data = search.read(wanted, [s for s in self._repositories if s.is_local], answers)
        if data is not None:
            return data
        remarks = []
        for registry in self._registries:
            try:
                return registry.read(sha256)
            except (KernelNotFound, StoreUnavailable, IntegrityError) as error:
                if not self._repositories and registry is self._registries[-1]:
                    raise type(error)(f"cannot get {path}: {error}") from None
                remarks.append(str(error))
        if (data := search.get(wanted, search.remote, answers, blob_name(sha256))) is not None:
            return data
        if self._why_offline:
            remarks.append(f"{self._why_offline} is set, so nothing was downloaded.")
        elif not self._repositories:
            remarks.append("Set FLASHINFER_CUBINS_REPOSITORY, or give CubinLoader a manifest.")
        raise explain(path, answers, "\n".join(remarks))

    def _find_pulled(self, sha256: str, answers: list[Answer]) -> bytes | None:
        """The caller has the hash, so any table in the cache may say where the bytes lie."""
        for pin in digests_in(self._search.cache, TABLES):
            if pin not in self._pulled and (found := self._search.table(pin, [], remote=False)):
                with suppress(FormatError):
                    self._pulled[pin] = Table(found.data)
            blob = self._pulled[pin].blob(sha256) if pin in self._pulled else None
            if blob and (data := self._search.blob(pin, self._pulled[pin], blob, answers, False)):
                return data
        return None


def get_artifact(name: str, sha256: str, session: object = None) -> bytes:
    """`CubinLoader.get_artifact`, with the manifests of ARTIFACT_LOADER_MANIFESTS."""
    return _from_environment().get_artifact(name, sha256)


def setup_cubin_loader(library_path: str | os.PathLike[str]) -> None:
    """`CubinLoader.setup_cubin_loader`, with the manifests of ARTIFACT_LOADER_MANIFESTS."""
    _from_environment().setup_cubin_loader(library_path)


def _from_environment() -> CubinLoader:
    return _loader_for(tuple(os.environ.items()))


@functools.lru_cache(maxsize=1)
def _loader_for(environment: tuple[tuple[str, str], ...]) -> CubinLoader:
    return CubinLoader(environment=dict(environment))
