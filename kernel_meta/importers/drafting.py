"""A listing is what a foreign tree says of a family. Drafting checks it against the files."""

from __future__ import annotations

import hashlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from typing import NamedTuple

from kernel_meta.arch import Device, parse_target, runs_on
from kernel_meta.binaries import Image, describe_impostor, find_kernel, read_images
from kernel_meta.columns import Column, Value
from kernel_meta.errors import BinaryError, InputError, IntegrityError
from kernel_meta.model import Blob, Contents, Draft, Json, Kernel, Row

TIE_BREAKER = Column("kernel", "str", tuning=True)

_BINARY_SUFFIXES = (".cubin", ".fatbin", ".co", ".hsaco")
_MAX_THREADS = 8


Note = Callable[[str], None]
"""It tells the user of something that is worth knowing but is no error."""


class ListedFile(NamedTuple):
    where: str
    read: Callable[[], bytes] | None
    """It is None if the tree lacks the file."""
    sha256: str = ""
    """It is empty if the source gives none."""
    arch: str = ""
    """This is the target that its folder stands for, if any."""


class ListedRow(NamedTuple):
    where: str
    arch: str
    """It is empty if only the binary tells."""
    values: Mapping[str, Value]
    symbol: str | None
    """None stands for the binary's only kernel."""
    path: str = ""
    sha256: str = ""
    threads: int = 0
    shared_bytes: int = 0
    cluster: tuple[int, ...] = ()


class BadRow(NamedTuple):
    """A row that cannot be read stops the import of its family, unless it is excluded."""

    where: str
    text: str
    cause: str


class Listing(NamedTuple):
    name: str
    columns: Sequence[Column]
    rows: Sequence[ListedRow]
    files: Mapping[str, ListedFile] = MappingProxyType({})
    about: Json = MappingProxyType({})
    bad_rows: Sequence[BadRow] = ()


class _Scanned(NamedTuple):
    blob: Blob
    images: list[Image]


def draft_family(listing: Listing, note: Note, table_only: bool = False) -> Draft:
    files = {} if table_only else _with_row_hashes(listing)
    readers = {path: file.read for path, file in sorted(files.items()) if file.read}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        results = pool.map(lambda path: _scan(path, files[path], readers[path]()), readers)
        scanned = dict(zip(readers, results, strict=True))
    rows = [
        (listed, _row(listed, scanned.get(listed.path)))
        for listed in listing.rows
        if listed.arch or listed.path in scanned
    ]
    columns, distinct = _with_tie_breaker(listing.columns, rows, note)
    hashes = {path: file.sha256 for path, file in files.items() if file.sha256}
    hashes |= {path: found.blob.sha256 for path, found in scanned.items()}
    blobs = [found.blob for found in scanned.values()]
    by_hash = {hashes[path]: read for path, read in readers.items()}
    about = dict(listing.about)
    if compilers := {image.compiler for found in scanned.values() for image in found.images} - {""}:
        about["provenance"] = {**about.get("provenance", {}), "compilers": sorted(compilers)}
    return Draft(
        Contents(listing.name, columns, distinct, blobs, hashes, about=about),
        read=lambda sha256: by_hash[sha256](),
        absent=sorted(files.keys() - readers.keys()),
    )


def check_hash(data: bytes, listed: str, where: str) -> str:
    """Returns the hash of the data, which must be the listed one if there is one."""
    found = hashlib.sha256(data).hexdigest()
    if listed and found != listed:
        impostor = describe_impostor(data)
        raise IntegrityError(
            f"{where} should have the sha256 {listed} but has {found}"
            + (f"; it is {impostor}" if impostor else "")
        )
    return found


def _with_row_hashes(listing: Listing) -> dict[str, ListedFile]:
    files = dict(listing.files)
    for row in listing.rows:
        file = files.get(row.path)
        if file and row.sha256:
            if file.sha256 not in ("", row.sha256):
                raise IntegrityError(
                    f"{row.where} gives {row.path} the sha256 {row.sha256}, "
                    f"but it is also listed as {file.sha256}"
                )
            files[row.path] = file._replace(sha256=row.sha256)
    return files


