"""What one store holds of some blobs. It writes nothing, there or in the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from artifact_loader.store.blocks import check_blobs, read_blobs
from artifact_loader.store.downloads import Wanted, read_whole
from artifact_loader.store.fetcher import wanted_plain
from artifact_loader.store.indexes import wanted_index
from artifact_loader.store.inventory import Block, Inventory
from artifact_loader.store.layout import block_name
from artifact_loader.store.mirrors import Answer, Exhausted, Mirrors
from artifact_loader.sync.locating import PlainFile, at_hand, blocks_in, plain_files
from artifact_loader.sync.meter import Meter, OnBytes, run_metered, turns_on_a_core
from artifact_loader.sync.selection import Part, blobs_of
from artifact_loader.transports.base import Readable, Store
from kernel_meta.errors import IntegrityError

T = TypeVar("T")
OnBlob = Callable[[str, bytes], None]


class Holdings:
    def __init__(
        self,
        store: Store,
        parts: Sequence[Part],
        meter: Meter | None = None,
        on_blob: OnBlob | None = None,
        hashing: bool = True,
    ) -> None:
        """Without `hashing`, a local store's indexes and lists of blobs are taken at their word."""
        self.store = store
        self.blobs: set[str] = set()
        self.blocks: list[Block] = []
        """Intact, with all the blobs that each holds, chosen or not."""
        self.listed: list[Block] = []
        """What the store's indexes say, whether it has those blocks or not."""
        self.answers: list[Answer] = []
        """For each object that could not be had."""
        self._wanted = blobs_of(parts)
        self._meter = meter or Meter()
        self._on_blob = on_blob
        self._hashing = hashing
        self._mirrors = Mirrors(gives_up=True)
        self._core = turns_on_a_core()
        self._seen: set[tuple[str, int]] = set()

        for part in parts:
            with suppress(Exhausted):
                self.listed += blocks_in(self.read(wanted_index(part.pin)), part.table)
        self.check_listed(self.listed)
        if store.is_local and not self._wanted <= self.blobs:
            self._check_blocks(Inventory(store).blocks())
        self._check(self._check_file, plain_files(parts, store, self._wanted))

    @property
    def damaged(self) -> list[Answer]:
        return [answer for answer in self.answers if isinstance(answer.error, IntegrityError)]

    def read(self, wanted: Wanted[T]) -> T:
        """Raises Exhausted, with the cause in `answers`."""
        stores, answers = [self.store], self.answers
        return self._mirrors.ask(stores, wanted.name, lambda s: read_whole(s, wanted), answers)

    def check_listed(self, blocks: Iterable[Block]) -> None:
        """Those that claim a chosen blob and were not checked yet."""
        self._check_blocks(at_hand(blocks, self.store) if self.store.is_local else blocks)

    def _check_blocks(self, blocks: Iterable[Block]) -> None:
        useful = {block[:2]: block for block in blocks if not self._wanted.isdisjoint(block.blobs)}
        self._check(self._check_block, [useful[key] for key in useful if key not in self._seen])
        self._seen.update(useful)

    def _check(self, task: Callable[..., None], items: Sequence[Block | PlainFile]) -> None:
        run_metered("checking", task, items, self._meter, remote=not self.store.is_local)

    def _check_block(self, block: Block, on_bytes: OnBytes) -> None:
        with suppress(Exhausted):
            if self._hashing:
                name = block_name(block.sha256)
                wanted = Wanted(name, block.size, self._unpack, block.sha256, on_bytes)
                block = block._replace(blobs=self.read(wanted))
            self.blocks.append(block)
            self.blobs.update(self._wanted.intersection(block.blobs))

    def _unpack(self, file: Readable) -> tuple[str, ...]:
        with self._core:
            if self._on_blob is None:
                return tuple(blob.sha256 for blob in check_blobs(file))
            return tuple(self._tell(blob.sha256, data) for blob, data in read_blobs(file))

    def _check_file(self, file: PlainFile, on_bytes: OnBytes) -> None:
        with suppress(Exhausted):
            if self._hashing:
                self._tell(file.blob.sha256, self.read(wanted_plain(*file)))
            self.blobs.add(file.blob.sha256)

    def _tell(self, sha256: str, data: bytes) -> str:
        if self._on_blob and sha256 in self._wanted and sha256 not in self.blobs:
            self._on_blob(sha256, data)
        return sha256
