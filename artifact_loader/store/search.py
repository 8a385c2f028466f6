"""The one search for tables and blobs. Everything local comes before any remote store.

Nothing that it lists is trusted: whoever reads from a place hashes what arrives.
"""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import nullcontext, suppress
from functools import partial
from itertools import compress
from typing import NamedTuple, Self, TypeVar

from artifact_loader.parallel import REQUESTS_AT_ONCE, map_in_threads
from artifact_loader.settings import Settings
from artifact_loader.store.blocks import read_blob
from artifact_loader.store.cache import Cache
from artifact_loader.store.index import Block, Index, Inventory, merge_index, wanted_index
from artifact_loader.store.layout import (
    BLOBS,
    DATA_FOLDER,
    blob_name,
    block_name,
    digests_in,
    index_name,
    paths_by_hash,
)
from artifact_loader.store.mirrors import Answer, Mirrors, explain
from artifact_loader.store.objects import (
    StoredTable,
    Wanted,
    copy_checked,
    read_object,
    wanted_file,
    wanted_table,
)
from artifact_loader.transports.base import Missing, Store, StoreFailure, Transient
from artifact_loader.transports.folder import FolderStore
from kernel_meta import limits
from kernel_meta.errors import IntegrityError
from kernel_meta.model import Blob
from kernel_meta.table import Table

T = TypeVar("T")
Need = tuple[str, Table, frozenset[str]]
"""A need is a pin, its table, and the hashes of some of its blobs."""

# Listing a large cache for each cold read would cost more than the download.
_INVENTORY_SECONDS = 1.0


class PlainFile(NamedTuple):
    name: str
    blob: Blob

    @property
    def wanted(self) -> Wanted[bytes]:
        return wanted_file(self.name, self.blob.sha256, self.blob.size)


class Place(NamedTuple):
    """Some stores, all local or all remote, and what they are said to have."""

    stores: Sequence[Store]
    blocks: Sequence[Block] = ()
    files: Sequence[PlainFile] = ()


