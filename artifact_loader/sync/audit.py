"""Proves that some stores together hold given tables and blobs, by hashing every copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from artifact_loader.registry import Registry
from artifact_loader.store.destination import open_reachable
from artifact_loader.store.fetcher import wanted_table, wanted_unpacked_table
from artifact_loader.store.layout import block_name, index_name, table_name
from artifact_loader.store.mirrors import Exhausted
from artifact_loader.sync.holdings import Holdings, OnBlob
from artifact_loader.sync.meter import Meter
from artifact_loader.sync.selection import Part, blobs_of
from artifact_loader.transports.base import Missing, Store
from kernel_meta.errors import IntegrityError
from kernel_meta.table import Table


class Flaw(NamedTuple):
    problem: Literal["missing", "corrupt"]
    item: str
    detail: str = ""
    sha256: str = ""
    """If the item is a blob."""

    def __str__(self) -> str:
        return ": ".join(filter(None, self[:3]))


class Audit(NamedTuple):
    proven: set[str]
    flaws: list[Flaw]
    """Empty if all is there. A damaged copy is a flaw even where another copy is intact."""
    held: dict[str, int]
    """How many of the blobs each store has."""


def open_held_stores(locations: Sequence[str], registry: Registry) -> list[Store]:
    """With no locations, those that a load reads offline. A bundle's own manifest means itself."""
    if locations:
        return [open_reachable(location, registry.settings) for location in locations]
    if registry.manifest.is_exported and not registry.settings.stores:
        return list(registry.stores)
    return registry.fetcher.downloads.local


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
    """What people know each blob by: its path, or else its first kernel's symbol."""
    rows = reversed(range(len(table)))
    labels = {kernel.sha256: kernel.symbol for row in rows for kernel in table.kernels(row)}
    return labels | {sha256: path for path, sha256 in table.files.items()}


def _table_flaws(part: Part, holdings: Sequence[Holdings]) -> Iterator[Flaw]:
    found = False
    for held in holdings:
        if held.store.is_local:
            with suppress(Exhausted):
                found = bool(held.read(wanted_unpacked_table(part.pin)))
        with suppress(Exhausted):
            found = bool(held.read(wanted_table(part.pin)))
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
    damaged = {answer.name for held in holdings for answer in held.damaged}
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
