"""The few parts of a 64-bit little-endian ELF file that we need, with every extent checked.

pyelftools takes 4 ms a cubin, which is over a minute for one FlashInfer release.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernel_meta import limits
from kernel_meta.binaries.image import describe_undefined
from kernel_meta.errors import BinaryError

MAGIC = b"\x7fELF"

_HEADER = struct.Struct("<4xBBxBB7xHHI8xQQI2xHHHHH")
_SECTION = struct.Struct("<II16xQQI20x")
_SYMBOL = struct.Struct("<IBBH16x")
_NOTE = struct.Struct("<III")
_SHT_NULL, _SHT_NOTE, _SHT_NOBITS = 0, 7, 8
_SYMBOL_TABLES = (2, 11)  # These are SHT_SYMTAB and SHT_DYNSYM.
_SHN_XINDEX = 0xFFFF
_ET_REL, _STB_GLOBAL, _STT_FUNC = 1, 1, 2
# NVIDIA gives these sections types of its own, but like SHT_NOBITS they take no room in the file.
_ROOMLESS_PREFIXES = (".nv.shared.", ".nv.local.", ".nv.global", ".nv.merc.nv.shared.")


class Section(NamedTuple):
    type: int
    offset: int
    size: int
    link: int


class Elf:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._budget_bytes = limits.ELF_READS_PER_BYTE * len(data)
        self._require(_HEADER.size)
        word_size, byte_order, _, abi_version, kind, machine, version, *rest = _HEADER.unpack_from(
            data
        )
        programs_at, sections_at, flags, program_size, programs, section_size, count, names = rest
        if (word_size, byte_order, section_size) != (2, 1, _SECTION.size):
            raise BinaryError("it is not a 64-bit little-endian ELF file with sections")
        self.abi_version: int = abi_version
        self.is_relocatable = kind == _ET_REL
        self.machine: int = machine
        self.version: int = version
        self.flags: int = flags
        self._require(programs_at + programs * program_size)
        self._require(sections_at + _SECTION.size)
        # Values that do not fit the header's 16 bits stand in the first section header.
        *_, large_count, large_names = _SECTION.unpack_from(data, sections_at)
        sections_end = sections_at + (count or large_count) * _SECTION.size
        self._require(sections_end)
        headers = list(_SECTION.iter_unpack(data[sections_at:sections_end]))
        self._ordered = [Section._make(header[1:]) for header in headers]
        strings = self._read_index(large_names if names == _SHN_XINDEX else names)
        self.sections: dict[str, Section] = {}
        for header, section in zip(headers, self._ordered, strict=True):
            name = self._string(strings, header[0])
            self.sections.setdefault(name, section)
            if section.type not in (_SHT_NULL, _SHT_NOBITS) and not name.startswith(
                _ROOMLESS_PREFIXES
            ):
                self._require(section.offset + section.size)

    def read(self, name: str) -> bytes:
        """A section that is not there reads as empty."""
        section = self.sections.get(name)
        return self._read(section) if section else b""

    def symbols(self, name: str, entry_bits: int | None = 0) -> tuple[dict[int, str], list[str]]:
        """Gives the functions with these bits of `st_other` by index, and the undefined names.

        With None for the bits, it gives every function that is defined.
        """
        table = self.sections.get(name)
        if table is None or table.type not in _SYMBOL_TABLES or table.size % _SYMBOL.size:
            raise BinaryError("its symbol table is missing or damaged")
        strings = self._read_index(table.link)
        entries, undefined = {}, []
        for index, (at, info, other, section) in enumerate(_SYMBOL.iter_unpack(self._read(table))):
            if info & 0xF == _STT_FUNC and (section if entry_bits is None else other & entry_bits):
                entries[index] = self._string(strings, at)
            elif not section and info >> 4 == _STB_GLOBAL:
                undefined.append(self._string(strings, at))
        return entries, undefined

    def dynamic_strings(self, offsets: Iterable[int]) -> list[str]:
        strings = self.read(".dynstr")
        return [self._string(strings, at) for at in offsets]

    def describe_unlinked(self, undefined: list[str]) -> str:
        relocatable = "is relocatable code, as -rdc or -c makes" if self.is_relocatable else ""
        return describe_undefined(undefined) or relocatable

    def notes(self, wanted_type: int) -> Iterator[bytes]:
        for section in self._ordered:
            data, at = self._read(section) if section.type == _SHT_NOTE else b"", 0
            while at + _NOTE.size <= len(data):
                owner_size, size, type_ = _NOTE.unpack_from(data, at)
                start = at + _NOTE.size + _padded(owner_size)
                if type_ == wanted_type:
                    yield data[start : start + size]
                at = start + _padded(size)

    def _read_index(self, index: int) -> bytes:
        if index >= len(self._ordered):
            raise BinaryError(f"it refers to section {index} of {len(self._ordered)}")
        return self._read(self._ordered[index])

    def _read(self, section: Section) -> bytes:
        self._require(section.offset + section.size)
        self._spend(section.size)
        return self._data[section.offset : section.offset + section.size]

    def _string(self, strings: bytes, at: int) -> str:
        end = strings.find(b"\0", at)
        if end < 0:
            raise BinaryError("a name runs past the end of its string table")
        self._spend(end - at)
        return strings[at:end].decode(errors="replace")

    def _spend(self, size_bytes: int) -> None:
        self._budget_bytes -= size_bytes
        if self._budget_bytes < 0:
            raise BinaryError("its sections or names overlap many times over")

    def _require(self, end: int) -> None:
        require_length(self._data, end)


def require_length(data: bytes, end: int) -> None:
    if end > len(data):
        raise BinaryError(f"it is truncated: it has {len(data)} bytes and needs at least {end}")


def _padded(size: int) -> int:
    return size + -size % 4