class Search:
    is_bulk = False
    """A lazy read waits for no flush: a file that a power loss tears is only fetched again."""

    def __init__(
        self,
        stores: Sequence[Store],
        settings: Settings,
        reads_cache: bool = True,
        fills_cache: bool = True,
    ) -> None:
        """`reads_cache` brings in the data wheels too."""
        self.cache = Cache(settings, durable=self.is_bulk)
        self.mirrors = Mirrors(gives_up=self.is_bulk)
        self.local = [store for store in stores if store.is_local]
        if reads_cache:
            self.local = [self.cache, *self.local, *installed_stores()]
        self.remote = [] if settings.offline else [store for store in stores if not store.is_local]
        self.skips_remote = settings.offline and not all(store.is_local for store in stores)
        self.remote_by_pin: dict[str, list[Store]] = {}
        """A pin that is listed here is asked for at these remote stores alone."""
        self._fills_cache = fills_cache and reads_cache
        self._tables: dict[str, StoredTable] = {}
        self._indexes: dict[str, dict[str, tuple[object, Index]]] = {}
        self._inventories: dict[str, Inventory] = {}
        self._paths: dict[str, dict[str, list[str]]] = {}

    def table(self, pin: str, answers: list[Answer], remote: bool = True) -> StoredTable | None:
        """Returns None if no store has it intact, with what each one said added to `answers`."""
        if found := self.read(wanted_table(pin), self.local, answers):
            return found
        unpacked, said = wanted_file(blob_name(pin), pin, limits.TABLE_BYTES), list[Answer]()
        if data := self.read(unpacked, self.local, said):
            return StoredTable(data)
        answers += (answer for answer in said if not isinstance(answer.error, Missing))
        return self.get(wanted_table(pin), self._remote_for(pin) if remote else [], answers)

    def blob(
        self,
        pin: str,
        table: Table,
        blob: Blob,
        answers: list[Answer],
        remote: bool = True,
        keep_unpacked: bool = True,
    ) -> bytes | None:
        """Returns verified bytes from the first place that has them."""
        one, tried = frozenset([blob.sha256]), set[tuple[Store, str, int]]()
        for stores, blocks, files in self.places([(pin, table, one)], one, answers, remote):
            for block in blocks:
                untried = [store for store in stores if (store, *block[:2]) not in tried]
                tried.update((store, *block[:2]) for store in untried)
                # Of a local block, only the part up to the blob is read.
                sha256 = None if stores[0].is_local else block.sha256
                accept = partial(read_blob, blob=blob)
                wanted = Wanted(block_name(block.sha256), block.size, accept, sha256)
                if (data := self.get(wanted, untried, answers)) is not None:
                    if keep_unpacked:
                        self.cache.keep_unpacked(blob.sha256, data)
                    return data
            for file in files:
                data = self.get(file.wanted, stores, answers, blob_name(blob.sha256))
                if data is not None:
                    return data
        return None

    def held(self, needs: Sequence[Need], remote: bool = False) -> set[str]:
        """Returns the blobs that a file is said to hold. Nothing is hashed or downloaded.

        If a `remote` store fails to answer for some blob, that is raised.
        """
        wanted = {sha256 for _, _, blobs in needs for sha256 in blobs}
        lacking, answers = set(wanted), list[Answer]()
        for stores, blocks, files in self.places(needs, lacking, answers, remote):
            if not stores[0].is_local:
                # A mirror of a subset lists blocks that it lacks.
                has = partial(self._has, stores, answers)
                blocks = list(compress(blocks, map_in_threads(has, blocks, REQUESTS_AT_ONCE)))
            lacking.difference_update(*(block.blobs for block in blocks))
            lacking.difference_update(file.blob.sha256 for file in files)
            if not lacking:
                return wanted
        if failed := [a for a in answers if not (a.store.is_local or isinstance(a.error, Missing))]:
            raise explain("the list of what the stores hold", failed)
        return wanted - lacking

    def within(self, stores: Sequence[Store]) -> Self:
        """Returns a search of these stores alone, which shares what this one has learnt."""
        narrow = copy.copy(self)
        narrow.local = [store for store in stores if store.is_local]
        narrow.remote = [store for store in stores if not store.is_local]
        return narrow

    def places(
        self,
        needs: Sequence[Need],
        lacking: Set[str],
        answers: list[Answer],
        remote: bool = True,
        skip: Store | None = None,
    ) -> Iterator[Place]:
        """Each place costs more than the last. The caller may shrink `lacking` between them."""
        local = [store for store in self.local if not skip or store.location != skip.location]
        for store in local:
            listed = self.listed(store, needs, lacking, answers)
            yield Place([store], present(listed, store, answers))
        for store in local:
            # A damaged index is replaced first, or every process would have to list the cache.
            if store.location != self.cache.location or not _has_damaged_index(
                store, needs, answers
            ):
                yield Place([store], self.unlisted(store, lacking, _INVENTORY_SECONDS))
        for store in local:
            yield Place([store], files=self.files(store, needs, lacking))
        if remote:
            yield from self._remote_places(needs, lacking, answers)
            for store in local:
                yield Place([store], self.unlisted(store, lacking))

    def listed(
        self, store: Store, needs: Sequence[Need], lacking: Set[str], answers: list[Answer]
    ) -> list[Block]:
        """Returns the blocks that a store's own indexes name, whether it has them or not."""

        def blocks(need: Need) -> list[Block]:
            pin, table, blobs = need
            index = None if blobs.isdisjoint(lacking) else self.index(pin, [store], answers)
            return index.blocks_with(_among(blobs, lacking), table) if index else []

        workers = 1 if store.is_local else REQUESTS_AT_ONCE
        return [block for found in map_in_threads(blocks, needs, workers) for block in found]

    def unlisted(self, store: Store, lacking: Set[str], age_seconds: float = 0) -> list[Block]:
        """Finds a local store's blocks by their heads, so that one release serves the next."""
        inventory = self._inventories.setdefault(store.location, Inventory(store))
        return present(inventory.holding(lacking, age_seconds), store)

    def files(self, store: Store, needs: Sequence[Need], lacking: Set[str]) -> list[PlainFile]:
        """Finds the blobs that are files of their own: unpacked copies, and those of a tree."""
        unpacked = lacking if store.is_local else set()
        if len(unpacked) > 1:
            unpacked = lacking & set(digests_in(store, BLOBS))
        files: dict[str, Blob] = {}
        for pin, table, blobs in needs:
            paths = self._paths_in(store, pin, table)
            for blob in filter(None, map(table.blob, blobs & (lacking if paths else unpacked))):
                copies = [blob_name(blob.sha256)] if blob.sha256 in unpacked else []
                files |= dict.fromkeys([*copies, *paths.get(blob.sha256, ())], blob)
        found = [PlainFile(*file) for file in sorted(files.items())]
        return [file for file in found if not store.is_local or store.has(file.name)]

    def index(self, pin: str, stores: Sequence[Store], answers: list[Answer]) -> Index | None:
        """Returns the first store's that has one. A remote one is added to the cache's."""
        known = self._indexes.setdefault(pin, {})

        def read(store: Store) -> Index:
            at, version = store.location, _version(store, index_name(pin))
            if at not in known or not store.is_local or known[at][0] != version:
                known[at] = version, read_object(store, wanted_index(pin))
            if self._fills_cache and not store.is_local:
                with suppress(StoreFailure):  # On NFS the cache's copy may be a stale name.
                    merge_index(self.cache, pin, known[at][1])
            return known[at][1]

        return self.mirrors.ask(stores, index_name(pin), read, answers)

    def known_indexes(self, pin: str) -> list[Index]:
        return [index for _, index in list(self._indexes.get(pin, {}).values())]

    def get(
        self, wanted: Wanted[T], stores: Sequence[Store], answers: list[Answer], keep_as: str = ""
    ) -> T | None:
        """Reads local stores in place, and remote ones through the cache if it may be filled."""
        if self._fills_cache and not all(store.is_local for store in stores):
            return self.download(wanted, stores, answers, keep_as)
        return self.read(wanted, stores, answers)

    def read(self, wanted: Wanted[T], stores: Sequence[Store], answers: list[Answer]) -> T | None:
        """Keeps no copy."""
        return self.mirrors.ask(stores, wanted.name, partial(read_object, wanted=wanted), answers)

    def download(
        self, wanted: Wanted[T], stores: Sequence[Store], answers: list[Answer], keep_as: str = ""
    ) -> T | None:
        """Copies into the cache, unless another process has done so before we hold the lock."""
        kept = wanted._replace(name=keep_as or wanted.name)

        def take(store: Store) -> T:
            with self.cache.staging(kept.name) as file:

                def write(chunk: bytes) -> None:
                    try:
                        file.write(chunk)
                    except OSError as error:  # A local store would take the error for its own.
                        raise self.cache.write_failure(error) from error
                    report_progress()

                with store.open(wanted.name) as source:
                    copy_checked(source, wanted, write)
                # We read our own handle, since on NFS the final name may be stale after the rename.
                file.seek(0)
                return wanted.accept(file)

        with self.cache.lock(kept.name) as report_progress:
            if (found := self.read(kept, [self.cache], [])) is not None:
                return found
            return self.mirrors.ask(stores, wanted.name, take, answers)

    def _remote_places(
        self, needs: Sequence[Need], lacking: Set[str], answers: list[Answer]
    ) -> Iterator[Place]:
        by_stores: dict[tuple[Store, ...], list[Need]] = {}
        for pin, table, blobs in needs:
            remote = self._remote_for(pin)
            packed = [s for s in remote if not self._paths_in(s, pin, table).keys() >= blobs]
            by_stores.setdefault(tuple(packed), []).append((pin, table, blobs))
        by_stores.pop((), None)
        for stores, group in by_stores.items():
            blocks = partial(self._likely_blocks, stores, lacking, answers)
            found = map_in_threads(blocks, group, REQUESTS_AT_ONCE)
            yield Place(stores, [block for blocks in found for block in blocks])
            # A mirror may be packed in another way, or the index that we hold may be a lie.
            for store in stores:
                asked = [need for need in group if _worth_asking(store, need[0], answers)]
                yield Place([store], self.listed(store, asked, lacking, answers))
        for store in self.remote:
            own = [need for need in needs if store in self._remote_for(need[0])]
            yield Place([store], files=self.files(store, own, lacking))

    def _likely_blocks(
        self, stores: Sequence[Store], lacking: Set[str], answers: list[Answer], need: Need
    ) -> list[Block]:
        """Asks for an index only if the local ones, which may be of a subset, leave a blob out."""
        pin, table, blobs = need[0], need[1], _among(need[2], lacking)

        def listed_locally() -> tuple[list[Block], bool]:
            blocks = [b for store in self.local for b in self.listed(store, [need], blobs, [])]
            return blocks, not blobs.difference(*(block.blobs for block in blocks))

        blocks, is_whole = listed_locally()
        if is_whole:
            return blocks
        # Of the processes that find so together, only one asks.
        with self.cache.lock(f"{index_name(pin)}.refresh") if self._fills_cache else nullcontext():
            blocks, is_whole = listed_locally()
            index = None if is_whole else self.index(pin, stores, answers)
        return index.blocks_with(blobs, table) if index else blocks

    def _has(self, stores: Sequence[Store], answers: list[Answer], block: Block) -> bool:
        def probe(store: Store) -> bool:
            with store.open(name):
                return True

        name = block_name(block.sha256)
        asked = [s for s in stores if not any(a.store is s and a.name == name for a in answers)]
        return bool(self.mirrors.ask(asked, name, probe, answers))

    def _remote_for(self, pin: str) -> list[Store]:
        return self.remote_by_pin.get(pin, self.remote)

    def _paths_in(self, store: Store, pin: str, table: Table) -> dict[str, list[str]]:
        if store.is_tree and pin not in self._paths:
            self._paths[pin] = paths_by_hash(table)
        return self._paths[pin] if store.is_tree else {}


