"""An index says which blocks hold a table's blobs. It is a hint: no pin covers it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from artifact_loader.store.frames import pack_frame, read_frame
from artifact_loader.transports.base import Readable
from kernel_meta import limits
from kernel_meta.caching import cached_property
from kernel_meta.errors import InputError, IntegrityError
from kernel_meta.names import parse_digest

_MOST_BLOCKS_FOR_A_BLOB = 8


class BlockRef(NamedTuple):
    sha256: str
    size: int
    """Packed."""
    blobs: tuple[int, ...]
    """By `Table.blob_number`. A block from an older release may hold others too."""


class Index:
    def __init__(self, family: str, blocks: Iterable[BlockRef] = ()) -> None:
        self.family = family
        self.blocks = tuple(blocks)

    def blocks_for(self, blob_number: int) -> list[BlockRef]:
        """Best first. There are several once the indexes of differently packed stores merge."""
        return self._by_blob.get(blob_number, [])[:_MOST_BLOCKS_FOR_A_BLOB]

    def knows(self, other: Index) -> bool:
        return set(other.blocks) <= set(self.blocks)

    def merged_over(self, older: Index | None) -> Index:
        """Keeps what `older` knows, since its blocks may be the ones at hand."""
        return Index(self.family, dict.fromkeys(self.blocks + (older.blocks if older else ())))

    def encode(self) -> bytes:
        document = {"family": self.family, "blocks": self.blocks}
        return pack_frame(json.dumps(document, separators=(",", ":")).encode())

    @cached_property
    def _by_blob(self) -> dict[int, list[BlockRef]]:
        by_blob: dict[int, list[BlockRef]] = {}
        for block in self.blocks:
            for number in block.blobs:
                by_blob.setdefault(number, []).append(block)
        return by_blob


def read_index(source: Readable) -> Index:
    try:
        document = json.loads(read_frame(source, limits.INDEX_BYTES))
        return Index(str(document["family"]), [_block(*block) for block in document["blocks"]])
    except (LookupError, TypeError, ValueError, RecursionError, InputError):
        raise IntegrityError("corrupt: it is not an index") from None


def _block(sha256: Any, size: Any, blobs: Any) -> BlockRef:
    if {type(size), *map(type, blobs)} != {int} or min(size, *blobs) < 0:
        raise ValueError
    return BlockRef(parse_digest(str(sha256), "block"), size, tuple(blobs))
