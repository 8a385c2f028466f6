"""A store that is being changed. Each step is retried as a download is, and names what failed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from artifact_loader.settings import Settings
from artifact_loader.store.index import Index, merge_index, wanted_index
from artifact_loader.store.layout import INDEXES, digests_in, index_name
from artifact_loader.store.mirrors import Answer, Mirrors
from artifact_loader.store.objects import Wanted, read_object
from artifact_loader.store.verify import sha256_of
from artifact_loader.transports import open_store
from artifact_loader.transports.base import Missing, NoConditionalWrites, Store
from kernel_meta.errors import IntegrityError, StoreUnavailable

T = TypeVar("T")
_MAX_ROUNDS = 8


class Destination:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._mirrors = Mirrors()

    def read(self, wanted: Wanted[T]) -> T:
        return self._retry("read", wanted.name, lambda: read_object(self.store, wanted))

    def read_if_intact(self, wanted: Wanted[T]) -> T | None:
        try:
            return self.read(wanted)
        except (Missing, IntegrityError):
            return None

    def digests(self, folder: str) -> list[str]:
        return self._retry("list", folder, lambda: digests_in(self.store, folder))

    def write(self, name: str, data: bytes) -> None:
        self._retry("write", name, lambda: self.store.write(name, data))

    def merge_index(self, pin: str, index: Index) -> None:
        try:
            self._retry("write", index_name(pin), lambda: merge_index(self.store, pin, index))
        except NoConditionalWrites:
            self._merge_through_drafts(pin, index)

    def _merge_through_drafts(self, pin: str, index: Index) -> None:
        """Each writer leaves a draft first, and merges all drafts after each of its writes.

        So the last one to write restores whatever it replaced, with no lock.
        """
        wanted = wanted_index(pin)
        held = self.read_if_intact(wanted)
        if not (held and held.knows(index)):
            draft = index.merged_over(held).encode()
            self.write(f"{wanted.name}.{sha256_of(draft)[:16]}", draft)
        for _ in range(_MAX_ROUNDS):
            names = self._retry("list", INDEXES, lambda: self.store.names(INDEXES))
            drafts = [wanted._replace(name=n) for n in names if n.startswith(f"{wanted.name}.")]
            whole = index.merged_over(*map(self.read_if_intact, drafts))
            held = self.read_if_intact(wanted)
            if held and held.knows(whole):
                return
            self.write(wanted.name, whole.merged_over(held).encode())
        raise StoreUnavailable(f"others keep changing {wanted.name} at {self.store.location}")

    def _retry(self, verb: str, name: str, step: Callable[[], T]) -> T:
        answers: list[Answer] = []
        if done := self._mirrors.ask([self.store], name, lambda _: [step()], answers):
            return done[0]
        error = answers[-1].error
        raise type(error)(f"cannot {verb} {name} at {self.store.location}: {error}")


def open_destination(location: str, settings: Settings) -> Destination:
    return Destination(open_reachable(location, settings))


def open_reachable(location: str, settings: Settings) -> Store:
    """Opens a store that was named for one job, and so cannot be passed over when offline."""
    store = open_store(location, settings)
    if settings.offline and not store.is_local:
        raise StoreUnavailable(f"cannot reach {store.location}: ARTIFACT_LOADER_OFFLINE is set")
    return store
