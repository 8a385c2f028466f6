"""The stores that a bulk job reads from, nearest first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from artifact_loader.manifest import Manifest
from artifact_loader.parallel import map_in_threads
from artifact_loader.settings import Settings
from artifact_loader.store.downloads import Downloads, Wanted
from artifact_loader.store.fetcher import Pinned, open_table, wanted_table, wanted_unpacked_table
from artifact_loader.store.frames import pack_frame
from artifact_loader.store.index import Index
from artifact_loader.store.indexes import wanted_index, worth_asking
from artifact_loader.store.inventory import Block, Inventory
from artifact_loader.store.layout import block_name, index_name
from artifact_loader.store.mirrors import Answer, Exhausted, Mirrors, explain
from artifact_loader.sync.locating import PlainFile, at_hand, blocks_in, plain_files
from artifact_loader.sync.meter import REQUESTS_AT_ONCE
from artifact_loader.sync.selection import Part
from artifact_loader.transports.base import Missing, Store
from kernel_meta.errors import ArtifactError

T = TypeVar("T")


class Offer(NamedTuple):
    """Things that some stores are said to have."""

    stores: Sequence[Store]
    blocks: Sequence[Block] = ()
    files: Sequence[PlainFile] = ()


class Sources:
    def __init__(
        self,
        stores: Sequence[Store],
        settings: Settings,
        reads_cache: bool = True,
        fills_cache: bool = True,
    ) -> None:
        """`reads_cache` brings in data wheels too."""
        self.downloads = Downloads(stores, settings)
        self.downloads.mirrors = Mirrors(gives_up=True)
        self.local = self.downloads.local if reads_cache else [s for s in stores if s.is_local]
        self.remote = self.downloads.remote
        self.indexes: dict[str, Index] = {}
        """By pin, all that the stores which were asked have said."""
        self._offline = settings.offline
        self._fills_cache = fills_cache and reads_cache
        self._packed_tables: dict[str, bytes] = {}

    def get(self, wanted: Wanted[T], stores: Sequence[Store], answers: list[Answer]) -> T:
        """`stores` are all local or all remote. `accept` gets a checked file that can seek."""
        if self._fills_cache and not all(store.is_local for store in stores):
            return self.downloads.download(wanted, stores, answers)
        return self.downloads.buffer(wanted, stores, answers)

    def families(self, manifest: Manifest, names: Sequence[str]) -> list[Pinned]:
        def family(name: str) -> Pinned:
            pin = manifest.pins[name]
            return Pinned(pin, open_table(self.table_bytes(pin, name), name, manifest.path))

        return map_in_threads(family, names, REQUESTS_AT_ONCE)

    def table_bytes(self, pin: str, family: str) -> bytes:
        wanted, answers = wanted_table(pin), list[Answer]()

        def accept(file: Any) -> bytes:
            data = wanted.accept(file)
            file.seek(0)
            self._packed_tables[pin] = file.read()
            return data

        for attempt, stores in (
            (wanted._replace(accept=accept), self.local),
            (wanted_unpacked_table(pin), self.local),
            (wanted._replace(accept=accept), self.remote),
        ):
            with suppress(Exhausted):
                return self.get(attempt, stores, answers)
        told = [a for a in answers if a.name == wanted.name or not isinstance(a.error, Missing)]
        raise self.failure(f"the table of {family}", told)

    def packed_table(self, part: Part) -> bytes:
        if part.pin not in self._packed_tables:
            data = self.table_bytes(part.pin, part.table.name)
            if part.pin not in self._packed_tables:
                return pack_frame(data)
        return self._packed_tables[part.pin]

    def offers(
        self, parts: Sequence[Part], lacking: Set[str], skip: Store, answers: list[Answer]
    ) -> Iterator[Offer]:
        """Each costs more than the last. The caller shrinks `lacking`, and stops when it can."""

        def unfinished() -> list[Part]:
            return [part for part in parts if not part.blobs.isdisjoint(lacking)]

        for store in (store for store in self.local if store.location != skip.location):
            listed = self._listed(unfinished(), [store], answers)
            yield Offer([store], list(at_hand(listed, store)))
            yield Offer([store], Inventory(store).blocks())
            yield Offer([store], files=plain_files(parts, store, lacking))
            # So that the message names a block which should have been there.
            for block in listed:
                name = block_name(block.sha256)
                if not lacking.isdisjoint(block.blobs) and not store.has(name):
                    answers.append(Answer(store, name, Missing("no such file")))
        if packed := [store for store in self.remote if not _is_foreign(store, parts)]:
            yield Offer(packed, self._listed(unfinished(), packed, answers))
        # A mirror may be packed in another way, or the first index may be a subset's or a lie.
        for store in packed:
            asked = [p for p in unfinished() if worth_asking(store, index_name(p.pin), answers)]
            yield Offer([store], self._listed(asked, [store], answers, fresh=True))
        for store in self.remote:
            yield Offer([store], files=plain_files(parts, store, lacking))

    def failure(self, item: str, answers: Sequence[Answer], items: str = "") -> ArtifactError:
        skipped = self._offline and not all(store.is_local for store in self.downloads.stores)
        why = "ARTIFACT_LOADER_OFFLINE is set, so no remote store was asked." if skipped else ""
        return explain(item, answers, "\n".join(filter(None, [items, why])))

    def _listed(
        self,
        parts: Sequence[Part],
        stores: Sequence[Store],
        answers: list[Answer],
        fresh: bool = False,
    ) -> list[Block]:
        get = self.downloads.buffer if fresh else self.get

        def blocks(part: Part) -> list[Block]:
            with suppress(Exhausted):
                index = get(wanted_index(part.pin), stores, answers)
                self.indexes[part.pin] = index.merged_over(self.indexes.get(part.pin))
                return blocks_in(index, part.table)
            return []

        return [b for found in map_in_threads(blocks, parts, REQUESTS_AT_ONCE) for b in found]


def _is_foreign(store: Store, parts: Sequence[Part]) -> bool:
    """Whether it keeps the blobs as plain files, so that asking it for blocks is of no use."""
    return all(store.plain_names(part.table, min(part.blobs)) for part in parts if part.blobs)
