"""Removes files from the cache: only those with names of ours, and only by unlinking them.

So it is safe beside readers, which keep what they have open and fetch again what they miss.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from artifact_loader.files import TEMPORARY_SUFFIX
from artifact_loader.manifest import Manifest
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings
from artifact_loader.store import layout
from artifact_loader.store.blocks import check_blobs
from artifact_loader.store.cache import Cache
from artifact_loader.store.index import Block, cover
from artifact_loader.store.objects import Wanted
from artifact_loader.store.search import Search
from artifact_loader.sync.sources import Sources
from artifact_loader.transports.base import Store
from kernel_meta.errors import ArtifactError, InputError, StoreUnavailable
from kernel_meta.table import Table

# What names a thing goes before the thing.
_FOLDERS = (layout.TABLES, layout.INDEXES, layout.BLOBS, layout.BUILDS, layout.BLOCKS)
_OBJECT = r"[0-9a-f]{64}"
_TEMPORARY = rf"\.([0-9a-f]+\.edit-)?[0-9a-f]{{16}}\{TEMPORARY_SUFFIX}"
_LEFTOVER = rf"{_TEMPORARY}|{_OBJECT}(\.refresh)?\.lock"
_ABANDONED_SECONDS = 3600
_ABANDONED_IMPORT_SECONDS = 24 * 3600


class CachedFile(NamedTuple):
    name: str
    size: int
    used_at: float
    is_leftover: bool
    """It is a temporary file or a lock, whose writer may be alive."""


class Collected(NamedTuple):
    removed_files: int
    removed_bytes: int
    kept_files: int
    kept_bytes: int


def cached_files(folder: str) -> Iterator[CachedFile]:
    for kind in _FOLDERS:
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(f"{folder}/{kind}"):
                is_leftover = bool(re.fullmatch(_LEFTOVER, name))
                with suppress(FileNotFoundError):
                    status = os.lstat(f"{folder}/{kind}/{name}")
                    if stat.S_ISREG(status.st_mode) and (
                        is_leftover or re.fullmatch(_OBJECT, name)
                    ):
                        used_at = max(status.st_atime, status.st_mtime)
                        yield CachedFile(f"{kind}/{name}", status.st_size, used_at, is_leftover)


def collect(
    settings: Settings,
    keep: Sequence[Manifest] = (),
    max_bytes: int | None = None,
    dry_run: bool = False,
) -> Collected:
    """With `max_bytes`, what no manifest pins goes only as far as needed, least recent first."""
    files = list(cached_files(settings.cache))  # This comes first, so that later arrivals stay.
    abandoned = time.time() - _ABANDONED_SECONDS
    doomed = [file for file in files if file.is_leftover and file.used_at < abandoned]
    if keep or max_bytes is not None:
        _refuse_a_store(settings, keep)
        pinned = _pinned_names(keep, settings) if keep else set()
        spare = [file for file in files if not file.is_leftover and file.name not in pinned]
        excess = _bytes(files) - _bytes(doomed) - (max_bytes or 0)
        # Tables and indexes go last: they are small, and a kernel is of no use without them.
        for file in sorted(spare, key=lambda f: (f.name.startswith(_FOLDERS[:2]), f.used_at)):
            if excess > 0 or not max_bytes:
                doomed.append(file)
                excess -= file.size
    kept = len(files) - len(doomed), _bytes(files) - _bytes(doomed)
    imports = _abandoned_imports(settings.cache)
    sizes = [file.size for file in doomed] + [size for one in imports.values() for size in one]
    if not dry_run:
        for file in sorted(doomed, key=lambda file: _FOLDERS.index(os.path.dirname(file.name))):
            Path(settings.cache, file.name).unlink(missing_ok=True)
        for folder in imports:
            shutil.rmtree(folder, ignore_errors=True)
    return Collected(len(sizes), sum(sizes), *kept)


def needed_blocks(search: Search, store: Store, blobs: Set[str]) -> set[str]:
    """Names enough blocks of a local store to hold the blobs, so that a second copy can go."""

    def is_intact(block: Block) -> bool:
        wanted = Wanted(layout.block_name(block.sha256), block.size, check_blobs, block.sha256)
        return search.read(wanted, [store], []) is not None

    blocks = search.unlisted(store, blobs)
    needed = cover(blocks, blobs)
    # A copy must not go in favour of one that is damaged.
    spare = {blob for block in set(blocks) - set(needed) for blob in block.blobs} & blobs
    damaged = (b for b in needed if not spare.isdisjoint(b.blobs) and not is_intact(b))
    doubtful = {blob for block in damaged for blob in block.blobs} & blobs
    needed += [block for block in blocks if not doubtful.isdisjoint(block.blobs)]
    return {layout.block_name(block.sha256) for block in needed}


def release_names(pins: Iterable[str]) -> set[str]:
    kinds = layout.table_name, layout.index_name, layout.blob_name
    return {name_of(pin) for pin in pins for name_of in kinds}


def _refuse_a_store(settings: Settings, keep: Sequence[Manifest]) -> None:
    stores = [*settings.stores, *(store for manifest in keep for store in manifest.stores)]
    is_named = os.path.realpath(settings.cache) in map(os.path.realpath, stores)
    if is_named or Cache(settings).holds_a_store():
        raise InputError(
            f"the cache {settings.cache} is also a store, which may hold the only copy of a "
            "release; set ARTIFACT_LOADER_CACHE to another folder, or use `gc --store` on this one"
        )


def _pinned_names(keep: Sequence[Manifest], settings: Settings) -> set[str]:
    # The manifests only say what stays, so they need no signature.
    settings = settings._replace(offline=True, trusted_keys=())
    sources = Sources.of([Registry(manifest, settings) for manifest in keep])
    tables: dict[str, Table] = {}
    awaited = set()
    for manifest in keep:
        for family, pin in manifest.pins.items():
            try:
                tables[pin] = sources.families(manifest, [family])[0].table
            except StoreUnavailable:
                awaited.add(family)
    # An awaited release may share any blob with an older one, which an air gap cannot fetch again.
    for pin in _cached_pins(sources.cache) if awaited else ():
        with suppress(ArtifactError):
            if (table := Table(sources.table_bytes(pin, pin))).name in awaited:
                tables[pin] = table
    blobs = {blob.sha256 for table in tables.values() for blob in table.blobs}
    names = release_names([*tables, *(pin for one in keep for pin in one.pins.values())])
    return names | set(map(layout.blob_name, blobs)) | needed_blocks(sources, sources.cache, blobs)


def _cached_pins(cache: Cache) -> set[str]:
    return {*layout.digests_in(cache, layout.TABLES), *layout.digests_in(cache, layout.INDEXES)}


def _abandoned_imports(cache: str) -> dict[Path, list[int]]:
    """`kernel-meta import` of a URL works in such a folder. Each comes with its files' sizes."""
    found, abandoned = {}, time.time() - _ABANDONED_IMPORT_SECONDS
    for folder in Path(cache, layout.IMPORTS).glob(".*"):
        with suppress(OSError):
            status, is_ours = folder.lstat(), re.fullmatch(_TEMPORARY, folder.name)
            if is_ours and stat.S_ISDIR(status.st_mode) and status.st_mtime < abandoned:
                found[folder] = [p.lstat().st_size for p in folder.rglob("*") if p.is_file()]
    return found


def _bytes(files: Sequence[CachedFile]) -> int:
    return sum(file.size for file in files)
