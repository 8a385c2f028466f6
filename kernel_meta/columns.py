"""The typed columns that a family declares, and the one place where their values are read."""

from __future__ import annotations

import operator
from typing import Any, Literal, NamedTuple

from kernel_meta.dtypes import dtype_name
from kernel_meta.errors import RequestError

Value = int | bool | str
ColumnType = Literal["int", "bool", "str", "dtype"]
COLUMN_TYPES: tuple[ColumnType, ...] = ("int", "bool", "str", "dtype")

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class Column(NamedTuple):
    name: str
    type: ColumnType
    tuning: bool = False
    """A tuning column changes only speed, so a request may leave it out."""
    default: Value | None = None
    """This stands in when a request leaves out a column that changes the result."""
    prefer: tuple[Value, ...] = ()
    """These are values of a tuning column, best first."""
    default_from: str | None = None
    """This column's value stands in as the default, as `dtype` may for `kv_dtype`."""

    def coerce(self, value: Any) -> Value:
        """The value as the table holds it, from a Python value or the text of one."""
        try:
            if self.type == "int":
                return int(value) if isinstance(value, str) else int(operator.index(value))
            if self.type == "bool":
                return _BOOLEANS[str(value).strip().lower()]
            if self.type == "dtype":
                return dtype_name(value)
            return str.strip(value)
        except (TypeError, ValueError, KeyError):
            raise RequestError(f"{self.name} takes {self.type} values, not {value!r}") from None


def format_values(values: Any) -> str:
    """A mapping of columns as a user would type it."""
    return " ".join(f"{name}={format_value(value)}" for name, value in values.items())


def format_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
