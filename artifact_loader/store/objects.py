"""Says what makes a stored object acceptable, and reads one from one store under those terms."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable
from typing import BinaryIO, Generic, NamedTuple, TypeVar

from artifact_loader.store.blocks import read_frame
from artifact_loader.store.layout import table_name
from artifact_loader.store.verify import corrupt, verified
from artifact_loader.transports.base import Readable, Store
from kernel_meta import limits

T = TypeVar("T")
_CHUNK_BYTES = 1 << 18
_SAMPLE_BYTES = 1024


class Wanted(NamedTuple, Generic[T]):
    name: str
    limit_bytes: int
    accept: Callable[[BinaryIO], T]
    """It checks the object and gives what the caller needs of it, or raises IntegrityError."""
    sha256: str | None = None
    """This is the hash of the object as stored, if known. `limit_bytes` is then its exact size."""
    on_bytes: Callable[[int], None] = lambda so_far: None


class StoredTable(NamedTuple):
    data: bytes
    packed: bytes = b""
    """This is empty if only an unpacked copy was found."""


def wanted_table(pin: str) -> Wanted[StoredTable]:
    def accept(file: BinaryIO) -> StoredTable:
        packed = _contents(file)
        data = verified(read_frame(io.BytesIO(packed), limits.TABLE_BYTES), pin)
        return StoredTable(data, packed)

    return Wanted(table_name(pin), limits.TABLE_BYTES, accept)


def wanted_file(name: str, sha256: str, limit_bytes: int = limits.TREE_FILE_BYTES) -> Wanted[bytes]:
    """Asks for a blob or a table that is stored as a plain file."""
    return Wanted(name, limit_bytes, lambda file: verified(_contents(file), sha256))


def read_object(store: Store, wanted: Wanted[T]) -> T:
    """Tries once. The size and the hash are checked before `accept` sees the object."""
    with store.open(wanted.name) as source:
        file: BinaryIO
        if not isinstance(source, io.BufferedReader):
            file = io.BytesIO()
            copy_checked(source, wanted, file.write)
        else:
            # A local file is read twice, which takes no memory.
            file = source
            if wanted.sha256 or file.seek(0, io.SEEK_END) > wanted.limit_bytes:
                file.seek(0)
                copy_checked(file, wanted, lambda chunk: None)
        file.seek(0)
        return wanted.accept(file)


def copy_checked(source: Readable, wanted: Wanted[T], write: Callable[[bytes], object]) -> None:
    digest, size, start = hashlib.sha256(), 0, b""
    while chunk := source.read(_CHUNK_BYTES):
        size += len(chunk)
        start += chunk[: _SAMPLE_BYTES - len(start)]
        if size > wanted.limit_bytes:
            raise corrupt(start, f"it is larger than {wanted.limit_bytes} bytes")
        if wanted.sha256:
            digest.update(chunk)
        write(chunk)
        wanted.on_bytes(size)
    if wanted.sha256 is None:
        return
    if size < wanted.limit_bytes:
        raise corrupt(start, f"it has only {size} of {wanted.limit_bytes} bytes")
    if digest.hexdigest() != wanted.sha256:
        raise corrupt(start, f"sha256 is {digest.hexdigest()}, not {wanted.sha256}")


def _contents(file: BinaryIO) -> bytes:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    return file.read(size)
