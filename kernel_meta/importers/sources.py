"""Tells which project a wheel, a folder or a lone table is from, and drafts its families."""

from __future__ import annotations

import fnmatch
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from kernel_meta.errors import BinaryError, InputError, suggestion
from kernel_meta.formatting import counted
from kernel_meta.importers import aiter, flashinfer, tensorrt_llm
from kernel_meta.importers.cpp_tables import read_cpp_tables
from kernel_meta.importers.drafting import Listing, Note, draft_family
from kernel_meta.importers.flashinfer.modules import draft_modules, find_modules
from kernel_meta.importers.flashinfer.pins import Pins
from kernel_meta.importers.provenance import find_origin
from kernel_meta.importers.trees import FolderTree, Tree, open_tree
from kernel_meta.model import Draft
from kernel_meta.names import check_family_name

# A tree at such a place within its project holds only some of the project's families.
_PART_OF_A_PROJECT = r"(^|/)(gfx[0-9a-f]+|[0-9a-f]{40}|tensorrt_llm/kernels/[^/]+)(/|$)"
_KERNEL_OR_TABLE = r"(?i)(cubin|metainfo)[^/]*$|\.(fatbin|ptx|co|hsaco)$|(^|/)hsa/.*\.csv$"
_MAX_FOLDERS_SHOWN, _MAX_DEPTH = 20, 10
_HINT = "to import the rest, leave it out with --exclude"


def import_families(
    source: str | os.PathLike[str],
    *,
    pins: Pins | None = None,
    families: Collection[str] = (),
    prefix: str = "",
    table_only: bool = False,
    exclude: Collection[str] = (),
    provenance: Mapping[str, str] | None = None,
    note: Note = lambda _: None,
    summary: Note = lambda _: None,
) -> Iterator[Draft]:
    """Every table is read before the first draft comes; each draft then reads its own files.

    `note` hears of oddities in the tables, and `summary` of what was seen, skipped and missed.
    """
    path = Path(source)
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    is_table = path.is_file() and path.suffix in (".h", ".hpp", ".csv")
    tree = FolderTree(path.resolve().parent) if is_table else open_tree(path)
    if is_table:
        listings = _list_table(tree, path.resolve().name, note)
        if path.suffix == ".csv" or not any(f.read for one in listings for f in one.files.values()):
            table_only = True
            summary("a table by itself gives no binaries; name its folder to import those too")
    elif _has_only_modules(tree):
        if families or table_only or exclude:
            raise InputError(f"{path} holds FlashInfer's modules, which are imported whole")
        known = find_origin(tree, summary).provenance or (pins.provenance if pins else {})
        name = check_family_name(f"flashinfer.{prefix}jit_cache")
        yield draft_modules(tree, name, {**known, **(provenance or {})})
        return
    elif pins:
        listings = flashinfer.list_pinned_families(tree, pins, families, note)
    else:
        listings = _list_tree(tree, note)
    chosen = _choose(_without(listings, exclude, summary), families, path, table_only)

    origin = find_origin(tree, summary)
    known = {**(origin.provenance or (pins.provenance if pins else {})), **(provenance or {})}
    about: dict[str, object] = {"provenance": known} if known else {}
    if known and not is_table and (pins or not re.search(_PART_OF_A_PROJECT, origin.place)):
        # A folder's further tables are unknown until it is read, so `same_folder` has those.
        offered = [
            one.name
            for one in listings
            if one.name not in flashinfer.in_folder_of(one, listings)[1:]
        ]
        if pins:  # A package holds only some of the pinned folders, and a download only the chosen.
            held = flashinfer.local_folders(tree) if origin.provenance else None
            offered = [pin.family for pin in pins.folders if held is None or pin.folder in held]
        about["same_source"] = sorted({prefix + name for name in offered})
    seen = f"{counted(len(listings), 'family')} in {chosen[0].about['format']}'s format"
    summary(", ".join([f"found {seen}", *(f"{key} {text}" for key, text in known.items())]))
    if left := [one.name for one in listings if one.name not in {c.name for c in chosen}]:
        reason = "not chosen" if families else "they have no table"
        summary(f"skipped, as {reason}: {', '.join(left)}")
    if not is_table:
        _report_skipped_files(tree, listings, summary)
    for listing in chosen:
        twins = [prefix + name for name in flashinfer.in_folder_of(listing, listings)]
        named = listing._replace(
            name=check_family_name(prefix + listing.name),
            about={**listing.about, **about, **({"same_folder": twins} if twins[1:] else {})},
        )
        try:
            draft = draft_family(named, note, table_only)
        except BinaryError as error:
            if listing.about["format"] != aiter.FORMAT:
                raise
            raise BinaryError(f"{error}; {_HINT}") from None
        if warning := not table_only and flashinfer.warn_of_absent_files(draft):
            summary(f"warning: {warning}")
        if draft.contents.rows or not table_only:
            yield draft
        else:
            note(f"{named.name} is left out: only its binaries say what its entries are")


