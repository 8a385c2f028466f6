"""The writable local store. Nothing in it is trusted, and deleting it loses nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from artifact_loader.files import replacing
from artifact_loader.settings import Settings
from artifact_loader.store.layout import blob_name
from artifact_loader.store.verify import sha256_of
from artifact_loader.transports.folder import FolderStore
from kernel_meta.errors import CacheError


class Cache(FolderStore):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.cache)
        self._patience_seconds = settings.timeout_seconds

    def read_unpacked(self, sha256: str, limit_bytes: int) -> bytes | None:
        """Returns verified bytes of what was used before, or None if it must be unpacked."""
        try:
            with open(self.path(blob_name(sha256)), "rb", buffering=0) as file:
                if file.seek(0, 2) > limit_bytes:
                    return None
                file.seek(0)
                data = file.readall()
        except OSError:
            return None
        return data if sha256_of(data) == sha256 else None

    def keep_unpacked(self, sha256: str, data: bytes) -> None:
        """This only saves unpacking next time, so a full or read-only cache is no error."""
        with suppress(OSError), replacing(self.path(blob_name(sha256)), durable=False) as file:
            file.write(data)

    @contextmanager
    def staging(self, name: str) -> Iterator[BinaryIO]:
        """Yields a temporary file that becomes the object if the block succeeds."""
        try:
            with replacing(self.path(name)) as file:
                yield file
        except OSError as error:
            raise self.write_failure(error) from error

    def write_failure(self, error: OSError) -> CacheError:
        return CacheError(
            f"cannot write to the cache {self.location}: {error.strerror}; "
            "make room there, or set ARTIFACT_LOADER_CACHE to a writable folder"
        )

    def write(self, name: str, data: bytes) -> None:
        with self.staging(name) as file:
            file.write(data)
