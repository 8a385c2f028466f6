"""FlashInfer's store: folders of cubins, each with a `checksums.txt` and most with a table."""

from __future__ import annotations

import functools
import json
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from kernel_meta import limits
from kernel_meta.columns import Column
from kernel_meta.errors import InputError
from kernel_meta.importers.cpp_tables import read_cpp_tables
from kernel_meta.importers.drafting import ListedFile, ListedRow, Listing, Note, check_hash
from kernel_meta.importers.flashinfer.pins import CHECKSUMS, Pins, family_of_folder, read_checksums
from kernel_meta.importers.trees import FolderTree, Tree, relative_path
from kernel_meta.model import Draft
from kernel_meta.names import parse_digest

FORMAT = "flashinfer"
KERNEL_MAP = "kernel_map.json"

_HEADER = "include/flashinfermetainfo.h"  # Its case differs from folder to folder.
_ID = r"(?:^|/)([0-9a-f]{40}(?:/[^/]+){1,4})$"
_LEFTOVERS = (".lock", ".tmp")


def is_header(path: str) -> bool:
    return posixpath.basename(path).lower() == posixpath.basename(_HEADER)


def is_release(tree: Tree) -> bool:
    return any(map(is_header, tree)) or any(re.search(_ID, at) for at in find_folders(tree))


def find_folders(tree: Tree) -> list[str]:
    """The oldest releases have no `checksums.txt`, and so deep-gemm has no mark but its name."""
    folders = set()
    for path in tree.paths:
        parent, name = posixpath.split(path)
        if name == CHECKSUMS or (parent.endswith("deep-gemm") and name.endswith(".cubin")):
            folders.add(parent)
        elif f"/{path}".lower().endswith(f"/{_HEADER}"):
            folders.add(posixpath.dirname(parent))
    return sorted(folders)


def find_root(source: Path) -> Path:
    """Finds the folder in or above `source` that can serve as a FlashInfer repository."""
    tree, roots = FolderTree(source), set()
    for local in find_folders(tree) if source.is_dir() else ():
        whole, stored = source.absolute() / local, Path(_store_folder(tree, local))
        roots.add(whole.parents[len(stored.parts) - 1])
    if len(roots) != 1:
        raise InputError(f"{source} is not a folder in FlashInfer's layout")
    return roots.pop()


def list_families(tree: Tree, note: Note) -> list[Listing]:
    folders = find_folders(tree)
    members = _members(tree, folders)
    listings = [
        listing
        for local in folders
        for listing in _Folder(tree, local, _store_folder(tree, local)).list(members[local], note)
    ]
    # A cache may hold two releases, and a release may hold twin folders for different chips.
    counts = Counter(listing.name for listing in listings)
    return [
        listing._replace(name=_with_ids(listing)) if counts[listing.name] > 1 else listing
        for listing in listings
    ]


def list_pinned_families(
    tree: Tree, pins: Pins, families: Collection[str], note: Note
) -> list[Listing]:
    """Lists only what the pins vouch for."""
    held = local_folders(tree)
    listings: list[Listing] = []
    for pin in pins.for_families(families):
        local = held.get(pin.folder, pin.folder)
        if posixpath.join(local, CHECKSUMS) in tree.paths:
            folder = _Folder(tree, local, pin.folder, pin.sha256)
            if pins.kernel_map and pin.name == "DEEPGEMM" and folder.holds(KERNEL_MAP):
                folder.add(KERNEL_MAP, pins.kernel_map)
            first, *others = folder.list((), note)
            listings.append(first._replace(name=pin.family))
            listings += [
                other._replace(name=pin.family + other.name.removeprefix(first.name))
                for other in others
            ]
        elif pin.folder == pin.path_literal.value.strip().rstrip("/"):
            raise InputError(
                f"{pin.name} pins {pin.folder}/{CHECKSUMS}, which the source lacks; "
                "are they of the same release?"
            )
        else:
            # A nested pin has a folder for each CPU, and FlashInfer fetches only its own.
            note(f"{pin.folder} is pinned but absent")
    return listings


def local_folders(tree: Tree) -> dict[str, str]:
    """Maps each folder's path in a FlashInfer store to its path in the tree."""
    return {_store_folder(tree, local): local for local in find_folders(tree)}


def in_folder_of(listing: Listing, listings: Sequence[Listing]) -> list[str]:
    """Names the families of one folder, or none for another project's family."""
    folder = listing.about.get("folder")
    return [one.name for one in listings if folder and one.about["folder"] == folder]


def warn_of_absent_files(draft: Draft) -> str:
    """Names the files that FlashInfer will ask for and this family cannot give, if any."""
    folder, absent = draft.contents.about.get("folder"), list(draft.absent)
    if folder and folder.endswith("deep-gemm"):
        absent += {f"{folder}/{KERNEL_MAP}"} - draft.contents.files.keys()
    if not (folder and absent):
        return ""
    more = f" and {len(absent) - 1:,} more files" * (len(absent) > 1)
    return (
        f"FlashInfer will need {absent[-1]}{more}, which {draft.contents.name} lacks; "
        "import from a repository that has them, with --flashinfer"
    )


