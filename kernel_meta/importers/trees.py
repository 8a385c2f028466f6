"""A folder or a wheel, as a set of files that are read on demand from any thread."""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from kernel_meta import limits
from kernel_meta.binaries import describe_impostor
from kernel_meta.errors import InputError
from kernel_meta.names import check_path


class Tree(ABC):
    def __init__(self, location: Path) -> None:
        self.location = location
        self.were_read: set[str] = set()
        self.linked_folders: list[str] = []

    @property
    @abstractmethod
    def paths(self) -> Collection[str]:
        """They are relative, with forward slashes."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def _read(self, path: str) -> bytes: ...

    def read(self, path: str, limit_bytes: int = limits.BLOB_BYTES) -> bytes:
        self.were_read.add(path)
        try:
            check_limit(self.where(path), self.size(path), limit_bytes, "bytes")
            return self._read(path)
        except (OSError, EOFError, ValueError, RuntimeError, zipfile.error, zlib.error) as error:
            raise InputError(f"cannot read {self.where(path)}: {error}") from None

    def text(self, path: str) -> str:
        return decode_text(self.read(path, limits.TABLE_TEXT_BYTES), self.where(path))

    def where(self, path: str) -> str:
        return f"{self.location}/{path}"


class FolderTree(Tree):
    """Hidden files and folders, such as `.git`, are not part of it."""

    @cached_property
    def paths(self) -> Collection[str]:
        folder, paths = self.location, set[str]()
        for parent, folders, names in os.walk(folder, onerror=_refuse_folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            prefix = f"{Path(parent).relative_to(folder).as_posix()}/".removeprefix("./")
            self.linked_folders += [prefix + n for n in folders if Path(parent, n).is_symlink()]
            paths.update(prefix + name for name in names if not name.startswith("."))
            check_limit(folder, len(paths), limits.TREE_FILES, "files")
        return paths

    def __contains__(self, path: str) -> bool:
        """It spares the walk, which would be long in the folder of a lone table."""
        return os.path.isfile(self.where(path))

    def size(self, path: str) -> int:
        return os.path.getsize(self.where(path))

    def _read(self, path: str) -> bytes:
        file = Path(self.where(path))
        # What we read gets published, so a link must not bring in the machine's other files.
        if file.is_symlink() and not file.resolve().is_relative_to(self.location.resolve()):
            raise InputError(f"{file} is a link that leaves the tree; copy the tree with `cp -RL`")
        if not file.is_file():
            raise InputError(f"{file} is not a regular file")
        return file.read_bytes()


class ZipTree(Tree):
    def __init__(self, file: Path) -> None:
        super().__init__(file)
        try:
            self._zip = zipfile.ZipFile(file)
        except (ValueError, RuntimeError, OSError, zipfile.error) as error:
            raise InputError(f"{file} is not a whole wheel or zip file: {error}") from None
        members = [info for info in self._zip.infolist() if not info.filename.endswith("/")]
        check_limit(file, len(members), limits.TREE_FILES, "files")
        unpacked_bytes = sum(member.file_size for member in members)
        if unpacked_bytes > limits.ZIP_RATIO * file.stat().st_size + limits.ZIP_ALLOWANCE_BYTES:
            raise InputError(
                f"{file} unpacks to over the limit of {limits.ZIP_RATIO} times its size"
            )
        self._members: dict[str, zipfile.ZipInfo] = {}
        for member in members:
            path = relative_path(member.filename, str(file))
            if path in self._members:
                raise InputError(f"{file} holds {path} twice")
            if "/." not in f"/{path}":
                self._members[path] = member

    @property
    def paths(self) -> Collection[str]:
        return self._members.keys()

    def size(self, path: str) -> int:
        return self._members[path].file_size

    def _read(self, path: str) -> bytes:
        member = self._members[path]
        # Only for these, and only when given a count, does zipfile unpack no more than it is asked.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is not packed with deflate, as a wheel's files are")
        with self._zip.open(member) as file:
            return file.read(member.file_size)


def open_tree(path: Path) -> Tree:
    return FolderTree(path) if path.is_dir() else ZipTree(path)


def relative_path(written: str, where: str) -> str:
    check_limit(f"{where}: a path", len(written), limits.PATH_CHARS, "characters")
    try:
        return check_path(written.removeprefix("./"))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def decode_text(data: bytes, where: str) -> str:
    """Text is UTF-8 with or without a BOM, and any line ending reads as a newline."""
    if impostor := describe_impostor(data):
        raise InputError(f"{where} is {impostor}")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{where} is not UTF-8 text; save it as UTF-8") from None


def check_limit(subject: object, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"{subject} is over the limit of {limit} {unit}")


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"cannot list {error.filename}: {error.strerror}")
