"""Faults of a table itself, whatever is required of it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from kernel_meta.analysis.proof.choices import Prover
from kernel_meta.analysis.proof.solver import solve
from kernel_meta.analysis.requests import (
    devices_for,
    drivers_for,
    guarded_sizes,
    hosts_for,
    request_columns,
)
from kernel_meta.analysis.subtables import Group, Subtable
from kernel_meta.arch import Device, parse_device
from kernel_meta.resolve.rowsets import row_numbers, row_set


class Tie(NamedTuple):
    """A request that the resolver cannot settle."""

    device: Device
    request: dict[str, Any]


class Audit(NamedTuple):
    oversized: Sequence[int]
    """These entries need more shared memory than the chip they were built for has."""
    unreachable: Sequence[int]
    ambiguous: Sequence[Tie]
    """There is at most one for each set of column values."""
    unproved: Sequence[Tie]
    """These may be ambiguous at some sizes."""


class _Finding(NamedTuple):
    beaten: Sequence[int]
    """These are places among the group's entries."""
    tie: tuple[Device, dict[str, int] | None] | None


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
    prover, known = Prover(table), dict[object, _Finding]()
    beaten, ties, unproved = list[int](), list[Tie](), list[Tie]()
    every_column, usual = list(table.columns), request_columns(table)
    for names in [every_column] if usual == every_column else [every_column, usual]:
        is_whole = names is every_column
        # Only a guard, or a rival with all the same values, can keep a usable entry from a request.
        for group in whole.groups(names, least=1 if table.guards and is_whole else 2):
            numbers = group.numbers
            if (
                key := (is_whole, *map(prover.likeness(not is_whole).__getitem__, numbers))
            ) not in known:
                known[key] = _examine(prover, group, devices, is_whole)
            beaten += [numbers[at] for at in known[key].beaten]
            if tie := known[key].tie:
                device, sizes = tie
                request = {name: table.fields[name].at(group.number) for name in names}
                (unproved if sizes is None else ties).append(Tie(device, request | (sizes or {})))
    unreachable = (whole.everything & ~usable | row_set(beaten, len(table))) & ~oversized
    return Audit(list(row_numbers(oversized)), list(row_numbers(unreachable)), ties, unproved)


def _distinct_devices(whole: Subtable) -> list[Device]:
    """Leaves out those that would get the answers of another."""
    found: dict[object, Device] = {}
    table = whole.table
    for host, driver, chip in product(hosts_for(table), drivers_for(table), devices_for(table)):
        rows = whole.device_rows(device := Device(chip.arch, driver, host))
        found.setdefault((rows.usable, *rows.by_specificity), device)
    return list(found.values())


def _examine(prover: Prover, group: Group, devices: Sequence[Device], is_whole: bool) -> _Finding:
    """If the request `is_whole`, it names every column. Otherwise only new ties are of interest."""
    calls, numbers = prover.calls(group.number), group.numbers
    beaten = set(numbers if is_whole else ())
    tie: tuple[Device, dict[str, int] | None] | None = None
    for device in devices:
        choice = prover.choose(group, device, calls)
        for number in beaten & choice.chosen.keys():
            if solve(choice.chosen[number], calls.assumed_by(choice.chosen[number])) != "none":
                beaten.remove(number)
        for tier, ties in choice.ties:
            if tie is None and (is_whole or group.subtable.varying(tier)):
                if not isinstance(answer := solve(ties, calls.assumed_by(ties)), str):
                    tie = device, calls.sizes_at(answer, guarded_sizes(group.guards))
                elif answer == "unknown":
                    tie = device, None
    return _Finding([at for at, number in enumerate(numbers) if number in beaten], tie)
