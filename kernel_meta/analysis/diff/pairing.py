"""Says which entry of a new table stands for which of an old one, though their columns differ."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, count, repeat
from operator import eq
from typing import Any, NamedTuple

from kernel_meta.analysis.requests import without_binary
from kernel_meta.columns import Column, format_value
from kernel_meta.errors import RequestError
from kernel_meta.resolve.rowsets import RowSet, failing_fewest, row_set
from kernel_meta.table import HOST_FIELD, Table

Key = tuple[Any, ...]

_SAMPLES = 32
_MAX_SHIFTS = 16
_MAX_RIVALS = 16
_MAX_SHIFTED_COLUMNS = 4


class Shift(NamedTuple):
    """Some entries went, and others came that differ from them only in these columns."""

    names: Sequence[str]
    pairs: Sequence[tuple[int, int]]
    is_retuning: bool
    """The columns are tuning columns, and no request needs them to tell the entries apart."""


class Side:
    """One table of a pair. Its values read as the columns of the new table hold them."""

    def __init__(self, table: Table, new: Table) -> None:
        self.table, self._new = table, new
        self.kernels = list(map(table.kernels, range(len(table))))
        self.without_binary = without_binary(table)

    def column(self, name: str) -> Iterable[Any]:
        field, values = self.table.fields[name], self.table.fields[name].values
        if (column := self._new.columns.get(name)) and column.type != self.table.columns[name].type:
            values = [_converted(value, column) for value in values]
        return map(values.__getitem__, field.codes())

    def keys(self, names: Sequence[str]) -> list[Key]:
        rows = zip(*map(self.column, names), strict=True) if names else repeat((), len(self.table))
        return list(rows)


class Pairing:
    def __init__(self, old_table: Table, new_table: Table) -> None:
        self.old, self.new = Side(old_table, new_table), Side(new_table, new_table)
        self.has_binaries = old_table.has_binaries and new_table.has_binaries
        """A table that was imported alone knows neither its drivers nor its other files."""
        self.partners: dict[int, int] = {}
        """It maps each old row to the new row with the same values."""
        self.successors: dict[int, int] = {}
        """It maps the old rows of the shifts to their new rows."""
        self.shifts: list[Shift] = []
        self.removed, self.added = list(range(len(old_table))), list(range(len(new_table)))
        shared = ["arch", *(name for name in old_table.columns if name in new_table.columns)]
        ids: dict[Key, int] = {}
        variants = {
            side: [ids.setdefault(key, len(ids)) for key in side.keys(shared)]
            for side in (self.old, self.new)
        }
        built_by = ["guard", "min_driver", HOST_FIELD]
        builds = {side: side.keys(built_by) for side in (self.old, self.new)}

        def symbol(side: Side, number: int) -> Hashable:
            return side.kernels[number][0].symbol

        def is_default(side: Side, number: int) -> Hashable:
            own = (c for c in side.table.columns.values() if c.name not in shared)
            return all(_has_default(side.table, column, number) for column in own)

        # From the surest sign to the least sure. A pair is made only where it has no rival.
        self._pair(lambda side, n: (variants[side][n], builds[side][n]))
        self._pair(lambda side, n: (variants[side][n], builds[side][n], is_default(side, n)))
        self._pair(lambda side, n: (variants[side][n], builds[side][n], symbol(side, n)))
        self._pair(lambda side, n: (variants[side][n], builds[side][n][:2]))
        self._pair(lambda side, n: (variants[side][n], builds[side][n][0]))
        self._pair(lambda side, n: (variants[side][n], symbol(side, n)))
        self._pair(lambda side, n: variants[side][n])
        if self.removed and self.added and (renamed := _renamed(old_table, new_table)):
            values = {
                self.old: self.old.keys([*renamed]),
                self.new: self.new.keys([*renamed.values()]),
            }
            self._pair(lambda side, n: (variants[side][n], values[side][n]))
        if self.removed and self.added:
            self._find_shifts(shared)

    def _find_shifts(self, shared: Sequence[str]) -> None:
        """A few entries show which columns move together, and a join then finds all that did."""
        olds, news = self.old.keys(shared), self.new.keys(shared)
        columns = [self.old.table.columns, self.new.table.columns]
        tuning = {
            at for at, name in enumerate(shared) if at and all(c[name].tuning for c in columns)
        }
        tried: set[tuple[int, ...]] = set()
        for _ in range(_MAX_SHIFTS):
            sample = self.removed[:: len(self.removed) // _SAMPLES + 1]
            seen = Counter(_differences([olds[n] for n in sample], [news[n] for n in self.added]))
            moved = [m for m in seen if m not in tried and (len(m) == 1 or tuning.issuperset(m))]
            if not moved:
                break
            places = min(moved, key=lambda m: (not tuning.issuperset(m), -seen[m], len(m)))
            tried.add(places)
            kept = [name for at, name in enumerate(shared) if at not in places]
            before, after = self.old.keys(kept), self.new.keys(kept)
            rivals: dict[Key, list[int]] = {}
            for number in self.added:
                rivals.setdefault(after[number], []).append(number)
            steps = {
                (old, new): tuple((olds[old][at], news[new][at]) for at in places)
                for old in self.removed
                for new in rivals.get(before[old], ())[:_MAX_RIVALS]
            }
            counts, pairs, taken = Counter(steps.values()), dict[int, int](), set[int]()
            for old, new in sorted(steps, key=lambda pair: -counts[steps[pair]]):
                if (
                    old not in pairs
                    and new not in taken
                    and all(a != b for a, b in steps[old, new])
                ):
                    pairs[old] = new
                    taken.add(new)
            self.successors |= pairs
            self._drop(pairs)
            alike = Counter(before) | Counter(after)
            names = [shared[at] for at in places]
            for is_retuning in True, False:
                own = [
                    (old, new)
                    for old, new in sorted(pairs.items())
                    if is_retuning == (tuning.issuperset(places) and alike[before[old]] == 1)
                ]
                self.shifts += [Shift(names, own, is_retuning)] if own else []

    def _pair(self, key: Callable[[Side, int], Hashable]) -> None:
        if not (self.removed and self.added):
            return
        old, new = _alone(self.old, self.removed, key), _alone(self.new, self.added, key)
        pairs = {number: new[found] for found, number in old.items() if found in new}
        self.partners |= pairs
        self._drop(pairs)

    def _drop(self, pairs: dict[int, int]) -> None:
        taken = set(pairs.values())
        self.removed = [number for number in self.removed if number not in pairs]
        self.added = [number for number in self.added if number not in taken]


def _renamed(old: Table, new: Table) -> dict[str, str]:
    """Maps a column that went to one that came with the same values."""
    come = {
        tuple(new.fields[name].values): name
        for name in reversed(new.columns)
        if name not in old.columns
    }
    gone = {name: tuple(old.fields[name].values) for name in old.columns if name not in new.columns}
    return {name: come[values] for name, values in gone.items() if values in come}


def _differences(olds: Sequence[Key], news: Sequence[Key]) -> Iterator[tuple[int, ...]]:
    """For each old key, gives the few places where the nearest new key of its target differs."""
    columns = list(zip(*news, strict=True))

    @functools.cache
    def having(at: int, value: Any) -> RowSet:
        return row_set(compress(count(), map(eq, columns[at], repeat(value))), len(news))

    for old in olds if news else ():
        alike = [having(at, value) for at, value in enumerate(old)]
        if nearest := failing_fewest(alike[0], alike[1:]):
            new = news[nearest.bit_length() - 1]
            places = tuple(at for at, value in enumerate(old) if value != new[at])
            if 0 < len(places) <= _MAX_SHIFTED_COLUMNS:
                yield places


def _alone(
    side: Side, numbers: Sequence[int], key: Callable[[Side, int], Hashable]
) -> dict[Hashable, int]:
    holders: dict[Hashable, int] = {}
    for number in numbers:
        found = key(side, number)
        holders[found] = -1 if found in holders else number
    return {found: number for found, number in holders.items() if number >= 0}


def _has_default(table: Table, column: Column, number: int) -> bool:
    fields = table.fields
    default = fields[column.default_from].at(number) if column.default_from else column.default
    return default is None or fields[column.name].at(number) == default


def _converted(value: Any, column: Column) -> Any:
    for spelling in (value, format_value(value)):
        with suppress(RequestError):
            return column.coerce(spelling)
    return value