def _choose(
    listings: Sequence[Listing], families: Collection[str], path: Path, table_only: bool
) -> list[Listing]:
    names = Counter(listing.name for listing in listings)
    for name in families:
        if name not in names:
            hint = suggestion(name, names) or f"; it has {', '.join(names)}"
            raise InputError(f"{path} has no family {name!r}{hint}")
    chosen = [listing for listing in listings if listing.name in (families or names)]
    for listing in chosen:
        for row in listing.bad_rows:
            raise InputError(f"{row.where}: {row.cause}; {_HINT} {posixpath.basename(row.where)}")
    chosen = [listing for listing in chosen if listing.rows or not table_only]
    for name, count in Counter(listing.name for listing in chosen).items():
        if count > 1:
            raise InputError(f"{path} has {count} tables for {name}; import one folder at a time")
    if not chosen:
        raise InputError(f"{path} has no table of kernels")
    return chosen


def _without(listings: list[Listing], patterns: Collection[str], summary: Note) -> list[Listing]:
    """Leaves out the rows and files that match, and records them in each family."""
    unused = set(patterns)

    def matches(*names: str | None) -> bool:
        found = {
            pattern
            for pattern in patterns
            for name in names
            if fnmatch.fnmatchcase(f"/{name}", f"*/{pattern}")
        }
        unused.difference_update(found)
        return bool(found)

    def trimmed(listing: Listing) -> Listing:
        rows, bad_rows, excluded, orphans = [], [], [], set[str]()
        for row in listing.rows:
            if matches(row.where, row.symbol, row.path):
                excluded.append(f"{row.symbol} in {row.path}")
                orphans.add(row.path)
            else:
                rows.append(row)
        for bad in listing.bad_rows:
            if matches(bad.where):
                excluded.append(bad.text)
            else:
                bad_rows.append(bad)
        orphans -= {row.path for row in rows}
        files = {path: file for path, file in listing.files.items() if path not in orphans}
        for path in [path for path in files if matches(path)]:
            excluded.append(path)
            del files[path]
        for item in excluded:
            summary(f"excluded from {listing.name}: {item}")
        about = {**listing.about, "excluded": sorted(excluded)} if excluded else listing.about
        return listing._replace(rows=rows, files=files, bad_rows=bad_rows, about=about)

    kept = list(map(trimmed, listings)) if patterns else listings
    if unused:
        raise InputError(f"--exclude {min(unused)} matches no TABLE:LINE, symbol or file")
    return kept


def _report_skipped_files(tree: Tree, listings: Sequence[Listing], summary: Note) -> None:
    taken = {file.where for listing in listings for file in listing.files.values()}
    skipped = sorted(p for p in tree if p not in tree.were_read and tree.where(p) not in taken)
    notable = list(filter(re.compile(_KERNEL_OR_TABLE).search, skipped))
    for depth in range(_MAX_DEPTH, -1, -1):  # Folders are merged upwards until they fit.
        by_folder: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in notable:
            by_folder[tuple(path.split("/")[:-1][:depth])].append(path)
        if len(by_folder) <= _MAX_FOLDERS_SHOWN:
            break
    seen = counted(len(tree.paths), "file")
    summary(f"saw {seen}, and skipped {len(skipped):,} that no family holds")
    for first, *others in by_folder.values():
        more = f", as do {len(others):,} more near it" * bool(others)
        summary(f"  {first} looks like a kernel or a table{more}")
    for path in sorted(tree.linked_folders)[:_MAX_FOLDERS_SHOWN]:
        summary(f"  {path} is a link to a folder, which is not followed")


def _has_only_modules(tree: Tree) -> bool:
    others = flashinfer.find_folders, tensorrt_llm.find_headers, aiter.find_files
    return bool(find_modules(tree)) and not any(find(tree) for find in others)


def _list_tree(tree: Tree, note: Note) -> list[Listing]:
    if flashinfer.is_release(tree):
        return flashinfer.list_families(tree, note)
    if tensorrt_llm.find_headers(tree):
        return tensorrt_llm.list_families(tree, note)
    if aiter.find_files(tree):
        return aiter.list_families(tree, note)
    if flashinfer.find_folders(tree):  # This comes last, as any project may have a `checksums.txt`.
        return flashinfer.list_families(tree, note)
    raise InputError(
        f"{tree.location} has nothing to import: no checksums.txt or NAME/NAME.so (FlashInfer), "
        "kernelMetaInfo.h, fmha_cubin.h or xqa_kernel_cubin.h (TensorRT-LLM), "
        "or hsa/gfx*/ (aiter)"
    )


def _list_table(tree: Tree, name: str, note: Note) -> list[Listing]:
    if name == tensorrt_llm.XQA_HEADER:
        return list(tensorrt_llm.list_header(tree, name))
    if not name.endswith(".csv"):
        about = {"format": flashinfer.FORMAT if flashinfer.is_header(name) else tensorrt_llm.FORMAT}
        return [table._replace(about=about) for table in read_cpp_tables(tree, name, tree)]
    if name not in aiter.find_files(tree).values():
        raise InputError(
            f"{tree.where(name)} must lie below a folder that names its chip, such as gfx942"
        )
    return aiter.list_families(tree, note, only_table=name)
