"""Removes files from the cache: only those with names of ours, and only by unlinking them.

So it is safe beside readers, which keep what they have open and fetch again what they miss.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from artifact_loader.files import TEMPORARY_SUFFIX
from artifact_loader.locks import LOCK_SUFFIX
from artifact_loader.manifest import Manifest
from artifact_loader.settings import Settings
from artifact_loader.store import layout
from artifact_loader.store.index import Inventory
from artifact_loader.sync.sources import Sources
from artifact_loader.transports import open_store
from kernel_meta.errors import ArtifactError, StoreUnavailable
from kernel_meta.table import Table

# Within one age, what names a thing goes before the thing.
_FOLDERS = (layout.TABLES, layout.INDEXES, layout.BLOBS, layout.BUILDS, layout.BLOCKS)
_OBJECT = r"[0-9a-f]{64}"
_LEFTOVER = rf"\.[0-9a-f]{{16}}\{TEMPORARY_SUFFIX}|{_OBJECT}(\.refresh)?\{LOCK_SUFFIX}"
_ABANDONED_SECONDS = 3600
_ABANDONED_IMPORT_SECONDS = 24 * 3600


class CachedFile(NamedTuple):
    name: str
    size: int
    used_at: float
    is_leftover: bool
    """A temporary file or a lock, whose writer may be alive."""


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
    most_bytes: int | None = None,
    dry_run: bool = False,
) -> Collected:
    """With `most_bytes`, what no manifest pins goes only as far as needed, least recent first."""
    files = list(cached_files(settings.cache))  # First, so that later arrivals stay.
    abandoned = time.time() - _ABANDONED_SECONDS
    doomed = [file for file in files if file.is_leftover and file.used_at < abandoned]
    if keep or most_bytes is not None:
        pinned = {name for manifest in keep for name in _pinned_names(manifest, settings)}
        spare = [file for file in files if not file.is_leftover and file.name not in pinned]
        excess = _bytes(files) - _bytes(doomed) - (most_bytes or 0)
        # Tables and indexes last: they are small, and a kernel is of no use without them.
        for file in sorted(spare, key=lambda f: (f.name.startswith(_FOLDERS[:2]), f.used_at)):
            if excess > 0 or not most_bytes:
                doomed.append(file)
                excess -= file.size
    if not dry_run:
        for file in sorted(doomed, key=lambda file: _FOLDERS.index(os.path.dirname(file.name))):
            Path(settings.cache, file.name).unlink(missing_ok=True)
        _remove_abandoned_imports(settings.cache)
    kept = len(files) - len(doomed), _bytes(files) - _bytes(doomed)
    return Collected(len(doomed), _bytes(doomed), *kept)


def _pinned_names(manifest: Manifest, settings: Settings) -> set[str]:
    stores = [open_store(location, settings) for location in settings.stores or manifest.stores]
    sources = Sources(stores, settings._replace(offline=True))
    tables: dict[str, Table] = {}
    for family, pin in manifest.pins.items():
        try:
            tables[pin] = sources.families(manifest, [family])[0].table
        except StoreUnavailable:
            # It may share any blob with an older release, and an air gap cannot fetch that again.
            tables |= _cached_releases(sources, family)
    blobs = {blob.sha256 for table in tables.values() for blob in table.blobs}
    blocks = Inventory(sources.cache).blocks()
    names = {layout.block_name(b.sha256) for b in blocks if not blobs.isdisjoint(b.blobs)}
    for pin in {*tables, *manifest.pins.values()}:
        names |= {layout.table_name(pin), layout.index_name(pin), layout.blob_name(pin)}
    return names | set(map(layout.blob_name, blobs))


def _cached_releases(sources: Sources, family: str) -> dict[str, Table]:
    tables = {}
    for pin in layout.digests_in(sources.cache, layout.TABLES):
        with suppress(ArtifactError):
            if (table := Table(sources.table_bytes(pin, family))).name == family:
                tables[pin] = table
    return tables


def _remove_abandoned_imports(cache: str) -> None:
    """`kernel-meta import` of a URL works in such a folder."""
    for folder in Path(cache).glob(".import-*"):
        with suppress(OSError):
            if folder.lstat().st_mtime < time.time() - _ABANDONED_IMPORT_SECONDS:
                shutil.rmtree(folder)


def _bytes(files: Sequence[CachedFile]) -> int:
    return sum(file.size for file in files)
