"""Proves that some stores together hold given tables and blobs, by hashing every copy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, Literal, NamedTuple, TypeVar

from artifact_loader.registry import Registry
from artifact_loader.settings import Settings
from artifact_loader.store.blocks import check_blobs, read_blobs
from artifact_loader.store.destination import open_reachable
from artifact_loader.store.index import Block
from artifact_loader.store.layout import blob_name, block_name, index_name, table_name
from artifact_loader.store.mirrors import Answer
from artifact_loader.store.objects import Wanted, wanted_file, wanted_table
from artifact_loader.store.search import PlainFile, present
from artifact_loader.sync.meter import Meter, OnBytes, cpu_slots, run_metered
from artifact_loader.sync.selection import Part, blobs_of
from artifact_loader.sync.sources import Sources
from artifact_loader.transports.base import Missing, Store
from kernel_meta import limits
from kernel_meta.errors import IntegrityError
from kernel_meta.table import Table

T = TypeVar("T")
OnBlob = Callable[[str, bytes], None]


class Holdings:
    """Hashes what one store holds of some blobs. It writes nothing, there or in the cache."""

    def __init__(
        self,
        store: Store,
        parts: Sequence[Part],
        meter: Meter | None = None,
        on_blob: OnBlob | None = None,
    ) -> None:
        self.store = store
        self.blobs: set[str] = set()
        self.blocks: list[Block] = []
        """These are intact. Each lists all the blobs that it holds, chosen or not."""
        self.answers: list[Answer] = []
        """There is one for each object that could not be had."""
        self._wanted = blobs_of(parts)
        self._meter = meter or Meter()
        self._on_blob = on_blob
        self._search = search = Sources([store], Settings(cache=""), reads_cache=False)
        self._cpu = cpu_slots()
        self._seen: set[tuple[str, int]] = set()

        indexes = [(search.index(pin, [store], self.answers), table) for pin, table, _ in parts]
        self.listed = [b for i, t in indexes if i for b in i.blocks_with(set(t.digests), t)]
        """These are what the store's indexes name, whether it has those blocks or not."""
        self.check_blocks(self.listed)
        if store.is_local and not self._wanted <= self.blobs:
            self.check_blocks(search.unlisted(store, self._wanted))
        files = {file: file.blob.size for file in search.files(store, parts, self._wanted)}
        run_metered("checking", self._check_file, files, self._meter, not store.is_local)

    @property
    def damaged(self) -> set[str]:
        return {answer.name for answer in self.answers if isinstance(answer.error, IntegrityError)}

    def read(self, wanted: Wanted[T]) -> T | None:
        return self._search.read(wanted, [self.store], self.answers)

    def check_blocks(self, blocks: Iterable[Block]) -> None:
        """Checks those that claim a chosen blob and were not checked yet."""
        blocks = (block for block in blocks if not self._wanted.isdisjoint(block.blobs))
        blocks = present(blocks, self.store) if self.store.is_local else blocks
        useful = {block[:2]: block for block in blocks if block[:2] not in self._seen}
        self._seen.update(useful)
        sizes = {block: block.size for block in useful.values()}
        run_metered("checking", self._check_block, sizes, self._meter, not self.store.is_local)

    def _check_block(self, block: Block, on_bytes: OnBytes) -> None:
        wanted = Wanted(block_name(block.sha256), block.size, self._unpack, block.sha256, on_bytes)
        if blobs := self.read(wanted):
            self.blocks.append(block._replace(blobs=blobs))
            self.blobs.update(self._wanted.intersection(blobs))

    def _unpack(self, file: BinaryIO) -> tuple[str, ...]:
        with self._cpu:
            if self._on_blob is None:
                return tuple(blob.sha256 for blob in check_blobs(file))
            return tuple(self._tell(blob.sha256, data) for blob, data in read_blobs(file))

    def _check_file(self, file: PlainFile, on_bytes: OnBytes) -> None:
        if (data := self.read(file.wanted)) is not None:
            self.blobs.add(self._tell(file.blob.sha256, data))

    def _tell(self, sha256: str, data: bytes) -> str:
        if self._on_blob and sha256 in self._wanted and sha256 not in self.blobs:
            self._on_blob(sha256, data)
        return sha256


