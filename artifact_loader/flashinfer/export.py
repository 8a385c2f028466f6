"""Writes the tree that `FLASHINFER_CUBIN_DIR` expects. Files that are not ours are left alone."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable

from artifact_loader.files import replacing
from artifact_loader.transports.flashinfer import paths_by_hash
from kernel_meta.model import Blob
from kernel_meta.table import Table


class TreeWriter:
    """For one family. Its methods may be called from several threads."""

    def __init__(self, folder: str | os.PathLike[str], table: Table) -> None:
        self._folder = os.fspath(folder)
        self._table = table
        self._paths = paths_by_hash(table)

    def needed(self, selected: Iterable[Blob]) -> list[Blob]:
        """The selection, and the lists and headers without which FlashInfer uses none of it."""
        return sorted({*selected, *(blob for blob in self._table.blobs if not blob.arch)})

    def holds(self, blob: Blob) -> bool:
        """Whether the tree has it intact already, so that a rerun need not fetch it."""
        return all(_has_contents(path, blob) for path in self._files(blob))

    def write(self, blob: Blob, verified_data: bytes) -> None:
        for path in self._files(blob):
            # FlashInfer hashes a file when it loads it, and a rerun mends one that a crash cut.
            with replacing(path, durable=False) as file:
                file.write(verified_data)

    def _files(self, blob: Blob) -> list[str]:
        return [os.path.join(self._folder, path) for path in self._paths.get(blob.sha256, ())]


def _has_contents(path: str, blob: Blob) -> bool:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == blob.sha256
    except OSError:
        return False
