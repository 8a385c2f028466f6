"""Cuts a table into subtables, for work that puts a request to each group of its rows.

Each step of the resolver takes time in proportion to its rows, so asking a whole table about every
one of its groups would take quadratic time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from kernel_meta.resolve.matching import Matcher
from kernel_meta.resolve.rowsets import RowsByValue, RowSet, row_numbers
from kernel_meta.table import Table

_SUBTABLE_ROWS = 2048


class Subtable(Matcher):
    """Some of a table's rows, or all of them. Bit N of a set is row `numbers[N]`."""

    def __init__(
        self,
        table: Table,
        by_field: Mapping[str, RowsByValue] | None = None,
        numbers: Sequence[int] = (),
    ) -> None:
        super().__init__(table, by_field)
        self.numbers = numbers or range(len(table))

    def numbers_of(self, rows: RowSet) -> list[int]:
        end, count = rows.bit_length(), rows.bit_count()
        if rows >> end - count == (1 << count) - 1:  # A group's rows stand together.
            return list(self.numbers[end - count : end])
        return [self.numbers[place] for place in row_numbers(rows)]

    def groups(
        self, names: Iterable[str], rows: RowSet | None = None, least: int = 1
    ) -> Iterator[Group]:
        """The rows that agree in some columns, where there are at least `least` of them."""
        planes = [plane for name in names for plane in self.columns[name].field.planes]
        keys, width = _interleaved(planes), len(planes)
        places = defaultdict[bytes, list[int]](list)
        for place in range(len(self.numbers)) if rows is None else row_numbers(rows):
            places[keys[place * width : (place + 1) * width]].append(place)
        for batch in _batches(group for group in places.values() if len(group) >= least):
            subtable, start = self._narrowed([place for group in batch for place in group]), 0
            for group in batch:
                yield Group(subtable, ((1 << len(group)) - 1) << start)
                start += len(group)

    @cached_property
    def _records(self) -> bytes:
        fields = (*self.columns.values(), *self.fields.values())
        return _interleaved([plane for by_value in fields for plane in by_value.field.planes])

    def _narrowed(self, places: Sequence[int]) -> Subtable:
        records = self._records
        width = len(records) // len(self.numbers)
        taken = b"".join([records[place * width : (place + 1) * width] for place in places])
        planes = (taken[at::width] for at in range(width))
        by_field = {
            name: by_value.over(tuple(next(planes) for _ in by_value.field.planes))
            for name, by_value in (self.columns | self.fields).items()
        }
        return Subtable(self.table, by_field, [self.numbers[place] for place in places])


class Group(NamedTuple):
    subtable: Subtable
    rows: RowSet

    @property
    def number(self) -> int:
        """One of the group's rows has this number in the whole table."""
        return self.subtable.numbers[self.rows.bit_length() - 1]

    @property
    def numbers(self) -> list[int]:
        return self.subtable.numbers_of(self.rows)

    @property
    def guards(self) -> list[str]:
        return list(self.subtable.fields["guard"].split(self.rows, str))


def _interleaved(planes: Sequence[bytes]) -> bytes:
    """The result goes row by row, where planes go column by column."""
    records = bytearray(sum(map(len, planes)))
    for at, plane in enumerate(planes):
        records[at :: len(planes)] = plane
    return bytes(records)


def _batches(groups: Iterable[list[int]]) -> Iterator[list[list[int]]]:
    batch: list[list[int]] = []
    rows = 0
    for group in groups:
        if batch and rows + len(group) > _SUBTABLE_ROWS:
            yield batch
            batch, rows = [], 0
        batch.append(group)
        rows += len(group)
    if batch:
        yield batch
