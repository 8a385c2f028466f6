"""Writes, checks and imports bundles. The cache is not touched until all of one is verified."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from artifact_loader.files import replacing
from artifact_loader.manifest import EXPORTED_NAME, SIGNATURE_SUFFIX, Manifest, read_manifest
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings
from artifact_loader.store.destination import Destination
from artifact_loader.store.inventory import Inventory
from artifact_loader.store.layout import PACKED_NAME, index_name, table_name
from artifact_loader.store.mirrors import explain
from artifact_loader.sync.holdings import Holdings
from artifact_loader.sync.locating import index_of
from artifact_loader.sync.meter import Meter
from artifact_loader.sync.selection import Filters, Part, select
from artifact_loader.sync.sources import Sources
from artifact_loader.sync.transfer import Moved, Transfer
from artifact_loader.transports.base import Readable, StoreFailure
from artifact_loader.transports.bundle import MOST_PARTS, SEAL_START, BundleStore, is_bundle
from kernel_meta import limits
from kernel_meta.errors import InputError, IntegrityError

_DIGEST_CHARS = 64


def add_folder(archive: zipfile.ZipFile, folder: Path, prefix: str = "") -> None:
    """Files go in order of name and with no dates, so the same ones give the same archive."""
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        member = zipfile.ZipInfo(f"{prefix}{path.relative_to(folder)}")
        member.file_size, member.external_attr = path.stat().st_size, 0o100644 << 16
        with path.open("rb") as source, archive.open(member, "w") as target:
            shutil.copyfileobj(source, target, limits.MIB)


def check_replaceable(path: str) -> None:
    if os.path.exists(path) and not is_bundle(path):
        raise InputError(f"{path} exists and is not a bundle; remove it, or choose another name")


def write_bundle(folder: Path, path: str, part_bytes: int | None = None) -> list[str]:
    """Returns the files that it wrote. The parent of `folder` serves as scratch space."""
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
    if problems := [
        f"{path}: corrupt: it has another hash than the list of parts gives"
        if found
        else f"{path}: missing, or not readable"
        for path, sha256 in bundle.files
        if sha256 and (found := file_digest(path)) != sha256
    ]:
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


class Imported(NamedTuple):
    manifest: Manifest
    parts: list[Part]
    moved: Moved
    cached: set[str]
    """The blobs that the cache's blocks now hold, from this bundle or from earlier ones."""


def import_bundle(path: str, settings: Settings, meter: Meter | None = None) -> Imported:
    if os.path.isdir(path):
        raise InputError(
            f"{path} is a folder; for an exported one, run `artifact-sync pull -m` on it"
        )
    if not os.path.isfile(path):
        raise InputError(f"{path}: No such file")
    bundle = BundleStore(os.path.abspath(path))
    check_bundle(bundle)
    manifest = Registry(read_manifest(bundle.location), settings).manifest  # Checks a signature.
    sources = Sources([bundle], settings, reads_cache=False)
    names = [
        name
        for name, pin in manifest.pins.items()
        if bundle.has(table_name(pin)) or bundle.has(index_name(pin))
    ]
    whole = select(sources.families(manifest, names), Filters())

    held = Holdings(bundle, whole, meter)
    if held.answers:
        raise explain(f"the contents of {bundle.location}", held.answers)
    if absent := {sha256 for block in held.listed for sha256 in block.blobs} - held.blobs:
        raise IntegrityError(f"{bundle.location} lacks {min(absent)}, which its index lists")

    cache = sources.downloads.cache
    parts = [part._replace(blobs=part.blobs & held.blobs) for part in whole]
    moved = Transfer(sources, cache, meter, proven=held.blocks).run(parts)
    # A bundle of what is new counts on the blocks of the older release.
    blocks = Inventory(cache).blocks()
    for part in parts:
        Destination(cache).merge_index(part.pin, index_of(blocks, part.table))
    return Imported(manifest, parts, moved, {blob for block in blocks for blob in block.blobs})


def _split(whole: Path, path: str, part_bytes: int) -> list[str]:
    count = -(-whole.stat().st_size // part_bytes)
    if count > MOST_PARTS:
        raise InputError(f"{path} would have {count} parts, over the limit of {MOST_PARTS}")
    parts, lines = [f"{path}.{number:04}" for number in range(1, count + 1)], []
    with whole.open("rb") as source:
        for part in parts:
            with replacing(part) as file:
                sha256 = _hash_next(source, part_bytes, copy_to=file)
            lines.append(f"{sha256}  {os.path.basename(part)}\n")
    with replacing(path) as file:
        file.write(os.fsencode("".join(lines)))
    return [path, *parts]


def file_digest(path: str) -> str | None:
    """The sha256 of a plain file, or None if there is none to read."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _hash_next(source: Readable, size: int, copy_to: BinaryIO | None = None) -> str:
    digest = hashlib.sha256()
    while size > 0 and (chunk := source.read(min(size, limits.MIB))):
        digest.update(chunk)
        if copy_to:
            copy_to.write(chunk)
        size -= len(chunk)
    return digest.hexdigest()