def installed_stores() -> list[FolderStore]:
    """Finds the stores of data wheels by listing `sys.path`, as importlib.metadata is slow."""
    folders: list[str] = []
    for entry in sys.path:
        root = os.path.abspath(os.path.join(entry, DATA_FOLDER))
        with suppress(OSError):
            folders += (os.path.join(root, name) for name in sorted(os.listdir(root)))
    return list(map(FolderStore, dict.fromkeys(folders)))


def present(
    blocks: Iterable[Block], store: Store, answers: list[Answer] | None = None
) -> list[Block]:
    """Returns the blocks that a local store has, with the size that they have there."""
    found = []
    for block in blocks:
        try:
            found.append(block._replace(size=store.size(block_name(block.sha256))))
        except (StoreFailure, IntegrityError) as error:
            if answers is not None:
                answers.append(Answer(store, block_name(block.sha256), error))
    return found


def _among(blobs: frozenset[str], lacking: Set[str]) -> frozenset[str]:
    """A whole pull lacks everything at first, and a copy of that set would be large."""
    return blobs if blobs <= lacking else blobs & lacking


def _version(store: Store, name: str) -> object:
    if isinstance(store, FolderStore):
        with suppress(OSError):
            status = os.stat(store.path(name))
            return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def _has_damaged_index(store: Store, needs: Sequence[Need], answers: Sequence[Answer]) -> bool:
    damaged = {a.name for a in answers if a.store is store and isinstance(a.error, IntegrityError)}
    return any(index_name(pin) in damaged for pin, _, _ in needs)


def _worth_asking(store: Store, pin: str, answers: Sequence[Answer]) -> bool:
    return not any(
        a.store is store and (a.name == index_name(pin) or isinstance(a.error, Transient))
        for a in answers
    )
