"""A bundle as a store, read in place: a ZIP file with nothing compressed, whole or in parts.

A bundle may be exported again while jobs read it. A store then shows the new one, and beneath it
the one that it first opened.
"""

from __future__ import annotations

import bisect
import errno
import io
import os
import re
import struct
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import accumulate
from typing import Any

from artifact_loader.transports.base import (
    Listed,
    Missing,
    Readable,
    Store,
    StoreFailure,
    Transient,
)
from kernel_meta import limits
from kernel_meta.caching import cached_property
from kernel_meta.errors import FormatError, IntegrityError

FORMAT_VERSION = 1
SEAL_START = b"artifact-loader bundle %d sha256 " % FORMAT_VERSION
"""The ZIP's comment is this, then the hash of every byte before the comment's last 64."""

_ZIP_MAGIC = b"PK\3\4"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_PART_SUFFIX = r"\.\d{4}$"
_PART_LINE = r"([0-9a-fA-F]{64}) [ *][^/\r\n]*(\.\d{4})"
_PART_LINE_CHARS = 512
# A process may often have only 1,024 descriptors.
_MAX_OPEN_PARTS = 32


class BundleStore(Store):
    is_local = True

    def __init__(self, path: str) -> None:
        """`path` is the bundle, the list of its parts, or any one of them."""
        stem = re.sub(_PART_SUFFIX, "", path)
        self.location = stem if stem != path and listed_parts(stem) else path
        self._first: Archive | None = None
        self._latest: Archive | None = None
        with suppress(StoreFailure):
            self.archive()

    def archive(self) -> Archive:
        """Returns the bundle that has the name at this moment."""
        with _as_store_failure(self.location):
            if not (self._latest and self._latest.is_current()):
                self._latest = Archive(self.location)
                self._first = self._first or self._latest
            return self._latest

    def open(self, name: str) -> AbstractContextManager[Readable]:
        return self._holder(name).open(name)

    def has(self, name: str) -> bool:
        return any(name in archive.members for archive in self._readable())

    def size(self, name: str) -> int:
        return self._holder(name).members[name].file_size

    def names(self, folder: str) -> list[str]:
        found = {name for archive in self._readable() for name in archive.members}
        return sorted(name for name in found if name.startswith(f"{folder}/"))

    def listing(self, folder: str) -> list[Listed]:
        members = self.archive().members.items()
        return [Listed(n, one.file_size, None) for n, one in members if n.startswith(f"{folder}/")]

    def _holder(self, name: str) -> Archive:
        for archive in self._readable():
            if name in archive.members:
                return archive
        if name in (archive := self.archive()).members:  # This raises the cause, if there is one.
            return archive
        raise Missing("not in the bundle")

    def _readable(self) -> Iterator[Archive]:
        latest = None
        with suppress(StoreFailure, IntegrityError):
            if (latest := self.archive()).members:
                yield latest
        with suppress(StoreFailure, IntegrityError):
            if (first := self._first) and first is not latest and first.is_intact():
                yield from [first] if first.members else []