class _Folder:
    def __init__(self, tree: Tree, local: str, stored: str, pin: str = "") -> None:
        self._tree, self._local, self._stored = tree, local, stored
        target = re.search(r"\bsm_\d{2,3}[af]?$", stored)
        self._arch = target[0] if target else ""
        self._files: dict[str, ListedFile] = {}
        if self.holds(CHECKSUMS):
            path = self._path(CHECKSUMS)
            where = tree.where(path)
            listed = read_checksums(tree.read(path, limits.TABLE_TEXT_BYTES), where, pin)
            self._files[CHECKSUMS] = ListedFile(where, lambda: listed.data)
            for name, sha256 in listed.hashes.items():
                self.add(name, sha256)

    def holds(self, name: str) -> bool:
        return self._path(name) in self._tree.paths

    def add(self, name: str, sha256: str = "") -> None:
        path = self._path(name)
        read = functools.partial(self._tree.read, path) if self.holds(name) else None
        self._files[name] = ListedFile(self._tree.where(path), read, sha256, self._arch)

    def list(self, present: Iterable[str], note: Note) -> Sequence[Listing]:
        for name in sorted(set(present) - self._files.keys()):
            if CHECKSUMS in self._files and name != KERNEL_MAP:
                note(f"{self._tree.where(self._path(name))} is not in {CHECKSUMS}")
            self.add(name)
        tables = [table._replace(rows=[*self._located(table.rows)]) for table in self._tables()]
        # The first family also takes the files that no row names.
        later = {row.path for table in tables[1:] for row in table.rows}
        unused = self._files.keys() - later
        return [self._listing(table, () if table is not tables[0] else unused) for table in tables]

    def _tables(self) -> Sequence[Listing]:
        header = next((name for name in self._files if name.lower() == _HEADER), None)
        if header and not self._files[header].read:
            raise InputError(f"{self._files[header].where} is listed but absent; it has the table")
        if header:
            headers = [n for n in self._files if n.endswith(".h") and self._read_checked(n)]
            return read_cpp_tables(self._tree, self._path(header), [*map(self._path, headers)])
        if self._stored.endswith("deep-gemm"):
            return [Listing("deep_gemm", [Column("name", "str")], [*self._deep_gemm_rows()])]
        return [Listing(family_of_folder(self._stored), [], [])]

    def _deep_gemm_rows(self) -> Iterator[ListedRow]:
        """FlashInfer finds these by name, which is a hash of their source. The map adds nothing
        that the cubins lack, so it is only checked against them."""
        where = self._tree.where(self._path(KERNEL_MAP))
        mapped = _parse_kernel_map(self._read_checked(KERNEL_MAP) or b"{}", where)
        cubins = {name.removesuffix(".cubin") for name in self._files if name.endswith(".cubin")}
        for name in sorted(cubins | mapped.keys()):
            symbol, sha256 = mapped.get(name, (None, ""))
            place = where if symbol else self._tree.where(self._local)
            yield ListedRow(place, "", {"name": name}, symbol, f"{name}.cubin", sha256)

    def _located(self, rows: Sequence[ListedRow]) -> Iterator[ListedRow]:
        """A cubin is named after its function, in GEMM folders with a capital first letter."""
        by_hash = {file.sha256: name for name, file in self._files.items() if file.sha256}
        for row in rows:
            own = f"{row.symbol}.cubin"
            names = [own, own[0].upper() + own[1:]] if row.arch else [row.path]
            name = next((n for n in names if n in self._files), by_hash.get(row.sha256, names[0]))
            if name not in self._files:
                self.add(relative_path(name, row.where), row.sha256)
            yield row._replace(path=name)

    def _listing(self, table: Listing, more_files: Iterable[str]) -> Listing:
        stored = functools.partial(posixpath.join, self._stored)
        about = {"format": FORMAT, "folder": self._stored}
        names = {*more_files, *(row.path for row in table.rows)}
        rows = [row._replace(path=stored(row.path)) for row in table.rows]
        files = {stored(name): self._files[name] for name in names}
        return table._replace(rows=rows, files=files, about=about)

    def _read_checked(self, name: str) -> bytes | None:
        file = self._files.get(name)
        if file is None or file.read is None:
            return None
        data = self._tree.read(self._path(name), limits.TABLE_TEXT_BYTES)
        check_hash(data, file.sha256, file.where)
        return data

    def _path(self, name: str) -> str:
        return posixpath.join(self._local, name)


def _members(tree: Tree, folders: Sequence[str]) -> Mapping[str, list[str]]:
    """Each file belongs to the nearest folder above it."""
    members: dict[str, list[str]] = {folder: [] for folder in folders}
    for path in tree.paths:
        folder = posixpath.dirname(path)
        while folder and folder not in members:
            folder = posixpath.dirname(folder)
        if folder in members and not path.endswith(_LEFTOVERS):
            members[folder].append(path.removeprefix(folder).lstrip("/"))
    return members


def _store_folder(tree: Tree, local: str) -> str:
    """Gives the folder's path in a FlashInfer store, wherever the given tree is rooted."""
    whole = (tree.location.absolute() / local).as_posix()
    in_wheel = re.search(r"/flashinfer_cubin/cubins/(.+)$", whole)
    found = re.search(_ID, local) or in_wheel or re.search(_ID, whole)
    return found[1] if found else local.removeprefix("cubins/") or tree.location.resolve().name


def _with_ids(listing: Listing) -> str:
    ids = re.findall(r"\b([0-9a-f]{7})[0-9a-f]*\b", listing.about["folder"])
    return "-".join([listing.name, *ids])


def _parse_kernel_map(data: bytes, where: str) -> dict[str, tuple[str | None, str]]:
    try:
        return {
            name: (str.strip(symbol), parse_digest(sha256, where))
            for name, (symbol, sha256) in json.loads(data).items()
        }
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{where} must map names to a symbol and a sha256: {error}") from None
