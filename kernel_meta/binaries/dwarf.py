"""Reads the layout of kernels' parameters from the DWARF in PTX that was compiled with -G.

A plain build shows a struct only as so many bytes. The numbers are those of the DWARF standard.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernel_meta.binaries.image import Member

_ARRAY, _CLASS, _ENUM, _PARAMETER, _MEMBER, _POINTER, _REFERENCE = 1, 2, 4, 5, 13, 15, 16
_STRUCT, _BASE_CLASS, _BASIC, _FUNCTION = 19, 28, 36, 46
_NAME, _SIZE, _BITS, _UPPER_BOUND, _COUNT, _OFFSET, _ENCODING, _TYPE = 3, 11, 13, 47, 55, 56, 62, 73
_LINKAGE_NAME, _FLOAT = 0x2007, 4
_FORM_BYTES = {1: 8, 5: 2, 6: 4, 7: 8, 11: 1, 12: 1, 14: 4, 16: 8, 19: 4, 23: 4, 25: 0}
_BLOCK_LENGTH_BYTES = {3: 2, 4: 4, 10: 1}
_STRING, _SIGNED, _UNSIGNED = 8, 13, 15
_UNIT_HEADER_BYTES = 11


class _Entry(NamedTuple):
    tag: int
    attributes: dict[int, Any]
    children: list[_Entry]


def parameter_members(ptx: bytes, symbol: str) -> list[list[Member]]:
    """Gives each parameter's members in order, or nothing if the compiler did not tell."""
    try:
        entries = _read_entries(_section(ptx, b"abbrev"), _section(ptx, b"info"))
        for tag, attributes, children in entries.values():
            if tag == _FUNCTION and attributes.get(_LINKAGE_NAME, attributes.get(_NAME)) == symbol:
                params = [child.attributes for child in children if child.tag == _PARAMETER]
                return [sorted(_members(entries, p[_TYPE], 0, p.get(_NAME, ""))) for p in params]
    except LookupError:
        pass
    return []


def _members(entries: dict[int, _Entry], type_: int, offset: int, name: str) -> Iterator[Member]:
    tag, attributes, children = entries[type_]
    size = _size(entries, type_)
    if tag in (_POINTER, _REFERENCE):
        yield Member(offset, size, "pointer", name)
    elif tag in (_BASIC, _ENUM):
        yield Member(
            offset, size, "float" if attributes.get(_ENCODING) == _FLOAT else "integer", name
        )
    elif tag == _ARRAY:
        for at, start in enumerate(range(0, size, _size(entries, attributes[_TYPE]) or 1)):
            yield from _members(entries, attributes[_TYPE], offset + start, f"{name}[{at}]")
    elif tag in (_STRUCT, _CLASS) and not any(_BITS in child.attributes for child in children):
        for inner in (
            child.attributes for child in children if child.tag in (_MEMBER, _BASE_CLASS)
        ):
            if (place := inner.get(_OFFSET)) is not None:
                # An offset is a number, or an instruction of one byte that adds a number.
                start = place if isinstance(place, int) else _leb128(io.BytesIO(place[1:]))
                path = f"{name}.{inner[_NAME]}" if _NAME in inner else name
                yield from _members(entries, inner[_TYPE], offset + start, path)
    elif _SIZE not in attributes:  # It is a typedef or a qualifier.
        yield from _members(entries, attributes[_TYPE], offset, name)
    else:  # It is a union, or has bit fields.
        yield Member(offset, size, "opaque", name)


def _size(entries: dict[int, _Entry], type_: int) -> int:
    tag, attributes, children = entries[type_]
    if _SIZE in attributes or tag in (_POINTER, _REFERENCE):
        return int(attributes.get(_SIZE, 8))
    size = _size(entries, attributes[_TYPE])
    for bounds in (child.attributes for child in children):
        size *= bounds[_COUNT] if _COUNT in bounds else bounds[_UPPER_BOUND] + 1
    return size


def _section(ptx: bytes, name: bytes) -> io.BytesIO:
    """Assembles a section's data directives. A label reads as zero."""
    body = re.findall(rb"\.section\s+\.debug_%s\s*\{([^}]*)\}" % name, ptx)[0]
    data = bytearray()
    for bits, values in re.findall(rb"^\s*\.b(\d+)\s+([^/\n]+)", body, re.MULTILINE):
        for value in map(bytes.strip, values.split(b",")):
            data += (int(value) if value.isdigit() else 0).to_bytes(int(bits) // 8, "little")
    return io.BytesIO(data)


def _read_entries(abbreviations: io.BytesIO, info: io.BytesIO) -> dict[int, _Entry]:
    shapes = {}
    while code := _leb128(abbreviations):
        tag, has_children = _leb128(abbreviations), _leb128(abbreviations)
        pairs = iter(lambda: (_leb128(abbreviations), _leb128(abbreviations)), (0, 0))
        shapes[code] = tag, has_children, list(pairs)
    entries, parents = dict[int, _Entry](), [_Entry(0, {}, [])]
    info.seek(_UNIT_HEADER_BYTES)
    while not entries or len(parents) > 1:
        at, code = info.tell(), _leb128(info)
        if not code:
            parents.pop()
            continue
        tag, has_children, forms = shapes[code]
        entries[at] = _Entry(tag, {key: _value(info, form) for key, form in forms}, [])
        parents[-1].children.append(entries[at])
        parents += [entries[at]] * has_children
    return entries


def _value(data: io.BytesIO, form: int) -> int | str | bytes:
    if form == _STRING:
        return bytes(iter(lambda: data.read(1)[0], 0)).decode(errors="replace")
    if form in (_SIGNED, _UNSIGNED):
        return _leb128(data)
    if form in _BLOCK_LENGTH_BYTES:
        return data.read(int.from_bytes(data.read(_BLOCK_LENGTH_BYTES[form]), "little"))
    return int.from_bytes(data.read(_FORM_BYTES[form]), "little")


def _leb128(data: io.BytesIO) -> int:
    byte = data.read(1)[0]
    return byte if byte < 0x80 else byte - 0x80 | _leb128(data) << 7
