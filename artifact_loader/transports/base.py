"""What every transport offers, and the ways in which it can fail."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from kernel_meta.errors import StoreUnavailable
from kernel_meta.table import Table

CONNECT_SECONDS = 4.0


class StoreFailure(StoreUnavailable):
    """One store's answer for one object. Its text holds no secret. Asking again will not help."""


class Missing(StoreFailure):
    """The store does not have the object."""


class Transient(StoreFailure):
    """Asking again may help."""

    def __init__(self, message: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class Unreachable(Transient):
    """The store does not answer at all, so other objects should avoid it too."""


def status_failure(status: int, credentials: str, retry_after_seconds: float = 0.0) -> StoreFailure:
    """For an HTTP status. `credentials` says where this kind of store takes them from."""
    if status in (404, 410):
        return Missing(f"HTTP {status}")
    # CDNs in front of kernel stores are known to answer 403 at random for files that exist.
    if status in (403, 408, 425, 429) or status >= 500:
        return Transient(f"HTTP {status}", retry_after_seconds)
    return StoreFailure(f"HTTP {status}" + f"; give credentials in {credentials}" * (status == 401))


class Readable(Protocol):
    def read(self, size: int, /) -> bytes:
        """At most `size` bytes, and none only at the end. Fewer only if the store is remote."""


class Store(ABC):
    location: str
    """Safe to print."""
    is_local: bool = False
    """A local store is read in place, also when offline. Others are downloaded into the cache."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[Readable]:
        """Opening and reading raise StoreFailure."""

    def has(self, name: str) -> bool:
        try:
            with self.open(name):
                return True
        except Missing:
            return False

    def size(self, name: str) -> int:
        with self.open(name) as source:
            return sum(map(len, iter(lambda: source.read(1 << 20), b"")))

    def plain_names(self, table: Table, sha256: str) -> list[str]:
        """Where a store that is laid out in another way keeps this blob as a file of its own."""
        return []

    def names(self, folder: str) -> list[str]:
        """The objects in a folder, if this store can list them. Loading never needs it."""
        return []

    def write(self, name: str, data: bytes) -> None:
        """All or nothing. A damaged object of the same name is replaced."""
        raise StoreUnavailable(
            f"{self.location} cannot be written; publish to the folder or bucket behind it"
        )

    def update(self, name: str, change: Callable[[], bytes | None]) -> None:
        """Writes what `change` makes of the object, if anything.

        Stores that can notice a rival writer wait for it or raise Transient, so that none is lost.
        """
        if (data := change()) is not None:
            self.write(name, data)

    def discard(self, name: str) -> None:  # noqa: B027
        """Removes a damaged object, if this store can."""
