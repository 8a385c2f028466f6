"""Finds blocks of earlier releases that a new table can share, so that users keep them too."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from artifact_loader.parallel import map_in_threads
from artifact_loader.store.blocks import read_members
from artifact_loader.store.destination import Destination
from artifact_loader.store.downloads import Wanted
from artifact_loader.store.fetcher import wanted_table
from artifact_loader.store.index import BlockRef, Index
from artifact_loader.store.indexes import wanted_index
from artifact_loader.store.layout import INDEXES, block_name
from kernel_meta import limits
from kernel_meta.errors import FormatError
from kernel_meta.model import Blob
from kernel_meta.table import Table

# Below this, new users would mostly download blobs that no pin of theirs names.
_LEAST_USEFUL_SHARE = 0.25


def reusable_blocks(store: Destination, table: Table, likely_pins: list[str]) -> list[BlockRef]:
    """Each was read and found intact, so publishing again also mends a damaged store."""
    needed = {blob.sha256 for blob in table.blobs}
    reused: list[BlockRef] = []
    seen: set[str] = set()
    for old_table, index in _releases(store, table.name, likely_pins):
        promising = [
            block
            for block in index.blocks
            if block.sha256 not in seen
            and any((blob := old_table.blob_at(n)) and blob.sha256 in needed for n in block.blobs)
        ]
        seen.update(block.sha256 for block in promising)
        listed = map_in_threads(lambda block: _intact_members(store, block), promising)
        for block, members in zip(promising, listed, strict=True):
            useful = [member for member in members if member.sha256 in needed]
            if useful and _bytes(useful) >= _LEAST_USEFUL_SHARE * _bytes(members):
                needed.difference_update(member.sha256 for member in useful)
                numbers = sorted(table.blob_number(member.sha256) or 0 for member in useful)
                reused.append(block._replace(blobs=tuple(numbers)))
        if not needed:
            break
    return reused


def _releases(store: Destination, family: str, likely: list[str]) -> Iterator[tuple[Table, Index]]:
    for pin in dict.fromkeys(likely + store.digests(INDEXES)):
        with suppress(FormatError):
            index = store.read_if_intact(wanted_index(pin))
            if index and index.family == family:
                data = store.read_if_intact(wanted_table(pin))
                if data:
                    yield Table(data), index


def _intact_members(store: Destination, block: BlockRef) -> list[Blob]:
    size = min(block.size, limits.BLOB_BYTES + limits.SHARED_BLOCK_BYTES)
    wanted = Wanted(block_name(block.sha256), size, read_members, block.sha256)
    return store.read_if_intact(wanted) or []


def _bytes(blobs: list[Blob]) -> int:
    return sum(blob.size for blob in blobs)
