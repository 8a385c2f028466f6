"""Reads a family.toml, and expands its variant matrices."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kernel_meta import limits
from kernel_meta.arch import parse_target
from kernel_meta.columns import COLUMN_TYPES, Column, Value
from kernel_meta.dtypes import DTYPES
from kernel_meta.errors import InputError, RequestError, suggestion
from kernel_meta.launch import check_call, check_guard, size_names
from kernel_meta.model import Json
from kernel_meta.names import check_column_name, check_family_name
from kernel_meta.userfiles import as_list, check_keys, expect, read_toml

_Cell = dict[str, Value]


class Variant(NamedTuple):
    arch: str
    values: Mapping[str, Value]
    guard: str
    launch: str


class Spec(NamedTuple):
    path: Path
    name: str
    description: str
    columns: Mapping[str, Column]
    call: Json | None
    launches: Mapping[str, Json]
    """As written, with each kernel's `build`."""
    variants: list[Variant]


def read_spec(path: str | os.PathLike[str]) -> Spec:
    """`path` is a family.toml or its folder."""
    file = Path(path, "family.toml") if os.path.isdir(path) else Path(path)
    required, optional = ("name", "launch", "variants"), ("description", "columns", "call")
    document = check_keys(read_toml(file), str(file), required, optional)
    columns = {
        name: _column(name, table, f"{file}: column {name}")
        for name, table in expect(document.get("columns", {}), dict, f"{file}: columns").items()
    }
    launches = expect(document["launch"], dict, f"{file}: launch")
    call = check_call(document["call"], columns, f"{file}: call") if "call" in document else None
    sizes = size_names(call, columns) if call else []
    variants: list[Variant] = []
    for number, block in enumerate(as_list(document["variants"]), 1):
        where = f"{file}: [[variants]] {number}"
        try:
            variants += _expand(block, columns, launches, limits.ENTRIES - len(variants), where)
        except RequestError as error:
            raise InputError(f"{where}: {error}") from None
        if guard := variants[-1].guard:
            check_guard(guard, columns, sizes, f"{where}: guard")
    return Spec(
        path=file,
        name=check_family_name(expect(document["name"], str, f"{file}: name")),
        description=expect(document.get("description", ""), str, f"{file}: description"),
        columns=columns,
        call=call,
        launches=launches,
        variants=variants,
    )


def _column(name: str, written: Any, where: str) -> Column:
    table = {"type": written} if isinstance(written, str) else written
    check_keys(table, where, ["type"], ["tuning", "default", "default_from", "prefer"])
    if "default" in table and "default_from" in table:
        raise InputError(f"{where} has both default and default_from")
    source = expect(table.get("default_from", ""), str, f"{where}: default_from") or None
    if table["type"] not in COLUMN_TYPES:
        hint = suggestion(table["type"], COLUMN_TYPES) or f"; use {', '.join(COLUMN_TYPES)}"
        raise InputError(f"{where} has the unknown type {table['type']!r}{hint}")
    tuning = expect(table.get("tuning", False), bool, f"{where}: tuning")
    if "prefer" in table and not tuning:
        raise InputError(f"{where} has `prefer`, which only a column with tuning = true may have")
    column = Column(check_column_name(name), table["type"], tuning, default_from=source)
    try:
        return column._replace(
            default=_value(column, table["default"]) if "default" in table else None,
            prefer=tuple(_value(column, value) for value in as_list(table.get("prefer", []))),
        )
    except RequestError as error:
        raise InputError(f"{where}: {error}") from None


def _expand(
    block: Any, columns: Mapping[str, Column], launches: Json, room: int, where: str
) -> list[Variant]:
    check_keys(block, where, ["arch"], ["matrix", "cases", "exclude", "guard", "launch"])
    launch = expect(block.get("launch", next(iter(launches), "")), str, f"{where}: launch")
    if launch not in launches or ("launch" not in block and len(launches) > 1):
        raise InputError(f"{where} must name its launch: one of {', '.join(launches)}")
    guard = expect(block.get("guard", ""), str, f"{where}: guard")
    shared = {**expect(block.get("matrix", {}), dict, f"{where}: matrix"), "arch": block["arch"]}
    # A case is a small matrix of its own, whose values go together. It overrides the shared one.
    matrices = [
        _axes({**shared, **expect(case, dict, f"{where}: each case")}, columns)
        for case in as_list(block.get("cases", {}))
    ]
    if sum(math.prod(map(len, axes.values())) for axes in matrices) > room:
        raise InputError(f"{where} expands past the limit of {limits.ENTRIES} entries")
    excluded = [
        _axes(expect(table, dict, f"{where}: each exclude"), columns)
        for table in as_list(block.get("exclude", []))
    ]
    variants = [
        Variant(str(cell.pop("arch")), cell, guard, launch)
        for axes in matrices
        for cell in _cells(axes, columns)
        if not any(all(cell[name] in values for name, values in rule.items()) for rule in excluded)
    ]
    if not variants:
        raise InputError(f"{where} expands to no variant")
    return variants


def _axes(table: Json, columns: Mapping[str, Column]) -> dict[str, list[Value]]:
    axes: dict[str, list[Value]] = {}
    for name, values in table.items():
        if name == "arch":
            axes[name] = [str(parse_target(str(value))) for value in as_list(values)]
        elif name in columns:
            axes[name] = [_value(columns[name], value) for value in as_list(values)]
        else:
            raise RequestError(f"{name!r} is no column{suggestion(name, columns)}")
    return axes


def _cells(axes: Mapping[str, list[Value]], columns: Mapping[str, Column]) -> Iterator[_Cell]:
    complete = {"arch": axes["arch"]}
    for name, column in columns.items():
        if name in axes:
            complete[name] = axes[name]
        elif column.default is not None:
            complete[name] = [column.default]
        elif column.default_from not in columns:
            raise RequestError(f"it gives no value for {name}, which has no default")
    for values in itertools.product(*complete.values()):
        cell = dict(zip(complete, values, strict=True))
        yield cell | {
            name: cell.get(str(column.default_from), "")
            for name, column in columns.items()
            if name not in cell
        }


def _value(column: Column, written: Any) -> Value:
    value = column.coerce(written)
    if column.type == "dtype" and value not in DTYPES:
        raise RequestError(f"{written!r} is no dtype{suggestion(value, DTYPES)}")
    return value
