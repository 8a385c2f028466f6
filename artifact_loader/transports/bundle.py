"""A bundle as a store, read in place: a ZIP file with nothing compressed, whole or in parts."""

from __future__ import annotations

import bisect
import io
import os
import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any, NamedTuple

from artifact_loader.transports.base import Missing, Readable, Store, StoreFailure
from kernel_meta.caching import cached_property
from kernel_meta.errors import FormatError, IntegrityError

FORMAT_VERSION = 1
SEAL_START = b"artifact-loader bundle %d sha256 " % FORMAT_VERSION
"""The ZIP's comment is this, then the hash of every byte before the comment's last 64."""
MOST_PARTS = 9999

_ZIP_MAGIC = b"PK\3\4"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_PART_SUFFIX = r"\.\d{4}$"
_PART_LINE = r"([0-9a-fA-F]{64}) [ *][^/\r\n]*(\.\d{4})"
_LONGEST_PART_LINE = 512


class BundleFile(NamedTuple):
    path: str
    sha256: str = ""
    """Of a part, as the list of parts gives it."""


class BundleStore(Store):
    is_local = True

    def __init__(self, path: str) -> None:
        """`path` is the bundle, the list of its parts, or any one of them."""
        stem = re.sub(_PART_SUFFIX, "", path)
        self.location = stem if stem != path and _listed_parts(stem) else path

    @cached_property
    def files(self) -> list[BundleFile]:
        return _listed_parts(self.location) or [BundleFile(self.location)]

    @cached_property
    def members(self) -> dict[str, zipfile.ZipInfo]:
        try:
            with self.whole() as file, zipfile.ZipFile(file) as archive:
                listed, seal = archive.infolist(), archive.comment
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            is_part = re.search(_PART_SUFFIX, self.location)
            cause = "the list of its parts is not beside it" if is_part else error
            raise IntegrityError(f"corrupt: it is cut short or is no bundle ({cause})") from None
        if not seal.startswith(SEAL_START):
            if version := re.match(rb"artifact-loader bundle (\d{1,9}) ", seal):
                raise FormatError(
                    f"{self.location} is in format {int(version[1])}, and this release reads "
                    f"format {FORMAT_VERSION}; upgrade artifact-loader"
                )
            raise IntegrityError("corrupt: it is a ZIP file, but not as `export` wrote it")
        members = {member.orig_filename: member for member in listed}
        if len(members) != len(listed):
            raise IntegrityError("corrupt: it holds one name twice")
        return members

    @contextmanager
    def whole(self) -> Iterator[io.BufferedReader[Any]]:
        with self._reading(0, None) as file:
            yield file

    @contextmanager
    def open(self, name: str) -> Iterator[Readable]:
        member = self._member(name)
        with self._reading(member.header_offset, _LOCAL_HEADER.size) as file:
            header = file.read().ljust(_LOCAL_HEADER.size)
        magic, *lengths = _LOCAL_HEADER.unpack(header)
        if magic != _ZIP_MAGIC or member.compress_type != zipfile.ZIP_STORED:
            raise IntegrityError("corrupt: its ZIP header is damaged")
        # Not ZipFile.open, whose readers share one file position among threads and forks.
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        with self._reading(start, member.file_size) as file:
            yield file

    def has(self, name: str) -> bool:
        return name in self._readable_members()

    def size(self, name: str) -> int:
        return self._member(name).file_size

    def names(self, folder: str) -> list[str]:
        return sorted(name for name in self._readable_members() if name.startswith(f"{folder}/"))

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self.members:
            raise Missing("not in the bundle")
        return self.members[name]

    def _readable_members(self) -> dict[str, zipfile.ZipInfo]:
        try:
            return self.members
        except (StoreFailure, IntegrityError):  # Opening any name gives the cause.
            return {}

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((os.path.getsize(file.path) for file in self.files), initial=0))

    @contextmanager
    def _reading(self, start: int, size: int | None) -> Iterator[io.BufferedReader[Any]]:
        try:
            left = max(self._starts[-1] - start, 0) if start >= 0 else 0
            size = left if size is None else min(size, left)
            with io.BufferedReader(_Span(self.files, self._starts, start, size)) as file:
                yield file
        except OSError as error:
            raise StoreFailure(f"{error.filename or self.location}: {error.strerror}") from error


def is_bundle(path: str) -> bool:
    """By its first bytes, or its name if it is a later part."""
    if not os.path.isfile(path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC or bool(BundleStore(path).files[0].sha256)
    return False


def _listed_parts(path: str) -> list[BundleFile]:
    """Empty unless `path` is a list of parts. They are found beside it, under its present name."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            first = file.readline(_LONGEST_PART_LINE)
            if not re.match(_PART_LINE, first):
                return []
            lines = (first + file.read(MOST_PARTS * _LONGEST_PART_LINE)).split("\n")
    except OSError:
        return []
    matches = (re.fullmatch(_PART_LINE, line.strip()) for line in lines)
    return [BundleFile(path + match[2], match[1].lower()) for match in matches if match]


class _Span(io.RawIOBase):
    """A range of the bytes that some files make when they are joined."""

    def __init__(self, files: list[BundleFile], starts: list[int], start: int, size: int) -> None:
        self._files, self._starts, self._start, self._size = files, starts, start, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        at = self._start + self._position
        number = bisect.bisect_right(self._starts, at) - 1
        with open(self._files[number].path, "rb", buffering=0) as file:
            file.seek(at - self._starts[number])
            count = file.readinto(memoryview(buffer)[: self._size - self._position])
        self._position += count
        return count
