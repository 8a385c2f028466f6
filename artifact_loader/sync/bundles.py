"""Writes a folder as a bundle, and checks every byte of one."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path

from artifact_loader.files import replacing
from artifact_loader.manifest import EXPORTED_NAME, SIGNATURE_SUFFIX
from artifact_loader.store.layout import PACKED_NAME
from artifact_loader.transports.base import Readable, StoreFailure
from artifact_loader.transports.bundle import MOST_PARTS, SEAL_START, BundleStore, is_bundle
from kernel_meta import limits
from kernel_meta.errors import InputError, IntegrityError

_DIGEST_CHARS = 64


def add_folder(archive: zipfile.ZipFile, folder: Path, prefix: str = "") -> None:
    """In order of name and with no dates, so that the same files give the same archive."""
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        member = zipfile.ZipInfo(f"{prefix}{path.relative_to(folder)}")
        member.file_size, member.external_attr = path.stat().st_size, 0o100644 << 16
        with path.open("rb") as source, archive.open(member, "w") as target:
            shutil.copyfileobj(source, target, limits.MIB)


def check_replaceable(path: str) -> None:
    if os.path.exists(path) and not is_bundle(path):
        raise InputError(f"{path} exists and is not a bundle; remove it, or choose another name")


def write_bundle(folder: Path, path: str, part_bytes: int | None = None) -> list[str]:
    """The files written. The folder that `folder` is in serves as scratch space."""
    whole = folder.with_name("bundle")
    with whole.open("w+b") as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = SEAL_START + bytes(_DIGEST_CHARS)
            add_folder(archive, folder)
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        file.write(_hash_next(file, size - _DIGEST_CHARS).encode())
        file.flush()
        os.fsync(file.fileno())
    older = BundleStore(path).files
    if part_bytes is None or size <= part_bytes:
        os.replace(whole, path)
        written = [path]
    else:
        written = _split(whole, path, part_bytes)
    for part in older:
        if part.path.startswith(f"{path}.") and part.path not in written:
            Path(part.path).unlink(missing_ok=True)
    return written


def check_bundle(bundle: BundleStore) -> None:
    """Refuses a missing or altered part, and any name that `export` would not have written."""
    if problems := [text for part in bundle.files if (text := _part_problem(*part))]:
        raise IntegrityError("\n  ".join([f"{bundle.location} is not whole:", *problems]))
    try:
        for name in bundle.members:
            is_manifest = name in (EXPORTED_NAME, EXPORTED_NAME + SIGNATURE_SUFFIX)
            if not (is_manifest or re.fullmatch(PACKED_NAME, name)):
                raise IntegrityError(f"corrupt: it holds {name!r}, which is no store object")
        with bundle.whole() as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            if _hash_next(file, size - _DIGEST_CHARS).encode() != file.read():
                raise IntegrityError("corrupt: it was altered after `export` wrote it")
    except (IntegrityError, StoreFailure) as error:
        raise IntegrityError(f"{bundle.location}: {error}") from None


def _split(whole: Path, path: str, part_bytes: int) -> list[str]:
    count = -(-whole.stat().st_size // part_bytes)
    if count > MOST_PARTS:
        raise InputError(f"{path} would have {count} parts, over the limit of {MOST_PARTS}")
    parts, lines = [f"{path}.{number:04}" for number in range(1, count + 1)], []
    with whole.open("rb") as source:
        for part in parts:
            with replacing(part) as file:
                sha256 = _hash_next(source, part_bytes, file.write)
            lines.append(f"{sha256}  {os.path.basename(part)}\n")
    with replacing(path) as file:
        file.write(os.fsencode("".join(lines)))
    return [path, *parts]


def _part_problem(path: str, sha256: str) -> str:
    try:
        with open(path, "rb") as file:
            is_intact = not sha256 or hashlib.file_digest(file, "sha256").hexdigest() == sha256
    except OSError as error:
        return f"{path}: {error.strerror}"
    return "" if is_intact else f"{path}: corrupt: it has another hash than the list of parts gives"


def _hash_next(source: Readable, size: int, copy: Callable[[bytes], object] = len) -> str:
    digest = hashlib.sha256()
    while size > 0 and (chunk := source.read(min(size, limits.MIB))):
        digest.update(chunk)
        copy(chunk)
        size -= len(chunk)
    return digest.hexdigest()
