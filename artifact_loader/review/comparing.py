"""The diff of two manifests."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from artifact_loader.family import Family
from artifact_loader.manifest import Manifest
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings
from artifact_loader.store.index import Index
from kernel_meta.analysis.diff import FamilyDiff, compare_tables
from kernel_meta.analysis.diff.changes import Change
from kernel_meta.errors import StoreUnavailable


def compare_manifests(old: Manifest, new: Manifest, settings: Settings) -> list[FamilyDiff]:
    """The families whose pins differ. Only their tables and indexes are fetched."""
    # No store is trusted, so either side's may supply a table: the old ones may be gone by now.
    stores = settings.stores or tuple(dict.fromkeys(new.stores + old.stores))
    # A manifest is compared before it is signed, and nothing is loaded from it.
    settings = settings._replace(stores=stores, trusted_keys=())
    registries = Registry(old, settings), Registry(new, settings)
    diffs = []
    for name in sorted({*old.pins, *new.pins}):
        before, after = (registry.get(name) for registry in registries)
        if before is not None and after is not None and before.pin == after.pin:
            continue
        diff = compare_tables(name, *(None if f is None else f.pinned for f in (before, after)))
        if after is not None and diff.new_blobs:
            diff = diff._replace(download_bytes=_download_bytes(before, after, diff.new_blobs))
        if after is not None and after.table.hosts:
            diff = diff._replace(changes=[*_host_code(registries[0], after), *diff.changes])
        diffs.append(diff)
    return diffs


def _host_code(old: Registry, family: Family) -> Iterator[Change]:
    if family.name in old and old[family.name].table.hosts:
        return
    is_first = not any(one.table.hosts for one in old.values())
    summary = "it gains host modules, which run on the CPU with the rights of the process"
    summary += "; the manifest had none" * is_first
    hosts = family.table.hosts
    yield Change("host_code", summary, hosts, lambda: [{"host": one} for one in hosts], is_first)


def entries_without_hash(manifest: Manifest, settings: Settings) -> int:
    """A new build of such an entry leaves its pin as it was."""
    count = 0
    with suppress(StoreUnavailable):
        for family in Registry(manifest, settings._replace(trusted_keys=())).values():
            table = family.table
            count += sum(not table.kernels(n)[0].sha256 for n in table.rows_without_binary())
    return count


def _download_bytes(old: Family | None, new: Family, blobs: frozenset[str]) -> int | None:
    """It assumes that the user has pulled all of the old pin."""
    index = _index(new)
    if index is None:
        return None
    old_index = None if old is None else _index(old)
    held = {block.sha256 for block in old_index.blocks} if old_index else set()
    needed: dict[str, int] = {}
    for number in map(new.table.blob_number, blobs):
        blocks = index.blocks_for(number or 0)
        if not blocks:
            return None
        if held.isdisjoint(block.sha256 for block in blocks):
            needed[blocks[0].sha256] = blocks[0].size
    return sum(needed.values())


def _index(family: Family) -> Index | None:
    search = family.fetcher.search
    return search.index(family.pin, search.local + search.remote, [])
