"""What a local store's blocks say that they hold. It finds blobs that no index of a pin lists,
as when a bundle or wheel of one release serves the next.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from artifact_loader.store.blocks import read_members
from artifact_loader.store.layout import BLOCKS, block_name, digests_in
from artifact_loader.transports.base import Store, StoreFailure
from kernel_meta.errors import IntegrityError


class Block(NamedTuple):
    sha256: str
    size: int
    """Packed."""
    blobs: tuple[str, ...]
    """The hashes of the blobs that it is said to hold."""


class Inventory:
    """Listing the store again reads only the heads of blocks that are new."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._blocks: dict[str, Block] = {}
        self._by_blob: dict[str, list[Block]] = {}

    def blocks(self) -> list[Block]:
        found = map(self._block, digests_in(self.store, BLOCKS))
        return [block for block in found if block is not None]

    def holding(self, sha256: str, lists_again: bool = True) -> list[Block]:
        if lists_again or not self._blocks:
            self.blocks()
        known = self._by_blob.get(sha256, ())
        return [block for block in known if self.store.has(block_name(block.sha256))]

    def _block(self, sha256: str) -> Block | None:
        if sha256 not in self._blocks:
            name = block_name(sha256)
            with suppress(StoreFailure, IntegrityError), self.store.open(name) as source:
                blobs = tuple(member.sha256 for member in read_members(source))
                block = Block(sha256, self.store.size(name), blobs)
                for blob in blobs:
                    self._by_blob.setdefault(blob, []).append(block)
                self._blocks[sha256] = block
        return self._blocks.get(sha256)
