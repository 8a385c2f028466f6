"""Faults of a table itself, whatever is required of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernel_meta.analysis.requests import (
    Sizes,
    choose,
    devices_for,
    drivers_for,
    request_columns,
    size_cases,
)
from kernel_meta.analysis.subtables import Group, Subtable
from kernel_meta.arch import Device, parse_device
from kernel_meta.resolve.rowsets import RowSet, row_numbers, row_set


class Tie(NamedTuple):
    """A request that the resolver cannot settle."""

    device: Device
    request: dict[str, Any]


class Audit(NamedTuple):
    oversized: Sequence[int]
    """Entries that need more shared memory than the chip they were built for has."""
    unreachable: Sequence[int]
    ambiguous: Sequence[Tie]
    """There is at most one for each set of column values."""


def audit_table(whole: Subtable) -> Audit:
    table = whole.table
    oversized = 0
    for target in table.targets:
        fitting = whole.device_rows(parse_device(target)).shared_memory
        oversized |= whole.fields["arch"][target] & ~fitting

    devices = _distinct_devices(whole)
    usable = 0
    for device in devices:
        usable |= whole.device_rows(device).usable
    beaten: list[int] = []
    ties: list[Tie] = []
    every_column, usual = list(table.columns), request_columns(table)
    # Only a guard, or a rival with all the same values, can keep a usable entry from a request.
    for group in whole.groups(every_column, least=1 if table.guards else 2):
        unchosen, tie = group.rows, None
        for device, sizes, rows in _answers(group, devices):
            if rows.bit_count() == 1:
                unchosen &= ~rows
            elif rows and not tie:
                tie = _tie(group, device, every_column, sizes)
        beaten += group.subtable.numbers_of(unchosen) if unchosen else []
        ties += [tie] if tie else []
    if usual != every_column:
        for group in whole.groups(usual, least=2):
            for device, sizes, rows in _answers(group, devices):
                if rows.bit_count() > 1 and group.subtable.varying(rows):
                    ties.append(_tie(group, device, usual, sizes))
                    break
    unreachable = (whole.everything & ~usable | row_set(beaten, len(table))) & ~oversized
    return Audit(list(row_numbers(oversized)), list(row_numbers(unreachable)), ties)


def _distinct_devices(whole: Subtable) -> list[Device]:
    """Leaves out those that would get the answers of another."""
    found: dict[object, Device] = {}
    for driver in drivers_for(whole.table):
        for device in devices_for(whole.table):
            rows = whole.device_rows(Device(device.arch, driver))
            found.setdefault((rows.usable, *rows.by_specificity), Device(device.arch, driver))
    return list(found.values())


def _answers(group: Group, devices: Sequence[Device]) -> Iterator[tuple[Device, Sizes, RowSet]]:
    for sizes, guards in size_cases(group):
        for device in devices:
            yield device, sizes, choose(group.subtable, group.rows, device, guards)


def _tie(group: Group, device: Device, names: Sequence[str], sizes: Sizes) -> Tie:
    fields = group.subtable.table.fields
    return Tie(device, {**{name: fields[name].at(group.number) for name in names}, **sizes})
