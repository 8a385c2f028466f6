"""A store in a local or mounted folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from artifact_loader.files import replacing
from artifact_loader.transports.base import Missing, Readable, Store, StoreFailure


class FolderStore(Store):
    is_local = True
    _patience_seconds: float | None = None

    def __init__(self, folder: str, durable: bool = True) -> None:
        self.location = folder
        self._durable = durable

    def path(self, name: str) -> str:
        return f"{self.location}/{name}"

    @contextmanager
    def open(self, name: str) -> Iterator[Readable]:
        with _as_store_failure(), open(self.path(name), "rb") as file:
            yield file

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path(name))

    def size(self, name: str) -> int:
        with _as_store_failure():
            return os.path.getsize(self.path(name))

    def names(self, folder: str) -> list[str]:
        try:
            found = os.listdir(self.path(folder))
        except OSError:
            return []
        return [f"{folder}/{name}" for name in sorted(found)]

    def write(self, name: str, data: bytes) -> None:
        try:
            with replacing(self.path(name), self._durable) as file:
                file.write(data)
        except OSError as error:
            raise StoreFailure(f"cannot write {self.path(name)}: {error.strerror}") from error

    def update(self, name: str, change: Callable[[], bytes | None]) -> None:
        with self.lock(name):
            super().update(name, change)

    def lock(self, name: str) -> AbstractContextManager[Callable[[], None]]:
        from artifact_loader.locks import work_lock

        return work_lock(self.path(name), self._patience_seconds)

    def discard(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self.path(name))


@contextmanager
def _as_store_failure() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise Missing("no such file") from None
    except OSError as error:
        raise StoreFailure(str(error.strerror)) from error
