"""A store that is being filled. Each step is retried as a download is, and names what failed."""

from __future__ import annotations

from typing import TypeVar

from artifact_loader.settings import Settings
from artifact_loader.store.downloads import Wanted, read_whole
from artifact_loader.store.index import Index
from artifact_loader.store.indexes import merge_index
from artifact_loader.store.layout import digests_in, index_name
from artifact_loader.store.mirrors import Mirrors
from artifact_loader.transports import open_store
from artifact_loader.transports.base import Missing, Store
from kernel_meta.errors import IntegrityError, StoreUnavailable

T = TypeVar("T")


class Destination:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._insist = Mirrors().insist

    def read_if_intact(self, wanted: Wanted[T]) -> T | None:
        try:
            return self._insist(self.store, wanted.name, "read", lambda s: read_whole(s, wanted))
        except (Missing, IntegrityError):
            return None

    def digests(self, folder: str) -> list[str]:
        return self._insist(self.store, folder, "list", lambda store: digests_in(store, folder))

    def write(self, name: str, data: bytes) -> None:
        self._insist(self.store, name, "write", lambda store: store.write(name, data))

    def merge_index(self, pin: str, index: Index) -> None:
        self._insist(self.store, index_name(pin), "write", lambda s: merge_index(s, pin, index))


def open_destination(location: str, settings: Settings) -> Destination:
    return Destination(open_reachable(location, settings))


def open_reachable(location: str, settings: Settings) -> Store:
    """A store that was named for one job, and so cannot be passed over when offline."""
    store = open_store(location, settings)
    if settings.offline and not store.is_local:
        raise StoreUnavailable(f"cannot reach {store.location}: ARTIFACT_LOADER_OFFLINE is set")
    return store
