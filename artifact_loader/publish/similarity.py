"""Groups near-copies, so that a small block compresses almost as well as the whole family would.

Machine code is made of aligned 8-byte words. A MinHash sketch of those words estimates how much
two blobs share, and the most alike pairs are joined first for as long as the block has room.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernel_meta import limits

Sketch = NDArray[np.uint8]

SKETCH_BYTES = 256
BLOCK_BYTES = 4 * limits.MIB
# Strangers save only requests, not bytes, so they share smaller blocks.
_STRANGERS_BLOCK_BYTES = 1 * limits.MIB
_MAX_MEMBERS = 256
_MIN_ALIKE = SKETCH_BYTES // 16
_SORTS = 32
_NEIGHBOURS = (1, 2, 5)


def sketch(data: bytes) -> Sketch:
    hashes = np.frombuffer(data, "<u8", len(data) // 8) * np.uint64(0x9E3779B97F4A7C15)
    hashes ^= hashes >> np.uint64(32)
    hashes *= np.uint64(0xD6E8FEB86659FD93)
    least = np.full(SKETCH_BYTES, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, (hashes >> np.uint64(56)).astype(np.intp), hashes)
    return (least >> np.uint64(20)).astype(np.uint8)


def group_similar(sketches: Sequence[Sketch], sizes: Sequence[int]) -> list[list[int]]:
    """Returns blocks as places in the arguments. The same arguments give the same blocks."""
    if not sketches:
        return []
    matrix = np.array(sketches)
    groups = [[blob] for blob in range(len(sizes))]
    group_of, group_bytes = list(range(len(sizes))), list(sizes)

    def join(keep: int, other: int, limit_bytes: int) -> bool:
        if (
            keep == other
            or group_bytes[keep] + group_bytes[other] > limit_bytes
            or len(groups[keep]) + len(groups[other]) > _MAX_MEMBERS
        ):
            return False
        for blob in groups[other]:
            group_of[blob] = keep
        groups[keep] += groups[other]
        group_bytes[keep] += group_bytes[other]
        groups[other] = []
        return True

    pairs = _pairs_most_alike_first(matrix)
    for start in range(0, len(pairs), 1 << 16):
        for pair in pairs[start : start + (1 << 16)].tolist():
            first, second = divmod(pair, len(sizes))
            join(group_of[first], group_of[second], BLOCK_BYTES)
    small = [
        at for at, size in enumerate(group_bytes) if groups[at] and size < _STRANGERS_BLOCK_BYTES
    ]
    filling = small[0] if small else 0
    for at in small:
        if not join(filling, at, _STRANGERS_BLOCK_BYTES):
            filling = at
    return [_chained(matrix, group) for group in groups if group]


def _pairs_most_alike_first(matrix: Sketch) -> NDArray[np.int64]:
    """A pair is `first * count + second`. Sorting brings near-copies together in n log n time."""
    count = len(matrix)
    ranked = np.empty(0, np.int64)
    for turn in range(0, SKETCH_BYTES, SKETCH_BYTES // _SORTS):
        keys = np.roll(matrix, -turn, axis=1).view(f"S{SKETCH_BYTES}").ravel()
        order = np.argsort(keys, kind="stable")
        ordered, found = matrix[order], [ranked]
        for step in _NEIGHBOURS:
            alike = _alike(ordered[step:], ordered[:-step])
            left, right = order[step:], order[:-step]
            pair = np.minimum(left, right) * count + np.maximum(left, right)
            found.append(((SKETCH_BYTES - alike) * count**2 + pair)[alike >= _MIN_ALIKE])
        # Not np.unique: it hashes, which takes four times as long and as much memory.
        ranked = np.sort(np.concatenate(found))
        ranked = ranked[np.diff(ranked, prepend=-1) != 0]
    return ranked % count**2


def _alike(left: Sketch, right: Sketch) -> NDArray[np.int64]:
    """Counts in how many places each pair of sketches agrees."""
    # Adding the words adds their eight bytes side by side, and no byte passes 32.
    sums = (left == right).view(np.uint64).sum(axis=-1, keepdims=True)
    counts: NDArray[np.int64] = sums.view(np.uint8).sum(axis=-1, dtype=np.int64)
    return counts


def _chained(matrix: Sketch, group: list[int]) -> list[int]:
    """Puts each blob behind its closest match, where zstd finds and codes it most cheaply."""
    chain, rest = group[:1], group[1:]
    while rest:
        alike = _alike(matrix[rest], matrix[chain[-1]])
        chain.append(rest.pop(int(alike.argmax())))
    return chain
