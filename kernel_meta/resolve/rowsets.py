"""Sets of a table's rows, as integers in which bit N stands for row N.

Intersecting two sets of 13,000 rows is then one machine loop over 2 kB.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kernel_meta.table import Field

RowSet = int

_MAX_REMEMBERED = 1024


def row_numbers(rows: RowSet) -> Iterator[int]:
    bits = f"{rows:b}"[::-1]
    at = bits.find("1")
    while at >= 0:
        yield at
        at = bits.find("1", at + 1)


def row_set(numbers: Iterable[int], row_count: int) -> RowSet:
    digits = bytearray(b"0" * (row_count + 1))
    for number in numbers:
        digits[~number] = ord("1")
    return int(digits, 2)


class RowsByValue(dict[Any, RowSet]):
    """Maps a value, however it is spelt, to the rows that have it. Sets are made on first use."""

    def __init__(self, field: Field, coerce: Callable[[Any], Any] = lambda value: value) -> None:
        self.field = field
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

    def varies_in(self, rows: RowSet) -> bool:
        """Whether some rows, of which there is at least one, differ in this field."""
        return self[self.field.at(rows.bit_length() - 1)] & rows != rows

    def _with_byte(self, plane: int, byte: int) -> RowSet:
        if (plane, byte) not in self._by_byte:
            digits = self.field.planes[plane].translate(b"0" * byte + b"1" + b"0" * (255 - byte))
            self._by_byte[plane, byte] = int(b"0" + digits[::-1], 2)
        return self._by_byte[plane, byte]
