"""Reads a requirements file. What its names mean is settled later, against a table."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from kernel_meta import limits
from kernel_meta.errors import FormatError, InputError, RequestError
from kernel_meta.hosts import parse_host
from kernel_meta.userfiles import as_list, parse_record, parse_toml, parse_value, read_text

FORMAT_VERSION = 1

Kind = Literal["require", "forbid"]
Written = Mapping[str, Sequence[Any]]
"""It holds each name's values and ranges as they were written."""

_KINDS: tuple[Kind, ...] = ("require", "forbid")
_RANGE = r"\s*(-?\d{1,19})\s*\.\.\s*(-?\d{1,19})\s*"


class _File(NamedTuple):
    format: int = FORMAT_VERSION
    require: tuple[Any, ...] = ()
    forbid: tuple[Any, ...] = ()


class _Range(NamedTuple):
    from_: int
    to: int
    step: int = 1


class Requirement(NamedTuple):
    """One `[[require]]` or `[[forbid]]` block."""

    kind: Kind
    family: str
    axes: Written
    exclusions: Sequence[Written]
    min_driver: int | None
    path: str
    line: int
    on_host: str | None = None

    @property
    def where(self) -> str:
        return f"{self.path}:{self.line}"


def read_requirements(*paths: str | os.PathLike[str]) -> list[Requirement]:
    return [one for path in paths for one in _read_file(os.fspath(path))]


def parse_requirement(kind: Kind, block: Any, path: str, line: int) -> Requirement:
    where = f"{path}:{line}"
    rest = dict(parse_value(dict, block, f"{where}: [[{kind}]]"))
    if "family" not in rest:
        raise InputError(f"{where}: [[{kind}]] needs the key 'family'")
    family = parse_value(str, rest.pop("family"), f"{where}: family").strip()
    excluded = as_list(rest.pop("exclude", []))
    if len(excluded) > limits.EXCLUSIONS:
        raise InputError(f"{where} is over the limit of {limits.EXCLUSIONS} exclusions")
    exclusions = [
        _axes(parse_value(dict, one, f"{where}: each exclude"), where) for one in excluded
    ]
    driver = _driver(rest.pop("min_driver"), where) if "min_driver" in rest else None
    host = _host(rest.pop("on_host"), f"{where}: on_host") if "on_host" in rest else None
    if (driver, host) != (None, None) and "arch" not in rest:
        raise InputError(f"{where}: {'on_host' if driver is None else 'min_driver'} needs arch")
    requirement = Requirement(
        kind, family, _axes(rest, where), exclusions, driver, path, line, host
    )
    _check_limits([requirement], where)
    return requirement


def _read_file(path: str) -> list[Requirement]:
    text = read_text(path)
    document = parse_toml(text, path)
    if (
        version := parse_value(int, document.get("format", 1), f"{path}: format")
    ) != FORMAT_VERSION:
        raise FormatError(
            f"{path} is in format {version}, and this release reads format {FORMAT_VERSION}; "
            "upgrade artifact-loader"
        )
    blocks, found = parse_record(_File, document, path), []
    for kind in _KINDS:
        lines = _header_lines(text, kind)
        for block in getattr(blocks, kind):
            found.append(parse_requirement(kind, block, path, next(lines, 1)))
    if not found:
        raise InputError(f"{path} has no [[require]] or [[forbid]], so it would check nothing")
    _check_limits(found, path)
    return sorted(found, key=lambda requirement: requirement.line)


def _header_lines(text: str, kind: Kind) -> Iterator[int]:
    header = re.compile(rf"""\s*\[\[?\s*["']?{kind}["']?\s*\]""")
    return (number for number, line in enumerate(text.split("\n"), 1) if header.match(line))


def _axes(table: Mapping[str, Any], where: str) -> Written:
    if len(table) > limits.REQUIREMENT_NAMES:
        raise InputError(f"{where} is over the limit of {limits.REQUIREMENT_NAMES} names")
    axes = {}
    for name, values in table.items():
        axes[name] = [_item(value, f"{where}: {name}") for value in as_list(values)]
        if not axes[name]:
            raise InputError(f"{where}: {name} is an empty list, which expands to no cell")
    return axes


def _item(value: Any, where: str) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(_RANGE, value)):
        value = {"from": int(match[1]), "to": int(match[2])}
    if not isinstance(value, dict):
        return value
    first, last, step = parse_record(_Range, value, where)
    if step < 1 or last < first:
        raise InputError(f"{where}: from {first} to {last} in steps of {step} expands to no cell")
    if (last - first) // step >= limits.LISTED_VALUES:
        raise InputError(
            f"{where} is over the limit of {limits.LISTED_VALUES:,} values; add a step"
        )
    return range(first, last + 1, step)


def _driver(written: Any, where: str) -> int:
    match = re.fullmatch(r"(\d{1,2})(?:\.(\d))?", str(written).strip())
    if not match:
        raise InputError(f'{where}: min_driver is {written!r}; give a CUDA version, such as "12.8"')
    return int(match[1]) * 1000 + int(match[2] or 0) * 10


def _host(written: Any, where: str) -> str:
    try:
        return str(parse_host(parse_value(str, written, where)))
    except RequestError as error:
        raise InputError(f"{where}: {error}") from None


def _check_limits(requirements: Sequence[Requirement], where: str) -> None:
    cells = sum(math.prod(value_counts(one.axes)) for one in requirements)
    values = sum(
        sum(value_counts(axes)) for one in requirements for axes in (one.axes, *one.exclusions)
    )
    for what, count, limit in (
        ("cells", cells, limits.CELLS),
        ("values", values, limits.LISTED_VALUES),
    ):
        if count > limit:
            raise InputError(
                f"{where} expands past the limit of {limit:,} {what}; "
                "give ranges a step, or leave out what may have any value"
            )


def value_counts(axes: Written) -> list[int]:
    return [
        sum(len(item) if isinstance(item, range) else 1 for item in items)
        for items in axes.values()
    ]
