"""Reading the text files that people write, with errors that name the file and the cause."""

from __future__ import annotations

import functools
import os
import tomllib
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from kernel_meta import limits
from kernel_meta.errors import InputError, suggestion

T = TypeVar("T")
_TYPE_WORDS = {
    dict: "a table",
    list: "a list",
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "a boolean",
}


def read_text(path: str | os.PathLike[str]) -> str:
    """Reads UTF-8 with or without a BOM. Any line ending reads as a newline."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(limits.TEXT_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > limits.TEXT_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {limits.TEXT_FILE_BYTES} bytes")
    return text


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    return parse_toml(read_text(path), str(path))


def parse_toml(text: str, where: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid TOML: {error}") from None


def parse_record(record: type[T], table: Any, where: str, separator: str = ": ") -> T:
    """Read a TOML or JSON table into a named tuple, whose annotations are the schema.

    A field with a default is optional, and the field `from_` reads the key `from`. Any other key
    is refused, since a misspelt one would be a setting that silently does nothing. `separator`
    stands between `where` and a key in messages.
    """
    fields = _fields(cast(type, record))
    for key in parse_value(dict, table, where):
        if key not in fields:
            hint = suggestion(key, fields) or f"; the keys are {', '.join(fields)}"
            raise InputError(f"{where} has an unknown key {key!r}{hint}")
    values = {}
    for key, (name, kind, required) in fields.items():
        if key in table:
            values[name] = parse_value(kind, table[key], f"{where}{separator}{key}")
        elif required:
            raise InputError(f"{where} needs the key {key!r}")
    return record(**values)


def parse_value(kind: Any, value: Any, where: str) -> Any:
    """Check a value against an annotation, and build the records inside it.

    `tuple[X, ...]` takes a list or one X, and `list[X]` takes only a list. A union takes its first
    member that has the value's outer type. `None` is only ever a default.
    """
    if kind is Any or (kind is type(value) and kind is not NoneType):
        return value
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    members = tuple(member for member in members if member is not NoneType)
    for member in members:
        origin, inner = get_origin(member), get_args(member)
        if origin is Literal:
            if any(type(value) is type(choice) and value == choice for choice in inner):
                return value
        elif origin is tuple and not isinstance(value, list):
            return (parse_value(inner[0], value, where),)
        elif type(value) is _outer_type(member) or (member is float and type(value) is int):
            if origin in (list, tuple):
                return origin(
                    parse_value(inner[0], v, f"{where}[{i}]") for i, v in enumerate(value)
                )
            if origin is not None:
                return {k: parse_value(inner[1], v, f"{where}.{k}") for k, v in value.items()}
            return parse_record(member, value, where, ".") if hasattr(member, "_fields") else value
    choices = [c for member in members if get_origin(member) is Literal for c in get_args(member)]
    words = [_TYPE_WORDS[_outer_type(m)] for m in members if get_origin(m) is not Literal]
    words += [str(c).lower() if isinstance(c, bool) else f'"{c}"' for c in choices]
    hint = suggestion(value, choices) if isinstance(value, str) else ""
    raise InputError(f"{where} must be {' or '.join(dict.fromkeys(words))}, not {value!r}{hint}")


@functools.cache
def _fields(record: Any) -> dict[str, tuple[str, Any, bool]]:
    """Maps each key to its field's name, its annotation and whether it is required."""
    return {
        name.removesuffix("_"): (name, kind, name not in record._field_defaults)
        for name, kind in get_type_hints(record).items()
    }


def _outer_type(kind: Any) -> Any:
    origin = get_origin(kind) or kind
    return (
        dict if origin is Mapping or hasattr(kind, "_fields") else {tuple: list}.get(origin, origin)
    )


def as_list(value: Any) -> list[Any]:
    """One value may stand for a list of one."""
    return value if isinstance(value, list) else [value]