class Archive:
    """This is one export of a bundle. It keeps its files open, and so outlasts a new one."""

    def __init__(self, path: str) -> None:
        self._path, self._own_stamp = path, _stamp(path)
        self._paths = list(listed_parts(path)) or [path]
        self._descriptors: list[int] = []
        for part in self._paths if len(self._paths) <= _MAX_OPEN_PARTS else ():
            self._descriptors.append(os.open(part, os.O_RDONLY | os.O_NONBLOCK))
            weakref.finalize(self, os.close, self._descriptors[-1]).atexit = False
        self._stamps = list(map(_stamp, self._descriptors or self._paths))
        self._starts = list(accumulate((stamp[0] for stamp in self._stamps), initial=0))

    def is_current(self) -> bool:
        parts = map(_stamp, self._paths[: len(self._descriptors)])
        return _stamp(self._path) == self._own_stamp and all(
            now == then for now, then in zip(parts, self._stamps, strict=False)
        )

    def is_intact(self) -> bool:
        """Says whether its files are still open, and nothing has been written over them."""
        try:
            return list(map(_stamp, self._descriptors)) == self._stamps
        except OSError:
            return False

    @cached_property
    def members(self) -> dict[str, zipfile.ZipInfo]:
        try:
            with self.reading() as file, zipfile.ZipFile(file) as archive:
                listed, seal = archive.infolist(), archive.comment
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            is_part = re.search(_PART_SUFFIX, self._path)
            cause = "the list of its parts is not beside it" if is_part else error
            raise IntegrityError(f"corrupt: it is cut short or is no bundle ({cause})") from None
        if not seal.startswith(SEAL_START):
            if version := re.match(rb"artifact-loader bundle (\d{1,9}) ", seal):
                raise FormatError(
                    f"{self._path} is in format {int(version[1])}, and this release reads "
                    f"format {FORMAT_VERSION}; upgrade artifact-loader"
                )
            raise IntegrityError("corrupt: it is a ZIP file, but not as `export` wrote it")
        members = {member.orig_filename: member for member in listed}
        if len(members) != len(listed):
            raise IntegrityError("corrupt: it holds one name twice")
        return members

    @contextmanager
    def open(self, name: str) -> Iterator[Readable]:
        member = self.members[name]
        with self.reading(member.header_offset, _LOCAL_HEADER.size) as file:
            header = file.read().ljust(_LOCAL_HEADER.size)
        magic, *lengths = _LOCAL_HEADER.unpack(header)
        if magic != _ZIP_MAGIC or member.compress_type != zipfile.ZIP_STORED:
            raise IntegrityError("corrupt: its ZIP header is damaged")
        # The readers of ZipFile.open would share one file position among threads and forks.
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        with self.reading(start, member.file_size) as file:
            yield file

    @contextmanager
    def reading(self, start: int = 0, size: int | None = None) -> Iterator[io.BufferedReader[Any]]:
        """Yields a range of the bytes that its files make when they are joined."""
        left = max(self._starts[-1] - start, 0) if start >= 0 else 0
        span = _Span(self, start, left if size is None else min(size, left))
        with _as_store_failure(self._path), io.BufferedReader(span) as file:
            yield file

    def read_into(self, buffer: memoryview, offset: int) -> int:
        number = bisect.bisect_right(self._starts, offset) - 1
        offset -= self._starts[number]
        if self._descriptors:
            return os.preadv(self._descriptors[number], [buffer], offset)
        with open(self._paths[number], "rb", buffering=0) as file:
            if _stamp(file.fileno()) != self._stamps[number]:
                self._own_stamp = ()
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return os.preadv(file.fileno(), [buffer], offset)


def is_bundle(path: str) -> bool:
    """Says whether it is meant as one, by its first bytes or as a part. It may be any ZIP."""
    if not os.path.isfile(path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        return is_zip or bool(listed_parts(path) or listed_parts(re.sub(_PART_SUFFIX, "", path)))
    return False


def listed_parts(path: str) -> dict[str, str]:
    """If `path` is a list of parts, maps each one's path to its hash.

    The parts are found beside the list, under its present name.
    """
    lines = []
    if os.path.isfile(path):
        with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
            if re.match(_PART_LINE, first := file.readline(_PART_LINE_CHARS)):
                lines = (first + file.read(limits.BUNDLE_PARTS * _PART_LINE_CHARS)).split("\n")
    matches = (re.fullmatch(_PART_LINE, line.strip()) for line in lines)
    return {path + match[2]: match[1].lower() for match in matches if match}


def _stamp(file: str | int) -> tuple[int, ...]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ino


@contextmanager
def _as_store_failure(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # NFS drops a file that another node replaced. The next try opens the new one.
        kind = Transient if error.errno == errno.ESTALE else StoreFailure
        raise kind(f"{error.filename or path}: {error.strerror}") from error


class _Span(io.RawIOBase):
    def __init__(self, archive: Archive, start: int, size: int) -> None:
        self._archive, self._start, self._size = archive, start, size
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
        room = memoryview(buffer)[: self._size - self._position]
        count = self._archive.read_into(room, self._start + self._position)
        self._position += count
        return count
