"""A store in a local or mounted folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from artifact_loader.files import edit, replacing
from artifact_loader.transports.base import Listed, Missing, Readable, Store, StoreFailure


class FolderStore(Store):
    is_local = True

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

    def listing(self, folder: str) -> list[Listed]:
        found = []
        with suppress(Missing), _as_store_failure(), os.scandir(self.path(folder)) as entries:
            for entry in filter(os.DirEntry.is_file, entries):
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    found.append(Listed(f"{folder}/{entry.name}", status.st_size, status.st_mtime))
        return sorted(found)

    def delete(self, name: str) -> None:
        with suppress(Missing), _as_store_failure():
            os.unlink(self.path(name))

    def write(self, name: str, data: bytes) -> None:
        with self._writing(name), replacing(self.path(name), self._durable) as file:
            file.write(data)

    def update(self, name: str, change: Callable[[], bytes | None]) -> None:
        # The first look lets a store that is read-only, and needs no change, pass.
        if change():
            with self._writing(name):
                edit(self.path(name), change)

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreFailure(f"cannot write {self.path(name)}: {error.strerror}") from error


@contextmanager
def _as_store_failure() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise Missing("no such file") from None
    except OSError as error:
        raise StoreFailure(str(error.strerror)) from error
