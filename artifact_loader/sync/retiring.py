"""Lists the releases in a store, and removes those that no manifest pins."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from artifact_loader.manifest import EXPORTED_NAME, Manifest, read_manifests
from artifact_loader.parallel import REQUESTS_AT_ONCE, map_in_threads
from artifact_loader.settings import Settings
from artifact_loader.store import layout
from artifact_loader.store.destination import Destination
from artifact_loader.store.index import Block, Index, wanted_index
from artifact_loader.store.objects import wanted_table
from artifact_loader.store.search import Search
from artifact_loader.sync.garbage import needed_blocks, release_names
from artifact_loader.transports.base import Listed
from kernel_meta.errors import InputError, IntegrityError
from kernel_meta.table import Table

# What names a thing goes before the thing.
_FOLDERS = (layout.TABLES, layout.INDEXES, layout.BLOBS, layout.BLOCKS)
# The longer form is the draft of an index.
_OBJECT = re.compile(r"(.*)/([0-9a-f]{64})(\.[0-9a-f]{16})?")


class Release(NamedTuple):
    family: str
    """This is empty if neither its table nor its index is intact."""
    pin: str
    blobs: int | None
    """This many are in its table, if that is intact."""
    held_blobs: int
    stored_bytes: int
    """This counts the blocks that it shares with other releases too."""
    written_at: float | None


class Contents:
    """What a store held at one moment."""

    def __init__(self, store: Destination) -> None:
        self.store = store
        folders = [name for name in _FOLDERS if store.store.is_local or name != layout.BLOBS]
        # Blocks are listed first, so that a block's index is seen if it was there by then.
        listed = [one for folder in reversed(folders) for one in store.listing(folder)]
        self.objects = {one.name: one for one in listed if _OBJECT.fullmatch(one.name)}
        self.tables: dict[str, Table] = {}
        self.indexes: dict[str, Index] = {}
        names = (name for name in self.objects if name.startswith(_FOLDERS[:2]))
        pins = sorted({_digest(name) for name in names})
        releases = map_in_threads(self._release, pins, REQUESTS_AT_ONCE)
        self.releases = sorted(releases, key=lambda one: (one.family, one.written_at or 0))

    def blocks_of(self, pin: str) -> list[str]:
        listed = self.indexes[pin].blocks if pin in self.indexes else ()
        names = dict.fromkeys(layout.block_name(block.sha256) for block in listed)
        return [name for name in names if name in self.objects]

    def held_blobs(self, pin: str) -> set[str]:
        blocks: list[Block] = []
        if pin in self.tables and pin in self.indexes:
            table = self.tables[pin]
            blocks = self.indexes[pin].blocks_with(set(table.digests), table)
        present = (block for block in blocks if layout.block_name(block.sha256) in self.objects)
        return {blob for block in present for blob in block.blobs}

    def _release(self, pin: str) -> Release:
        family, blobs = "", None
        if index := self.store.read_if_intact(wanted_index(pin)):
            # No pin covers an index, and its text may reach a terminal.
            self.indexes[pin], family = index, index.family * index.family.isprintable()
        if found := self.store.read_if_intact(wanted_table(pin)):
            self.tables[pin] = table = Table(found.data)
            family, blobs = table.name, len(table.blobs)
        own = [self.objects[name] for name in release_names([pin]) & self.objects.keys()]
        size = sum(one.size for one in [*own, *map(self.objects.__getitem__, self.blocks_of(pin))])
        written_at = max(filter(None, (one.modified for one in own)), default=None)
        return Release(family, pin, blobs, len(self.held_blobs(pin)), size, written_at)


class Retired(NamedTuple):
    releases: list[tuple[Release, str]]
    """Each comes with the reason why it stays, or with none if it goes."""
    removed: list[Listed]
    kept: list[Listed]


def retire(
    store: Destination,
    manifests: Callable[[], Sequence[Manifest]],
    min_age_seconds: float,
    deletes: bool,
) -> Retired:
    """`manifests` reads them anew, since a pin counts if it was written before we took our turn."""
    manifests()  # A mistake in one is reported before anything is written.
    with store.deleting() if deletes else nullcontext() as delete:
        retired = _plan(Contents(store), manifests(), time.time() - min_age_seconds)
        if delete:
            # One goes at a time, since a registry loses track of tags that are deleted together.
            for folder in _FOLDERS:
                for name in (one.name for one in retired.removed if one.name.startswith(folder)):
                    delete(name)
    return retired


def _plan(contents: Contents, manifests: Sequence[Manifest], recent_since: float) -> Retired:
    store = contents.store.store
    pinned = {item for manifest in manifests for item in manifest.pins.items()}
    if {family for family, _ in pinned}.isdisjoint(one.family for one in contents.releases):
        raise InputError(f"{store.location} holds no family that these manifests pin")
    if store.is_local and store.has(EXPORTED_NAME):
        pinned |= {item for own in read_manifests(store.location) for item in own.pins.items()}
    pins = {pin for _, pin in pinned}
    awaited = {family for family, pin in pinned if pin not in contents.tables}

    def reason(release: Release) -> str:
        if release.pin in pins:
            return "pinned"
        if release.family in awaited:
            return "the pinned release of its family has not arrived"
        return "recent" if (release.written_at or 0) > recent_since else ""

    releases = [(release, reason(release)) for release in contents.releases]
    kept = _needed_names(contents, [release.pin for release, why in releases if why])
    retired = Retired(releases, [], [])
    for one in contents.objects.values():
        # The blocks of a release that is being written have no index yet.
        stays = one.name.partition(".")[0] in kept or (one.modified or 0) > recent_since
        (retired.kept if stays else retired.removed).append(one)
    return retired


def _needed_names(contents: Contents, pins: Iterable[str]) -> set[str]:
    store, names, unlisted = contents.store.store, set[str](), set[str]()
    for pin in pins:
        blobs = (
            {blob.sha256 for blob in contents.tables[pin].blobs}
            if pin in contents.tables
            else set()
        )
        if pin not in contents.indexes and layout.index_name(pin) in contents.objects:
            raise IntegrityError(
                f"{store.location}/{layout.index_name(pin)} is damaged, so we cannot tell which "
                "blocks must stay; publish or mirror that release again"
            )
        names |= {*release_names([pin]), *contents.blocks_of(pin), *map(layout.blob_name, blobs)}
        unlisted |= blobs - contents.held_blobs(pin)
    if store.is_local and unlisted:
        # A local store's blocks serve by their heads too, as after an export of what is new.
        search = Search([store], Settings(cache=""), reads_cache=False)
        names |= needed_blocks(search, store, unlisted)
    return names


def _digest(name: str) -> str:
    return name.rpartition("/")[2].partition(".")[0]