class Flaw(NamedTuple):
    problem: Literal["missing", "corrupt"]
    item: str
    detail: str = ""
    sha256: str = ""
    """This is set if the item is a blob."""

    def __str__(self) -> str:
        return ": ".join(filter(None, self[:3]))


class Audit(NamedTuple):
    proven: set[str]
    flaws: list[Flaw]
    """A damaged copy is a flaw even where another copy is intact."""
    held: dict[str, int]
    """This counts how many of the blobs each store has."""


def open_held_stores(locations: Sequence[str], registry: Registry) -> list[Store]:
    """The default is what a load reads offline, or for a bundle's own manifest, that bundle."""
    if locations:
        return [open_reachable(location, registry.settings) for location in locations]
    if registry.manifest.is_exported and not registry.settings.stores:
        return list(registry.stores)
    return registry.fetcher.search.local


def audit(
    parts: Sequence[Part],
    stores: Sequence[Store],
    on_blob: OnBlob | None = None,
    meter: Meter | None = None,
) -> Audit:
    """`on_blob` is given each verified blob, on any thread, and once for each copy at most."""
    holdings = [Holdings(store, parts, meter, on_blob) for store in stores]
    proven = {sha256 for held in holdings for sha256 in held.blobs}
    flaws = [flaw for part in parts for flaw in _table_flaws(part, holdings)]
    for held in holdings:
        for store, name, error in sorted(held.answers, key=lambda answer: answer.name):
            item = f"{store.location}/{name}"
            if isinstance(error, IntegrityError):
                flaws.append(Flaw("corrupt", item, str(error).removeprefix("corrupt: ")))
            elif not isinstance(error, Missing):
                flaws.append(Flaw("missing", item, str(error)))
    if lacking := blobs_of(parts) - proven:
        flaws += _blob_flaws(parts, lacking, holdings)
    return Audit(proven, flaws, {held.store.location: len(held.blobs) for held in holdings})


def blob_labels(table: Table) -> dict[str, str]:
    """People know a blob by its path, or else by its first kernel's symbol."""
    rows = reversed(range(len(table)))
    labels = {kernel.sha256: kernel.symbol for row in rows for kernel in table.kernels(row)}
    return labels | {sha256: path for path, sha256 in table.files.items()}


def _table_flaws(part: Part, holdings: Sequence[Holdings]) -> Iterator[Flaw]:
    found = False
    for held in holdings:
        unpacked = wanted_file(blob_name(part.pin), part.pin, limits.TABLE_BYTES)
        if held.store.is_local and held.read(unpacked) is not None:
            found = True
        if held.read(wanted_table(part.pin)):
            found = True
            # We found its blocks by listing them, which no client of a web server can.
            has_blocks = any(not part.blobs.isdisjoint(block.blobs) for block in held.blocks)
            if has_blocks and held.store.is_local and not held.store.has(index_name(part.pin)):
                item = f"{held.store.location}/{index_name(part.pin)}"
                yield Flaw("missing", item, f"the index of {part.table.name}")
    if not found:
        yield Flaw("missing", table_name(part.pin), f"the table of {part.table.name}")


def _blob_flaws(
    parts: Sequence[Part], lacking: set[str], holdings: Sequence[Holdings]
) -> Iterator[Flaw]:
    damaged = {name for held in holdings for name in held.damaged}
    block_of = {
        sha256: block_name(block.sha256)
        for held in holdings
        for block in held.listed
        for sha256 in lacking.intersection(block.blobs)
    }
    for part in parts:
        labels = blob_labels(part.table) if part.blobs & lacking else {}
        for sha256 in sorted(part.blobs & lacking):
            block = block_of.get(sha256)
            detail = " ".join(filter(None, [labels.get(sha256), block and f"in {block}"]))
            item = f"blob {sha256} of {part.table.name}"
            yield Flaw("corrupt" if block in damaged else "missing", item, detail, sha256)
