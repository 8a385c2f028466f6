"""Finds the blocks that may hold a blob, and doubts an index once it has led nowhere."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from artifact_loader.store.downloads import Downloads, Wanted, read_whole
from artifact_loader.store.index import BlockRef, Index, read_index
from artifact_loader.store.layout import index_name
from artifact_loader.store.mirrors import Answer, Exhausted
from artifact_loader.transports.base import Missing, Store, Transient
from kernel_meta import limits
from kernel_meta.errors import IntegrityError


def wanted_index(pin: str) -> Wanted[Index]:
    return Wanted(index_name(pin), limits.INDEX_BYTES, read_index)


def merge_index(store: Store, pin: str, index: Index) -> None:
    """One try at adding to a store's index. It writes nothing if there is nothing to add."""

    def read(name: str) -> Index | None:
        with suppress(Missing, IntegrityError):
            return read_whole(store, wanted_index(pin)._replace(name=name))
        return None

    def merged(drafts: Sequence[str] = ()) -> bytes | None:
        held, whole = read(index_name(pin)), index
        for draft in drafts:
            whole = whole.merged_over(read(draft))
        return None if held and held.knows(whole) else whole.merged_over(held).encode()

    store.update(index_name(pin), merged)


class Indexes:
    def __init__(self, downloads: Downloads) -> None:
        self._downloads = downloads
        self._local: dict[str, tuple[object, Index, list[Answer]]] = {}

    def local(self, pin: str, answers: list[Answer]) -> Index:
        """All that the cache and local stores know. Read again when the cache's copy changes."""
        version = self._cached_version(pin)
        known = self._local.get(pin)
        if known is None or known[0] != version or not known[1].blocks:
            index, failures = Index(""), list[Answer]()
            for store in reversed(self._downloads.local):
                with suppress(Exhausted):
                    found = self._downloads.read(wanted_index(pin), [store], failures)
                    index = found.merged_over(index)
            known = self._local[pin] = version, index, failures
        answers += known[2]
        return known[1]

    def candidates(
        self, pin: str, blob_number: int, remote: Sequence[Store], answers: list[Answer]
    ) -> Iterator[BlockRef]:
        """Blocks to try, each once. Later ones cost requests, so stop at the first that serves."""
        index = self.local(pin, [])
        if not index.blocks:
            with suppress(Exhausted):
                index = self._downloads.download(wanted_index(pin), remote, answers)
        elif remote and not index.blocks_for(blob_number):
            # The index of a subset. Of the processes that find so together, one asks.
            with self._downloads.cache.lock(f"{index_name(pin)}.refresh"), suppress(Exhausted):
                index = self.local(pin, [])
                if not index.blocks_for(blob_number):
                    index = self.refresh(pin, remote, answers)
        tried = index.blocks_for(blob_number)
        yield from tried
        # A mirror may be packed in another way, or the index that we hold may be a lie.
        for store in remote:
            if worth_asking(store, index_name(pin), answers):
                with suppress(Exhausted):
                    fresh = self.refresh(pin, [store], answers).blocks_for(blob_number)
                    yield from (block for block in fresh if block not in tried)
                    tried += fresh

    def refresh(self, pin: str, stores: Sequence[Store], answers: list[Answer]) -> Index:
        """The index of the first store that has one, which is also added to the cache's."""
        fresh = self._downloads.read(wanted_index(pin), stores, answers)
        merge_index(self._downloads.cache, pin, fresh)
        return fresh

    def _cached_version(self, pin: str) -> object:
        with suppress(OSError):
            status = os.stat(self._downloads.cache.path(index_name(pin)))
            return status.st_ino, status.st_mtime_ns, status.st_size
        return None


def worth_asking(store: Store, name: str, answers: Sequence[Answer]) -> bool:
    return not any(
        answer.store is store and (answer.name == name or isinstance(answer.error, Transient))
        for answer in answers
    )