def _scan(path: str, file: ListedFile, data: bytes) -> _Scanned:
    sha256 = check_hash(data, file.sha256, file.where)
    images = read_images(data, file.where) if path.endswith(_BINARY_SUFFIXES) else []
    targets = sorted({str(image.target) for image in images})
    if file.arch and images and not any(i.is_built_for(parse_target(file.arch)) for i in images):
        raise BinaryError(f"{file.where} is built for {', '.join(targets)}, not for {file.arch}")
    arch = file.arch or (targets[0] if len(targets) == 1 else "")
    return _Scanned(Blob(sha256, len(data), arch), images)


def _row(listed: ListedRow, scanned: _Scanned | None) -> Row:
    arch, min_driver = listed.arch, 0
    kernel = Kernel(listed.symbol or "", listed.sha256, "hsaco" if "gfx" in arch else "cubin")
    if scanned:
        arch, built = _settle_arch(arch, scanned)
        where = f"{listed.where}: {listed.path}"
        facts = find_kernel(scanned.images, listed.symbol, built, where)
        kernel, min_driver = facts.kernel._replace(sha256=scanned.blob.sha256), facts.min_driver
        if 0 < kernel.threads < listed.threads:
            raise BinaryError(f"{where} takes {kernel.threads} threads, not {listed.threads}")
    threads = listed.threads or kernel.threads
    kernel = kernel._replace(
        threads=threads, shared_bytes=listed.shared_bytes, cluster=listed.cluster or kernel.cluster
    )
    return Row(arch, listed.values, (kernel,), min_driver=min_driver)


def _settle_arch(declared: str, scanned: _Scanned) -> tuple[str, str]:
    """Returns the row's target and its binary's, since tables name a device and not a target."""
    built = scanned.blob.arch
    if not declared:
        if not built:
            raise BinaryError(f"blob {scanned.blob.sha256} has no single architecture")
        return built, built
    target = parse_target(declared)
    exact = any(image.is_built_for(target) for image in scanned.images)
    if exact or not built or target.suffix == "f" or not runs_on(built, Device(target.chip)):
        return declared, declared
    return built if parse_target(built).chip == target.chip else declared, built


def _with_tie_breaker(
    columns: Sequence[Column], rows: Sequence[tuple[ListedRow, Row]], note: Note
) -> tuple[Sequence[Column], list[Row]]:
    """Where a source's columns do not tell its kernels apart, a further column names them."""
    groups: dict[object, dict[object, tuple[ListedRow, Row]]] = defaultdict(dict)
    for listed, row in rows:
        group = groups[row.arch, *row.values.values()]
        first, _ = group.setdefault((row.kernels, listed.path), (listed, row))
        if first is not listed:
            note(f"{listed.where} repeats {first.where}; they are one entry")
    if all(len(group) == 1 for group in groups.values()):
        return columns, [row for group in groups.values() for _, row in group.values()]
    return [*columns, TIE_BREAKER], [
        row._replace(values={**row.values, TIE_BREAKER.name: name})
        for group in groups.values()
        for name, row in _named(list(group.values())).items()
    ]


def _named(twins: Sequence[tuple[ListedRow, Row]]) -> Mapping[str, Row]:
    if len(twins) == 1:
        return {"": twins[0][1]}
    by_file = {posixpath.splitext(posixpath.basename(at.path))[0]: row for at, row in twins}
    by_symbol = {row.symbol: row for _, row in twins}
    for named in (by_file, by_symbol):
        if len(named) == len(twins) and "" not in named:
            return named
    places = " and ".join(listed.where for listed, _ in twins[:4])
    raise InputError(f"{places} have the same columns and kernel, but differ in how it is launched")
