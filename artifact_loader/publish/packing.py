"""Puts a table's blobs into a store's blocks: those of earlier releases if it can, or new ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from artifact_loader.parallel import REQUESTS_AT_ONCE, map_in_threads
from artifact_loader.publish.similarity import BLOCK_BYTES, group_similar, sketch
from artifact_loader.store.blocks import PACK_LEVEL, pack_block, read_members
from artifact_loader.store.destination import Destination
from artifact_loader.store.index import Block, Index, wanted_index
from artifact_loader.store.layout import INDEXES, block_name
from artifact_loader.store.objects import Wanted, wanted_table
from artifact_loader.store.verify import sha256_of
from kernel_meta.caching import cached_property
from kernel_meta.errors import FormatError
from kernel_meta.model import Blob
from kernel_meta.table import Table

ZSTD_LEVELS = {"fast": 3, "default": PACK_LEVEL, "max": 19}
_SKETCHES_PER_TASK = 32
# Below this, new users would mostly download blobs that no pin of theirs names.
_MIN_USEFUL_SHARE = 0.25


class Packer:
    def __init__(self, store: Destination, effort: str, group: Callable[[str], str]) -> None:
        self._store = store
        self._level = ZSTD_LEVELS[effort]
        self._group = group

    def reusable_blocks(self, table: Table, likely_pins: list[str]) -> list[Block]:
        """Each is read and found intact, so publishing again also mends a damaged store."""
        needed = {blob.sha256 for blob in table.blobs}
        reused: list[Block] = []
        seen: set[str] = set()
        for old_table, index in self._releases(table.name, likely_pins):
            promising = [b for b in index.blocks_with(needed, old_table) if b.sha256 not in seen]
            seen.update(block.sha256 for block in promising)
            listed = map_in_threads(self._intact_members, promising)
            for block, members in zip(promising, listed, strict=True):
                useful = [member for member in members if member.sha256 in needed]
                if useful and _bytes(useful) >= _MIN_USEFUL_SHARE * _bytes(members):
                    reused.append(block._replace(blobs=tuple(member.sha256 for member in useful)))
                    needed.difference_update(reused[-1].blobs)
            if not needed:
                break
        return reused

    def write_blocks(self, blobs: Iterable[Blob], read: Callable[[str], bytes]) -> list[Block]:
        """`read` gives verified bytes. No block mixes targets or groups."""

        def kind(blob: Blob) -> tuple[str, str]:
            return blob.arch, self._group(blob.sha256)

        def write(group: Sequence[Blob]) -> Block:
            block = pack_block({blob.sha256: read(blob.sha256) for blob in group}, self._level)
            sha256 = sha256_of(block)
            self._store.write(block_name(sha256), block)
            return Block(sha256, len(block), tuple(blob.sha256 for blob in group))

        ordered = sorted(blobs, key=lambda blob: (kind(blob), blob.sha256))
        small = [blob for blob in ordered if blob.size < BLOCK_BYTES]
        groups = [
            group
            for _, same_kind in groupby(small, key=kind)
            for group in _similar(list(same_kind), read)
        ]
        # Large blobs go one by one, so that memory does not grow with the number of cores.
        large = [write([blob]) for blob in ordered if blob.size >= BLOCK_BYTES]
        return map_in_threads(write, groups) + large

    def _intact_members(self, block: Block) -> list[Blob]:
        wanted = Wanted(block_name(block.sha256), block.size, read_members, block.sha256)
        return self._store.read_if_intact(wanted) or []

    def _releases(self, family: str, likely_pins: list[str]) -> Iterator[tuple[Table, Index]]:
        def pins() -> Iterator[str]:
            yield from dict.fromkeys(likely_pins)
            yield from (pin for pin in self._pins.get(family, ()) if pin not in likely_pins)

        for pin in pins():
            index = self._store.read_if_intact(wanted_index(pin))
            if index and (found := self._store.read_if_intact(wanted_table(pin))):
                with suppress(FormatError):
                    yield Table(found.data), index

    @cached_property
    def _pins(self) -> dict[str, list[str]]:
        """The store's releases are sorted by family once, however many families are published."""

        def family_of(pin: str) -> str:
            index = self._store.read_if_intact(wanted_index(pin))
            return index.family if index else ""

        pins, by_family = self._store.digests(INDEXES), dict[str, list[str]]()
        workers = 1 if self._store.store.is_local else REQUESTS_AT_ONCE
        for pin, family in zip(pins, map_in_threads(family_of, pins, workers), strict=True):
            by_family.setdefault(family, []).append(pin)
        return by_family


def _bytes(blobs: list[Blob]) -> int:
    return sum(blob.size for blob in blobs)


def _similar(blobs: Sequence[Blob], read: Callable[[str], bytes]) -> list[list[Blob]]:
    tasks = [blobs[at : at + _SKETCHES_PER_TASK] for at in range(0, len(blobs), _SKETCHES_PER_TASK)]
    parts = map_in_threads(lambda task: [sketch(read(blob.sha256)) for blob in task], tasks)
    groups = group_similar([one for part in parts for one in part], [blob.size for blob in blobs])
    return [[blobs[at] for at in group] for group in groups]
