"""Writes chosen blobs out in each of the forms that can be carried away."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from artifact_loader.files import TEMPORARY_SUFFIX, writing_output
from artifact_loader.manifest import (
    EXPORTED_NAME,
    SIGNATURE_SUFFIX,
    Manifest,
    read_signatures,
)
from artifact_loader.store.layout import ROOT, blob_name
from artifact_loader.sync.bundles import check_replaceable, file_digest, write_bundle
from artifact_loader.sync.holdings import Holdings
from artifact_loader.sync.meter import Meter
from artifact_loader.sync.selection import Part
from artifact_loader.sync.sources import Sources
from artifact_loader.sync.transfer import Transfer
from artifact_loader.sync.wheels import write_wheel
from artifact_loader.transports import without_secrets
from artifact_loader.transports.folder import FolderStore
from kernel_meta.errors import InputError
from kernel_meta.names import check_path


class Exporter:
    """Each form holds the chosen blobs and no others."""

    def __init__(self, sources: Sources, manifest: Manifest, meter: Meter | None = None) -> None:
        self._sources = sources
        self._manifest = manifest
        self._meter = meter or Meter()

    def bundle(self, parts: Sequence[Part], path: str, part_bytes: int | None = None) -> list[str]:
        check_replaceable(path)
        path = os.path.realpath(path) if os.path.islink(path) else path
        with _scratch(os.path.dirname(path)) as store:
            self._fill(parts, store)
            return write_bundle(Path(store.location), path, part_bytes)

    def wheel(self, parts: Sequence[Part], folder: str, name: str, version: str | None) -> str:
        with _scratch(folder) as store:
            self._fill(parts, store)
            return write_wheel(Path(store.location), folder, name, version)

    def folder(self, parts: Sequence[Part], path: str, unpacked: bool = False) -> None:
        """Adds to what is there. With `unpacked`, each blob and table is a plain file as well."""
        store = FolderStore(os.path.abspath(path))
        if store.has(EXPORTED_NAME) and not os.path.isdir(store.path(ROOT)):
            raise InputError(f"{path} is not an export, and its {EXPORTED_NAME} would be lost")
        self._fill(parts, store)
        if unpacked:
            # A reader hashes these, and a rerun mends one that a crash cut.
            plain = FolderStore(store.location, durable=False)
            Holdings(store, parts, self._meter, lambda h, data: plain.write(blob_name(h), data))
            for pin, table, _ in parts:
                plain.write(blob_name(pin), self._sources.table_bytes(pin, table.name))

    def tree(self, parts: Sequence[Part], folder: str) -> list[Part]:
        """Puts each file at the path that it was imported from. Returns the parts as written."""
        # A library uses none of its kernels without the lists and headers, which have no target.
        parts = [
            part._replace(blobs=part.blobs | {b.sha256 for b in part.table.blobs if not b.arch})
            for part in parts
            if part.table.files
        ]
        if not parts:
            raise InputError("no chosen family was imported from a tree, so none has paths")
        tree, lacking = FolderStore(folder, durable=False), dict[str, list[str]]()
        for part in parts:
            for path, sha256 in part.table.files.items():
                if sha256 in part.blobs and file_digest(tree.path(check_path(path))) != sha256:
                    lacking.setdefault(sha256, []).append(path)

        def write(sha256: str, data: bytes) -> None:
            for path in lacking[sha256]:
                tree.write(path, data)

        wanted = [part._replace(blobs=part.blobs.intersection(lacking)) for part in parts]
        with _scratch(folder) as store:
            Transfer(self._sources, store, self._meter).run(wanted)
            Holdings(store, wanted, self._meter, write)
        return parts

    def _fill(self, parts: Sequence[Part], store: FolderStore) -> None:
        _refuse_secrets(self._manifest)
        Transfer(self._sources, store, self._meter, exact=True).run(parts)
        save_manifest(self._manifest, store.path(EXPORTED_NAME))


def save_manifest(manifest: Manifest, path: str) -> None:
    """As it is, so that its signature still holds."""
    with writing_output(path) as file:
        file.write(manifest.text.encode())
    if os.path.isfile(path) and (signatures := read_signatures(manifest)):
        with writing_output(path + SIGNATURE_SUFFIX) as file:
            file.write(signatures.encode())


def _refuse_secrets(manifest: Manifest) -> None:
    for store in manifest.stores:
        if without_secrets(store) != store:
            raise InputError(
                f"{manifest.path} holds credentials for {without_secrets(store)}, which an export "
                "would carry along; give them in ARTIFACT_LOADER_TOKENS or netrc instead"
            )


@contextmanager
def _scratch(folder: str) -> Iterator[FolderStore]:
    """Beside the output, since /tmp is often small and a rename cannot leave a filesystem."""
    os.makedirs(folder or ".", exist_ok=True)
    with tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, ".", folder or ".") as scratch:
        yield FolderStore(os.path.abspath(os.path.join(scratch, "store")), durable=False)
