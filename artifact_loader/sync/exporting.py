"""Writes chosen blobs out in each of the forms that can be carried away."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from artifact_loader.files import TEMPORARY_SUFFIX, writing_output
from artifact_loader.manifest import (
    EXPORTED_NAME,
    SIGNATURE_SUFFIX,
    Manifest,
    read_signatures,
)
from artifact_loader.store.blocks import read_blobs
from artifact_loader.store.inventory import Block
from artifact_loader.store.layout import ROOT, blob_name, block_name
from artifact_loader.sync.bundles import check_replaceable, write_bundle
from artifact_loader.sync.meter import Meter, OnBytes, run_metered
from artifact_loader.sync.selection import Part, blobs_of
from artifact_loader.sync.sources import Sources
from artifact_loader.sync.transfer import Transfer
from artifact_loader.sync.wheels import write_wheel
from artifact_loader.transports import without_secrets
from artifact_loader.transports.folder import FolderStore
from kernel_meta.errors import InputError
from kernel_meta.model import Blob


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
        blocks = self._fill(parts, store)
        if unpacked:
            # A reader hashes these, and a rerun mends one that a crash cut.
            plain = FolderStore(store.location, durable=False)
            self._unpack(
                parts, store, blocks, lambda b, data: plain.write(blob_name(b.sha256), data)
            )
            for part in parts:
                plain.write(
                    blob_name(part.pin), self._sources.table_bytes(part.pin, part.table.name)
                )

    def tree(self, parts: Sequence[Part], folder: str) -> list[Part]:
        """Each file at the path that it was imported from. Returns what that took."""
        from artifact_loader.flashinfer.export import TreeWriter

        if not (parts := [part for part in parts if part.table.files]):
            raise InputError("no chosen family was imported from a tree, so none has paths")
        needed, lacking, writers = [], [], dict[Blob, list[TreeWriter]]()
        for part in parts:
            writer = TreeWriter(folder, part.table)
            blobs = writer.needed(blob for blob in part.table.blobs if blob.sha256 in part.blobs)
            absent = [blob for blob in blobs if not writer.holds(blob)]
            needed.append(part._replace(blobs=frozenset(blob.sha256 for blob in blobs)))
            lacking.append(part._replace(blobs=frozenset(blob.sha256 for blob in absent)))
            for blob in absent:
                writers.setdefault(blob._replace(arch=""), []).append(writer)

        def write(blob: Blob, data: bytes) -> None:
            for writer in writers[blob]:
                writer.write(blob, data)

        with _scratch(folder) as store:
            transfer = Transfer(self._sources, store, self._meter)
            transfer.run(lacking)
            self._unpack(lacking, store, transfer.blocks, write)
        return needed

    def _fill(self, parts: Sequence[Part], store: FolderStore) -> list[Block]:
        _refuse_secrets(self._manifest)
        transfer = Transfer(self._sources, store, self._meter, exact=True)
        transfer.run(parts)
        save_manifest(self._manifest, store.path(EXPORTED_NAME))
        return transfer.blocks

    def _unpack(
        self,
        parts: Sequence[Part],
        store: FolderStore,
        blocks: Sequence[Block],
        take: Callable[[Blob, bytes], None],
    ) -> None:
        wanted = blobs_of(parts)

        def unpack(block: Block, on_bytes: OnBytes) -> None:
            with store.open(block_name(block.sha256)) as source:
                for blob, data in read_blobs(source):
                    if blob.sha256 in wanted:
                        take(blob, data)

        run_metered("unpacking", unpack, blocks, self._meter, remote=False)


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
