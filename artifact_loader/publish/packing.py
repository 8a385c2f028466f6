"""Verifies blobs and writes them to a store in blocks, with only a few in memory at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from artifact_loader.parallel import map_in_threads
from artifact_loader.publish.similarity import BLOCK_BYTES, group_similar, sketch
from artifact_loader.store.blocks import PACK_LEVEL, pack_block
from artifact_loader.store.destination import Destination
from artifact_loader.store.index import BlockRef
from artifact_loader.store.layout import block_name
from artifact_loader.store.verify import sha256_of
from kernel_meta.model import Blob
from kernel_meta.table import Table

ZSTD_LEVELS = {"fast": 3, "default": PACK_LEVEL, "max": 19}
_SKETCHES_PER_TASK = 32


def write_blocks(
    table: Table,
    blobs: Iterable[Blob],
    read: Callable[[str], bytes],
    store: Destination,
    effort: str,
) -> list[BlockRef]:
    """`read` gives verified bytes. No block mixes architectures."""

    def write(group: Sequence[Blob]) -> BlockRef:
        block = pack_block({blob.sha256: read(blob.sha256) for blob in group}, ZSTD_LEVELS[effort])
        sha256 = sha256_of(block)
        store.write(block_name(sha256), block)
        numbers = sorted(table.blob_number(blob.sha256) or 0 for blob in group)
        return BlockRef(sha256, len(block), tuple(numbers))

    ordered = sorted(blobs, key=lambda blob: (blob.arch, blob.sha256))
    small = [blob for blob in ordered if blob.size < BLOCK_BYTES]
    groups = [
        group
        for _, same_arch in groupby(small, key=lambda blob: blob.arch)
        for group in _similar(list(same_arch), read)
    ]
    # Large blobs go one by one, so that memory does not grow with the number of cores.
    large = [write([blob]) for blob in ordered if blob.size >= BLOCK_BYTES]
    return map_in_threads(write, groups) + large


def _similar(blobs: Sequence[Blob], read: Callable[[str], bytes]) -> list[list[Blob]]:
    tasks = [blobs[at : at + _SKETCHES_PER_TASK] for at in range(0, len(blobs), _SKETCHES_PER_TASK)]
    parts = map_in_threads(lambda task: [sketch(read(blob.sha256)) for blob in task], tasks)
    groups = group_similar([one for part in parts for one in part], [blob.size for blob in blobs])
    return [[blobs[at] for at in group] for group in groups]
