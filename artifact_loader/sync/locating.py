"""Where a store says that a table's blobs are. Nothing here is verified."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

from artifact_loader.store.index import BlockRef, Index
from artifact_loader.store.inventory import Block
from artifact_loader.store.layout import BLOBS, blob_name, block_name, digests_in
from artifact_loader.sync.selection import Part
from artifact_loader.transports.base import Store, StoreFailure
from kernel_meta import limits
from kernel_meta.model import Blob
from kernel_meta.table import Table


class PlainFile(NamedTuple):
    name: str
    blob: Blob

    @property
    def size(self) -> int:
        return self.blob.size


def blocks_in(index: Index, table: Table) -> list[Block]:
    digests, blocks = table.digests, []
    for listed in index.blocks:
        if blobs := tuple(digests[number] for number in listed.blobs if number < len(digests)):
            # The table's own figure caps what an index can make us download.
            first = table.blob_at(min(listed.blobs))
            size = min(listed.size, (first.size if first else 0) + limits.SHARED_BLOCK_BYTES)
            blocks.append(Block(listed.sha256, size, blobs))
    return blocks


def index_of(blocks: Iterable[Block], table: Table) -> Index:
    numbers = {sha256: number for number, sha256 in enumerate(table.digests)}
    listed = {
        BlockRef(block.sha256, block.size, tuple(sorted(numbers[blob] for blob in held)))
        for block in blocks
        if (held := numbers.keys() & block.blobs)
    }
    return Index(table.name, sorted(listed))


def at_hand(blocks: Iterable[Block], store: Store) -> Iterator[Block]:
    """Those that a local store has, with the size that they have there."""
    for block in blocks:
        with suppress(StoreFailure):
            if store.has(block_name(block.sha256)):
                yield block._replace(size=store.size(block_name(block.sha256)))


def plain_files(parts: Sequence[Part], store: Store, wanted: Set[str]) -> list[PlainFile]:
    """Blobs that are files of their own: unpacked copies, and those of a foreign layout."""
    unpacked = set(digests_in(store, BLOBS)) if store.is_local else set()
    files: dict[str, Blob] = {}
    for part in parts:
        for blob in [blob for blob in part.table.blobs if blob.sha256 in wanted]:
            for name in store.plain_names(part.table, blob.sha256):
                if not store.is_local or store.has(name):
                    files[name] = blob
            if blob.sha256 in unpacked:
                files[blob_name(blob.sha256)] = blob
    return [PlainFile(*file) for file in sorted(files.items())]
