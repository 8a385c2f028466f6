"""Tells which project a wheel, a folder or a lone table is from, and drafts its families."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from kernel_meta.errors import InputError, suggestion
from kernel_meta.importers import aiter, flashinfer, tensorrt_llm
from kernel_meta.importers.cpp_tables import read_cpp_tables
from kernel_meta.importers.drafting import Listing, Note, draft_family
from kernel_meta.importers.flashinfer.pins import Pins
from kernel_meta.importers.trees import FolderTree, Tree, open_tree
from kernel_meta.model import Draft
from kernel_meta.names import check_family_name


def import_families(
    source: str | os.PathLike[str],
    *,
    pins: Pins | None = None,
    families: Collection[str] = (),
    prefix: str = "",
    table_only: bool = False,
    note: Note = lambda _: None,
) -> Iterator[Draft]:
    """Every table is read before the first draft comes; each draft then reads its own files."""
    path = Path(source)
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if path.is_file() and path.suffix in (".h", ".hpp", ".csv"):
        listings, table_only = _list_table(path.resolve(), note), True
    else:
        tree = open_tree(path)
        listings = (
            flashinfer.list_pinned_families(tree, pins, families, note)
            if pins
            else _list_tree(tree, note)
        )
    names = Counter(listing.name for listing in listings)
    for name in families:
        if name not in names:
            hint = suggestion(name, names) or f"; it has {', '.join(names)}"
            raise InputError(f"{path} has no family {name!r}{hint}")
    chosen = [
        listing._replace(name=check_family_name(prefix + listing.name))
        for listing in listings
        if listing.name in (families or names) and (listing.rows or not table_only)
    ]
    for name, count in Counter(listing.name for listing in chosen).items():
        if count > 1:
            raise InputError(f"{path} has {count} tables for {name}; import one folder at a time")
    if not chosen:
        raise InputError(f"{path} has no table of kernels")
    for listing in chosen:
        draft = draft_family(listing, note, table_only)
        if draft.contents.rows or not table_only:
            yield draft
        else:
            note(f"{listing.name} is left out: only its binaries say what its entries are")


def _list_tree(tree: Tree, note: Note) -> list[Listing]:
    if flashinfer.is_release(tree):
        return flashinfer.list_families(tree, note)
    if tensorrt_llm.find_headers(tree):
        return tensorrt_llm.list_families(tree)
    if aiter.find_files(tree):
        return aiter.list_families(tree, note)
    if flashinfer.find_folders(tree):  # Last, as any project may have a `checksums.txt`.
        return flashinfer.list_families(tree, note)
    raise InputError(
        f"{tree.location} has nothing to import: no checksums.txt (FlashInfer), "
        "kernelMetaInfo.h or fmha_cubin.h (TensorRT-LLM), or hsa/gfx*/ (aiter)"
    )


def _list_table(file: Path, note: Note) -> list[Listing]:
    tree = FolderTree(file.parent)
    if file.suffix != ".csv":
        about = {
            "format": flashinfer.FORMAT if flashinfer.is_header(file.name) else tensorrt_llm.FORMAT
        }
        tables = read_cpp_tables(tree, file.name, tree)
        return [Listing(table.family, table.columns, table.rows, {}, about) for table in tables]
    if file.name not in aiter.find_files(tree).values():
        raise InputError(f"{file} must lie below a folder that names its chip, such as gfx942")
    return aiter.list_families(tree, note, only_table=file.name)
