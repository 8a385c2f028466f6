"""Turns a check's verdicts into what a person should read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

from kernel_meta.analysis.presence import Check, Outcome
from kernel_meta.analysis.presence.audit import Audit, Tie
from kernel_meta.analysis.presence.requirements import Requirement
from kernel_meta.analysis.presence.verdicts import FAULTS, Box, Verdict
from kernel_meta.arch import Device, driver_version_text, parse_device
from kernel_meta.columns import format_values
from kernel_meta.errors import AmbiguousRequest, KernelNotFound
from kernel_meta.formatting import counted, entry_data, entry_text, fold_box
from kernel_meta.model import Row
from kernel_meta.resolve import misses
from kernel_meta.resolve.resolver import Resolver
from kernel_meta.resolve.rowsets import row_numbers
from kernel_meta.table import Table

MAX_SHOWN = 10
MAX_LISTED = 1000
_MAX_ENTRIES = 3
_MAX_NAMES = 6

Level = Literal["error", "warning"]


class Item(NamedTuple):
    text: str
    data: Mapping[str, Any]
    notes: Sequence[str] = ()


class Finding(NamedTuple):
    level: Level
    kind: str
    family: str
    summary: str
    total: int
    """It counts cells, entries or requests. The items may not cover them all."""
    items: Sequence[Item]
    requirement: Requirement | None = None


def all_findings(check: Check) -> list[Finding]:
    found = [finding for outcome in check.outcomes for finding in outcome_findings(outcome)]
    for name, audit in check.audits.items():
        found += _audit_findings(check.resolvers[name], audit)
    return found


def outcome_findings(outcome: Outcome) -> Iterator[Finding]:
    requirement = outcome.requirement
    for verdict in FAULTS:
        if count := outcome.counts[verdict]:
            items = [
                Item(
                    _box_text(box, outcome),
                    box,
                    _explain(outcome, verdict, box) if at < MAX_SHOWN else (),
                )
                for at, box in enumerate(islice(outcome.boxes(verdict), MAX_LISTED))
            ]
            summary = f"{count:,} of {counted(outcome.cells, 'cell')}: {verdict.value}"
            level: Level = "error" if outcome.is_error(verdict) else "warning"
            kind = verdict.name.lower()
            yield Finding(level, kind, requirement.family, summary, count, items, requirement)


def entry_item(table: Table, number: int, why: str = "") -> Item:
    return Item(entry_text(table, number), entry_data(table, number), [why] if why else ())


def _box_text(box: Box, outcome: Outcome) -> str:
    cells = counted(math.prod(map(len, box.values())), "cell")
    narrowed = {name: values for name, values in box.items() if len(values) < outcome.lengths[name]}
    if len(box) > _MAX_NAMES and 0 < len(narrowed) < len(box):
        return f"{fold_box(narrowed)}, with every listed value of the rest  ({cells})"
    return f"{fold_box(box) or 'any request'}  ({cells})"


def _explain(outcome: Outcome, verdict: Verdict, box: Box) -> list[str]:
    """The box's first cell stands for all of it."""
    table = outcome.resolver.table
    cell = {name: values[0] for name, values in box.items()}
    sizes, why = outcome.example(verdict, cell) if table.guards or table.call else ({}, "")
    if verdict is Verdict.NOT_PROVED:
        advice = "list the sizes, or simplify the expressions"
        return [f"no proof and no counterexample for {why or 'the guards'}; {advice}"]
    if verdict is Verdict.REFUSED:
        return [f"{why}, but {format_values(sizes)}" if sizes else why]
    cell |= {name: size for name, size in sizes.items() if name in (*table.sizes, *table.columns)}
    return [f"such as {format_values(sizes)}"] * bool(sizes) + _entries(outcome, verdict, cell)


def _entries(outcome: Outcome, verdict: Verdict, cell: dict[str, Any]) -> list[str]:
    resolver, table, arch = outcome.resolver, outcome.resolver.table, cell.pop("arch", None)
    required = outcome.requirement
    device = Device(str(arch), required.min_driver, required.on_host) if arch else None
    if verdict in (Verdict.MISSING, Verdict.NOT_BY_DEFAULT):
        request = cell if verdict is Verdict.MISSING else resolver.with_defaults(cell)
        nearest = misses.nearest(resolver, device, request)
        return [f"nearest: {miss}" for miss in nearest[:_MAX_ENTRIES] if miss.mismatches]
    if device and verdict in (Verdict.AMBIGUOUS, Verdict.UNRANKED):
        return _why_ambiguous(resolver, Tie(device, cell))
    rows: Iterator[Row] = map(table.row, row_numbers(resolver.matching(cell, device)))
    if verdict is Verdict.NO_BINARY:
        rows = (row for row in rows if not all(table.blob(k.sha256) for k in row.kernels))
    return [f"entry: {row.arch} {row.symbol}" for row in islice(rows, _MAX_ENTRIES)]


def _why_ambiguous(resolver: Resolver, tie: Tie) -> list[str]:
    try:
        resolver.resolve(*tie)
    except (AmbiguousRequest, KernelNotFound) as error:
        return [str(error)]
    return []


def _audit_findings(resolver: Resolver, audit: Audit) -> Iterator[Finding]:
    table = resolver.table

    def finding(kind: str, faults: Sequence[object], what: str, items: list[Item]) -> Finding:
        return Finding("warning", kind, table.name, what, len(faults), items)

    if numbers := audit.oversized:
        what = f"{counted(len(numbers), 'entry')}: more shared memory than the architecture has"
        items = [entry_item(table, n, _excess(table, n)) for n in numbers[:MAX_LISTED]]
        yield finding("oversized", numbers, what, items)
    if numbers := audit.unreachable:
        what = f"{counted(len(numbers), 'entry')}: unreachable, since no request gets it"
        items = [entry_item(table, number) for number in numbers[:MAX_LISTED]]
        yield finding("unreachable", numbers, what, items)
    if ties := audit.ambiguous:
        items = [_tie_item(resolver, t, at < MAX_SHOWN) for at, t in enumerate(ties[:MAX_LISTED])]
        yield finding("tie", ties, f"{counted(len(ties), 'request')}: ambiguous", items)
    if ties := audit.unproved:
        items = [_tie_item(resolver, tie, False) for tie in ties[:MAX_LISTED]]
        yield finding(
            "tie", ties, f"{counted(len(ties), 'request')}: not proved to have no tie", items
        )


def _excess(table: Table, number: int) -> str:
    row = table.row(number)
    device = parse_device(row.arch)
    return f"needs {row.shared_bytes:,} bytes, and {device.arch} has {device.shared_limit_bytes:,}"


def _tie_item(resolver: Resolver, tie: Tie, explained: bool) -> Item:
    request: dict[str, Any] = {"arch": tie.device.arch, **tie.request}
    if tie.device.driver is not None:
        request["min_driver"] = driver_version_text(tie.device.driver)
    notes = _why_ambiguous(resolver, tie) if explained else ()
    return Item(format_values(request), request, notes)
