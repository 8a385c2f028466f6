"""Says which entry of a new table stands for which of an old one, though their columns differ."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

from kernel_meta.columns import Column, format_value
from kernel_meta.errors import RequestError
from kernel_meta.table import Table

Key = tuple[Any, ...]


class Side:
    """One table of a pair. Its values read as the columns of the new table hold them."""

    def __init__(self, table: Table, new: Table) -> None:
        self.table, self._new = table, new
        self.kernels = list(map(table.kernels, range(len(table))))
        self.without_binary = set(table.rows_without_binary() if table.has_binaries else ())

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
        """From old rows to new rows."""
        self.removed, self.added = list(range(len(old_table))), list(range(len(new_table)))
        shared = ["arch", *(name for name in old_table.columns if name in new_table.columns)]
        ids: dict[Key, int] = {}
        variants = {
            side: [ids.setdefault(key, len(ids)) for key in side.keys(shared)]
            for side in (self.old, self.new)
        }
        builds = {side: side.keys(["guard", "min_driver"]) for side in (self.old, self.new)}

        def symbol(side: Side, number: int) -> Hashable:
            return side.kernels[number][0].symbol

        def is_default(side: Side, number: int) -> Hashable:
            own = (c for c in side.table.columns.values() if c.name not in shared)
            return all(_has_default(side.table, column, number) for column in own)

        # From the surest sign to the least sure. A pair is made only where it has no rival.
        self._pair(lambda side, n: (variants[side][n], builds[side][n]))
        self._pair(lambda side, n: (variants[side][n], builds[side][n], is_default(side, n)))
        self._pair(lambda side, n: (variants[side][n], builds[side][n], symbol(side, n)))
        self._pair(lambda side, n: (variants[side][n], builds[side][n][0]))
        self._pair(lambda side, n: (variants[side][n], symbol(side, n)))
        self._pair(lambda side, n: variants[side][n])

    def _pair(self, key: Callable[[Side, int], Hashable]) -> None:
        if not (self.removed and self.added):
            return
        old, new = _alone(self.old, self.removed, key), _alone(self.new, self.added, key)
        pairs = {number: new[found] for found, number in old.items() if found in new}
        self.partners |= pairs
        taken = set(pairs.values())
        self.removed = [number for number in self.removed if number not in pairs]
        self.added = [number for number in self.added if number not in taken]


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
