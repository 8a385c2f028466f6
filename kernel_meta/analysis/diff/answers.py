"""Puts each request that an old table answers to a new table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernel_meta.analysis.diff.changes import MAX_EXAMPLES, Change, fold_by_column, with_counts
from kernel_meta.analysis.diff.pairing import Key, Pairing
from kernel_meta.analysis.requests import (
    Sizes,
    choose,
    devices_for,
    drivers_for,
    guard_rows,
    request_columns,
    size_cases,
)
from kernel_meta.analysis.subtables import Group, Subtable
from kernel_meta.arch import Device, driver_version_text
from kernel_meta.columns import format_values
from kernel_meta.formatting import counted
from kernel_meta.resolve.matching import GuardRows, Request
from kernel_meta.resolve.rowsets import row_set

_Known = dict[tuple[object, ...], set[int]]
"""The new rows for a device, some sizes and some tuning values."""


class Asked(NamedTuple):
    """A request whose columns are those of the entry that it used to get."""

    device: Device
    more: Request
    """Sizes, and tuning values if it needed them."""
    old_row: int
    new_row: int | None


class Answers:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._old, self._new = Subtable(pairing.old.table), Subtable(pairing.new.table)
        self._names = request_columns(self._old.table)
        self._shared = [name for name in self._names if name in self._new.columns]
        given = self._new.with_defaults(dict.fromkeys(self._shared))
        self._implied = [name for name in given if name not in self._shared]
        # Otherwise the request lacks a column, which the change of columns reports.
        self._must_settle = given.keys() >= set(request_columns(self._new.table))
        self._devices = self._alike_devices()
        self._drivers = (
            drivers_for(self._old.table, self._new.table) if pairing.has_binaries else [None]
        )
        self.lost: list[Asked] = []
        self.moved: list[Asked] = []
        for olds, new in self._groups():
            guards, known = (
                new.subtable.guards_of(new.rows) if new.rows else frozenset[str](),
                _Known(),
            )
            for old in olds:
                self._compare(old, new, guards, known)

    def changes(self) -> Iterator[Change]:
        if self.lost:
            yield self._change("lost", self.lost, "no kernel any more", breaking=True)
        if self.moved:
            yield self._change("moved", self.moved, "served by another entry")

    def _alike_devices(self) -> list[list[str]]:
        """Devices that get the same answers from both tables."""
        alike: dict[object, list[str]] = {}
        for device in devices_for(self._old.table):
            rows = (subtable.device_rows(device) for subtable in (self._old, self._new))
            alike.setdefault(tuple((r.usable, *r.by_specificity) for r in rows), []).append(
                device.arch
            )
        return list(alike.values())

    def _groups(self) -> Iterator[tuple[list[Group], Group]]:
        """Where answers may differ. Once a column is dropped, many old groups face one new one."""
        old_keys = self._pairing.old.keys(self._shared)
        new_keys = self._pairing.new.keys(self._shared)
        suspect = self._suspect_keys(old_keys, new_keys)
        old_rows, new_rows = (
            row_set((n for n, key in enumerate(keys) if key in suspect), len(keys))
            for keys in (old_keys, new_keys)
        )
        new_groups = {new_keys[g.number]: g for g in self._new.groups(self._shared, new_rows)}
        olds: dict[Key, list[Group]] = {}
        for old in self._old.groups(self._names, old_rows):
            olds.setdefault(old_keys[old.number], []).append(old)
        for key, alike in olds.items():
            subtable, rows = new_groups.get(key, (self._new, 0))
            if rows and self._implied:
                complete = subtable.with_defaults(dict(zip(self._shared, key, strict=True)))
                rows &= subtable.select({name: complete[name] for name in self._implied})[0]
            yield alike, Group(subtable, rows)

    def _suspect_keys(self, old_keys: Sequence[Key], new_keys: Sequence[Key]) -> set[Key]:
        pairing, old, new = self._pairing, self._old.table, self._new.table
        if list(old.columns.values()) != list(new.columns.values()) or (
            self._names != request_columns(new)
        ):
            return set(old_keys)
        fields = ["guard", "min_driver", "shared_kib"]
        before, after = pairing.old.keys(fields), pairing.new.keys(fields)
        changed = [
            number
            for number, partner in pairing.partners.items()
            if before[number] != after[partner] or partner in pairing.new.without_binary
        ]
        return {old_keys[n] for n in pairing.removed + changed} | {
            new_keys[n] for n in pairing.added
        }

    def _compare(self, old: Group, new: Group, new_guards: frozenset[str], known: _Known) -> None:
        for sizes, guards in size_cases(old, new_guards):
            for archs in self._devices:
                lost: set[int] = set()  # Older drivers would only repeat them.
                for driver in self._drivers:
                    device = Device(archs[0], driver)
                    for before, tuning in self._served(old, device, guards):
                        if before in self._pairing.old.without_binary or before in lost:
                            continue
                        if (key := (device, *sizes.items(), *tuning.items())) not in known:
                            narrowed = self._with_tuning(new, tuning)
                            known[key] = self._answer(narrowed, device, sizes, new_guards)
                        after, more = known[key], {**tuning, **sizes} if tuning else sizes
                        if not after:
                            lost.add(before)
                            self.lost += [
                                Asked(Device(a, driver), more, before, None) for a in archs
                            ]
                        elif driver is None and self._pairing.partners.get(before) not in after:
                            other = next(iter(after))
                            self.moved += [Asked(Device(a), more, before, other) for a in archs]

    def _served(
        self, old: Group, device: Device, guards: GuardRows
    ) -> Iterator[tuple[int, Request]]:
        """Where the table does not rank its entries, callers name the tuning values themselves."""
        chosen = choose(old.subtable, old.rows, device, guards)
        if chosen.bit_count() == 1:
            yield old.subtable.numbers[chosen.bit_length() - 1], {}
        elif chosen:
            fields, names = old.subtable.table.fields, old.subtable.varying(chosen)
            for subtable, rows in old.subtable.groups(names, chosen) if names else ():
                best = subtable.best(rows, device, GuardRows(rows, 0))
                if best.bit_count() == 1:
                    number = Group(subtable, best).number
                    yield number, {name: fields[name].at(number) for name in names}

    def _with_tuning(self, new: Group, tuning: Request) -> Group:
        subtable, rows = new
        for name, value in tuning.items():
            old_type = self._old.table.columns[name].type
            if rows and name in subtable.columns and subtable.table.columns[name].type == old_type:
                rows &= subtable.columns[name][value]
        return Group(subtable, rows)

    def _answer(self, new: Group, device: Device, sizes: Sizes, guards: frozenset[str]) -> set[int]:
        subtable, rows = new
        chosen = rows and choose(
            subtable, rows, device, guard_rows(subtable, guards, *sizes.items())
        )
        if chosen.bit_count() == 1:
            numbers = {subtable.numbers[chosen.bit_length() - 1]}
        else:
            numbers = set() if self._must_settle else set(subtable.numbers_of(chosen))
        return numbers - self._pairing.new.without_binary

    def _change(
        self, kind: str, asked: Sequence[Asked], what: str, breaking: bool = False
    ) -> Change:
        table = self._old.table
        telling = [name for name in self._names if len(table.fields[name].values) > 1]
        lines = []
        if len(asked) > MAX_EXAMPLES:
            lines.append(f"arch: {with_counts(one.device.arch for one in asked)}")
            lines += fold_by_column(table, [one.old_row for one in asked], self._names)
        for one in asked[:MAX_EXAMPLES]:
            request = format_values(self._request(one, telling))
            lines.append(f"{'such as ' * (len(asked) > MAX_EXAMPLES)}{request}{self._instead(one)}")

        def items() -> list[dict[str, Any]]:
            old, new = self._pairing.old.kernels, self._pairing.new.kernels
            return [
                {
                    "request": self._request(one, self._names),
                    "old": old[one.old_row][0].symbol,
                    "new": None if one.new_row is None else new[one.new_row][0].symbol,
                }
                for one in asked
            ]

        return Change(kind, f"{counted(len(asked), 'request')}: {what}", lines, items, breaking)

    def _request(self, asked: Asked, names: Sequence[str]) -> dict[str, Any]:
        fields, (arch, driver) = self._old.table.fields, asked.device
        device = {"arch": arch} | (
            {} if driver is None else {"min_driver": driver_version_text(driver)}
        )
        return {**device, **{name: fields[name].at(asked.old_row) for name in names}, **asked.more}

    def _instead(self, asked: Asked) -> str:
        if asked.new_row is None:
            return ""
        old, new = self._old.table.row(asked.old_row), self._new.table.row(asked.new_row)
        before = {"arch": old.arch, **old.values, "guard": old.guard}
        after = {"arch": new.arch, **new.values, "guard": new.guard}
        differing = {name: value for name, value in after.items() if before.get(name) != value}
        return f" now gets {format_values(differing) or new.symbol}"
