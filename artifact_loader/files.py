"""Writing files. A name only ever holds complete contents, and never loses a stranger's.

`replacing` is for the objects of a store or cache, and `writing_output` for a path that a user
named. `edit` changes a file that others may be changing too.
"""

from __future__ import annotations

import errno
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from kernel_meta.errors import InputError

TEMPORARY_SUFFIX = ".partial"
_SHARED_FOLDER = stat.S_ISGID | stat.S_IWGRP
_MARK_BYTES = 4096
_EDIT_PATIENCE_SECONDS = 2.0

unfinished: set[str] = set()
"""These paths are removed if a signal ends the process."""
_ending = False


@contextmanager
def replacing(path: str, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a new file, to write and read back, that takes the name if the block succeeds."""
    folder = os.path.dirname(path)
    with temporary_name(folder) as temporary:
        make_folders(folder)
        with _staged(temporary, path, durable) as file:
            share_with_group(file.fileno(), folder)
            yield file


def check_output(path: str, kind: str, is_ours: Callable[[str], bool]) -> None:
    """Whatever is at an output path must be empty or be our own earlier output.

    `kind` names that output, as in "a bundle". A pipe or a device has nothing to lose.
    """
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if os.path.isfile(path) and os.path.getsize(path) and not is_ours(path):
        raise InputError(
            f"{path} exists and is not {kind} that artifact-loader wrote; "
            "remove it, or choose another name"
        )


def begins_with(pattern: bytes) -> Callable[[str], bool]:
    """Recognizes an output by a regular expression for its first bytes."""

    def matches(path: str) -> bool:
        with open(path, "rb") as file:
            return bool(re.match(pattern, file.read(_MARK_BYTES), re.DOTALL))

    return matches


@contextmanager
def writing_output(path: str, kind: str, is_ours: Callable[[str], bool]) -> Iterator[BinaryIO]:
    """Writes under the rule of `check_output`. A link, a pipe or a device stays one."""
    check_output(path, kind, is_ours)
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:
            yield stream
        return
    path = os.path.realpath(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with temporary_name(os.path.dirname(path)) as temporary, _staged(temporary, path) as file:
        yield file


def edit(path: str, change: Callable[[], bytes | None]) -> bool:
    """Writes what `change` makes of the file, if anything. No rival's edit is ever lost.

    It uses no lock, since one may fail or lie. Each editor creates its temporary file first, and
    reads only if it then sees no other's. It removes one that stays too long, which makes that
    editor's rename fail and start again.
    """
    import random

    folder, name = os.path.split(path := os.path.realpath(path))
    make_folders(folder)
    prefix, first_seen = f"{name[:48]}.edit-", dict[str, float]()
    pause, patience = 0.005, _EDIT_PATIENCE_SECONDS
    while True:
        with temporary_name(folder, prefix) as temporary, open(temporary, "xb") as file:
            rivals = {
                entry.path
                for entry in os.scandir(folder)
                if entry.name.startswith(f".{prefix}") and entry.name.endswith(TEMPORARY_SUFFIX)
            } - {temporary}
            if not rivals:
                if (data := change()) is None:
                    return False
                _keep_mode(file, path)
                share_with_group(file.fileno(), folder)
                file.write(data)
                with suppress(FileNotFoundError):
                    _commit(file, temporary, path, durable=True)
                    return True
                patience *= 2  # Otherwise two slow editors could undo each other for ever.
        for rival in rivals:
            now = time.monotonic()
            if now - first_seen.setdefault(rival, now) > patience:
                with suppress(FileNotFoundError):
                    os.unlink(rival)
        time.sleep(random.SystemRandom().uniform(0, pause))
        pause = min(pause * 2, 0.5)


def make_folders(folder: str) -> None:
    """Inside a folder that a group shares, new ones are shared too, whatever the umask."""
    if folder and not os.path.isdir(folder):
        parent = os.path.dirname(folder.rstrip(os.sep))
        make_folders(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
            share_with_group(folder, parent, stat.S_IRWXG | stat.S_ISGID)


def share_with_group(file: str | int, folder: str, bits: int = stat.S_IRGRP) -> None:
    """Adds to the mode of a new file if its folder is setgid and the group may write there."""
    with suppress(OSError):
        if os.stat(folder or ".").st_mode & _SHARED_FOLDER == _SHARED_FOLDER:
            os.chmod(file, os.stat(file).st_mode | bits)


@contextmanager
def temporary_name(folder: str, prefix: str = "") -> Iterator[str]:
    """Yields a hidden name. Whatever has it is removed after the block, or on a signal."""
    # The files of `tempfile` are private to one user, but stores and caches are shared.
    path = os.path.join(folder, f".{prefix}{os.urandom(8).hex()}{TEMPORARY_SUFFIX}")
    unfinished.add(path)
    interrupted = False
    try:
        if _ending:
            raise KeyboardInterrupt
        yield path
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        _remove(path)
        if not interrupted:  # Otherwise threads that still run may make it again.
            unfinished.discard(path)


def abandon_temporaries(for_good: bool = True) -> None:
    """Cleans up for all threads. If `for_good`, none of them can start another file."""
    global _ending
    _ending = for_good
    for _ in range(10):
        time.sleep(0.03)  # A thread may be about to create the file whose name it has taken.
        if not (left := list(filter(os.path.lexists, list(unfinished)))):
            break
        for path in left:
            _remove(path)


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except IsADirectoryError:
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    except OSError:
        pass


@contextmanager
def _staged(temporary: str, path: str, durable: bool = True) -> Iterator[BinaryIO]:
    with open(temporary, "x+b") as file:
        _keep_mode(file, path)
        yield file
        _commit(file, temporary, path, durable)


def _keep_mode(file: BinaryIO, path: str) -> None:
    with suppress(OSError):
        os.chmod(file.fileno(), os.stat(path).st_mode)


def _commit(file: BinaryIO, temporary: str, path: str, durable: bool) -> None:
    file.flush()
    if durable:
        os.fsync(file.fileno())
    written = os.fstat(file.fileno())
    file.close()  # NFS may report a full disk only here.
    try:
        os.replace(temporary, path)
    except OSError:
        # NFS resends a rename whose answer was lost, and then reports the second one's failure.
        if not (os.path.exists(path) and os.path.samestat(os.stat(path), written)):
            raise
