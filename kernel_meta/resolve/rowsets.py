"""Sets of a table's rows, as integers in which bit N stands for row N.

Intersecting two sets of 13,000 rows is then one machine loop over 2 kB.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from kernel_meta.table import Field

RowSet = int
T = TypeVar("T")

_MAX_REMEMBERED = 1024
_FEW_VALUES = 32


def row_numbers(rows: RowSet) -> Iterator[int]:
    lowest = max((rows & -rows).bit_length() - 1, 0)
    bits = f"{rows >> lowest:b}"[::-1]
    at = bits.find("1")
    while at >= 0:
        yield lowest + at
        at = bits.find("1", at + 1)


def row_set(numbers: Iterable[int], row_count: int) -> RowSet:
    digits = bytearray(b"0" * (row_count + 1))
    for number in numbers:
        digits[~number] = ord("1")
    return int(digits, 2)


def failing_fewest(everything: RowSet, demands: Sequence[RowSet]) -> RowSet:
    """The rows that are missing from the fewest of some sets."""
    # within[n] holds the rows that fail at most `allowed` of the first n demands.
    within = [0] * (len(demands) + 1)
    for _allowed in range(len(demands) + 1):
        stricter, within = within, [everything]
        for at, demand in enumerate(demands):
            within.append(within[at] & demand | stricter[at])
        if within[-1]:
            break
    return within[-1]


class RowsByValue(dict[Any, RowSet]):
    """Maps a value, however it is spelt, to the rows that have it. Sets are made on first use."""

    __slots__ = ("_by_byte", "_codes", "_coerce", "field", "value_type")

    def __init__(self, field: Field, coerce: Callable[[Any], Any] = lambda value: value) -> None:
        self.field = field
        self.value_type = type(field.values[0]) if field.values else None
        self._coerce = coerce
        self._codes: dict[Any, int] = {}
        self._by_byte: dict[tuple[int, int], RowSet] = {}

    def __missing__(self, spelling: Any) -> RowSet:
        code = self.code_of(self._coerce(spelling))
        rows = 0
        if code is not None:
            rows = self._with_byte(0, code & 0xFF)
            for plane in range(1, len(self.field.planes)):
                rows &= self._with_byte(plane, code >> 8 * plane & 0xFF)
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        self[spelling] = rows
        return rows

    def code_of(self, value: Any) -> int | None:
        if not self._codes:
            self._codes.update({value: code for code, value in enumerate(self.field.values)})
        return self._codes.get(value)

    def over(self, planes: tuple[bytes, ...]) -> RowsByValue:
        """The same field for other rows."""
        other = RowsByValue(Field(self.field.values, planes), self._coerce)
        other._codes = self._codes
        return other

    def where(self, test: Callable[[Any], object]) -> RowSet:
        rows = 0
        for value in filter(test, self.field.values):
            rows |= self[value]
        return rows

    def split(self, rows: RowSet, key: Callable[[Any], T]) -> dict[T, RowSet]:
        """Sorts some rows by the key of their value. It asks once for each value that they have."""
        found: dict[T, RowSet] = {}
        # A set for each value is quick for a few values, but would take quadratic time for many.
        for _ in range(_FEW_VALUES):
            if not rows:
                return found
            value = self.field.at(rows.bit_length() - 1)
            having, name = rows & self[value], key(value)
            found[name] = found.get(name, 0) | having
            rows ^= having
        numbers: dict[T, list[int]] = {}
        key = functools.cache(key)
        for number in row_numbers(rows):
            numbers.setdefault(key(self.field.at(number)), []).append(number)
        for name, listed in numbers.items():
            found[name] = found.get(name, 0) | row_set(listed, rows.bit_length())
        return found

    def varies_in(self, rows: RowSet) -> bool:
        """Tells whether some rows, of which there is at least one, differ in this field."""
        return self[self.field.at(rows.bit_length() - 1)] & rows != rows

    def _with_byte(self, plane: int, byte: int) -> RowSet:
        if (plane, byte) not in self._by_byte:
            digits = self.field.planes[plane].translate(b"0" * byte + b"1" + b"0" * (255 - byte))
            self._by_byte[plane, byte] = int(b"0" + digits[::-1], 2)
        return self._by_byte[plane, byte]
