"""aiter's `hsa/<gfx>/` folders: AMD code objects, and CSV tables that name most of them."""

from __future__ import annotations

import csv
import functools
import io
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kernel_meta import limits
from kernel_meta.columns import Value
from kernel_meta.errors import InputError
from kernel_meta.importers import roles
from kernel_meta.importers.drafting import BadRow, ListedFile, ListedRow, Listing, Note
from kernel_meta.importers.trees import Tree, check_limit, decode_text, relative_path

FORMAT = "aiter"

_BELOW_ARCH = re.compile(r"(?:.*/)?(gfx[0-9a-f]{3,4}/.+\.(?:co|csv))")
_CHIP_FOLDER = re.compile(r"MI[0-9]{3}[A-Z]?")
_COMMENT = re.compile(r'"[^"\n]*+"|/\*(?s:.*?)(?:\*/|\Z)|^[ \t]*+;.*|(?:#|//).*', re.MULTILINE)
_SYMBOL, _FILE_COLUMNS = "knl_name", ("co_name", "knl_file")


def find_files(tree: Tree) -> dict[str, str]:
    """Maps each path that starts at its architecture's folder to its path in the tree."""
    found: dict[str, str] = {}
    above = "/".join(tree.location.resolve().parts[-3:])
    for path in sorted(tree.paths):
        below = _BELOW_ARCH.fullmatch(f"{above}/{path}")
        # Outside hsa/, a checkout has tuning results in folders that are also named after chips.
        if below and ("/hsa/" in f"/{path}" or len(below[1]) >= len(path)):
            first = found.setdefault(below[1], path)
            if first != path:
                raise InputError(f"{tree.where(first)} and {path} are two copies of one tree")
    return found


def list_families(tree: Tree, note: Note, only_table: str | None = None) -> list[Listing]:
    """Tables of one name are one family, as in aiter. Other files go by their folder."""
    paths = find_files(tree)
    files = {
        path: ListedFile(tree.where(at), functools.partial(tree.read, at), arch=_target(path))
        for path, at in paths.items()
        if path.endswith(".co")
    }
    builds: dict[str, list[str]] = defaultdict(list)
    for path in files:
        builds[_without_chip(path)].append(path)
    records: dict[str, list[ListedRow | BadRow]] = defaultdict(list)
    for path, at in paths.items():
        if path.endswith(".csv") and only_table in (None, at):
            name = posixpath.basename(path).removesuffix(".csv")
            text = decode_text(tree.read(at, limits.TEXT_FILE_BYTES), tree.where(at))
            records[name] += _read_table(text, tree.where(at), posixpath.dirname(path))
            if not records[name]:
                note(f"{tree.where(at)} has no rows")
    listings = {
        name: _listing(name, rows, files, builds, note) for name, rows in records.items() if rows
    }
    if only_table:
        return list(listings.values())
    unlisted: dict[str, dict[str, ListedFile]] = defaultdict(dict)
    for path in sorted(files.keys() - {path for each in listings.values() for path in each.files}):
        _, *folders, _ = _without_chip(path).split("/")
        unlisted[folders[0] if folders else FORMAT][path] = files[path]
    for name, more in unlisted.items():
        listing = listings.get(name) or Listing(name, [], [], {}, {"format": FORMAT})
        listings[name] = listing._replace(files={**listing.files, **more})
    return [listings[name] for name in sorted(listings)]


def _listing(
    name: str,
    lines: Sequence[ListedRow | BadRow],
    files: Mapping[str, ListedFile],
    builds: Mapping[str, Sequence[str]],
    note: Note,
) -> Listing:
    records = [line for line in lines if isinstance(line, ListedRow)]
    columns = sorted({column for record in records for column in record.values})
    check_limit(f"the family {name}", len(columns) * len(records), limits.TABLE_CELLS, "cells")
    declared = [
        roles.declare_column(column, _cells(column, records, note), roles.AITER, records[0].where)
        for column in columns
    ]
    rows = [
        record._replace(
            arch=_target(path), values={one.name: cells[at] for one, cells in declared}, path=path
        )
        for at, record in enumerate(records)
        for path in builds.get(record.path) or [record.path]
    ]
    listed = {row.path: files.get(row.path) or ListedFile(row.where, None) for row in rows}
    bad = [line for line in lines if isinstance(line, BadRow)]
    return Listing(name, [column for column, _ in declared], rows, listed, {"format": FORMAT}, bad)


def _cells(column: str, records: Sequence[ListedRow], note: Note) -> list[Value]:
    """aiter reads an empty cell, or a column that one architecture's table lacks, as 0."""
    written = [record.values.get(column) for record in records]
    if not all(written):
        first = next(record for record in records if not record.values.get(column))
        note(f"{first.where} has no {column}; it is 0, as aiter reads it")
    cells = [_number_or_text(str(text or "0")) for text in written]
    texts = [at for at, cell in enumerate(cells) if isinstance(cell, str)]
    if 0 < len(texts) < sum(map(bool, written)):
        where, text = records[texts[0]].where, cells[texts[0]]
        note(f"{where}: {text!r} is not a number, so all of {column} is kept as text")
    return cells


def _number_or_text(text: str) -> Value:
    """Spreadsheets and pandas may write 128 as 128.0 or 1.28E+02."""
    if (
        re.fullmatch(r"-?[0-9]{1,9}\.[0-9]{1,6}([eE]\+?0?[0-6])?", text)
        and float(text).is_integer()
    ):
        return int(float(text))
    return roles.parse_cell(text)


def _read_table(text: str, where: str, folder: str) -> Iterator[ListedRow | BadRow]:
    lines = _lines(text, where)
    place, written = next(lines, (where, []))
    while written and not written[-1]:  # A spreadsheet pads rows with empty cells.
        written.pop()
    names = roles.column_names(written, place)
    file_columns = [name for name in _FILE_COLUMNS if name in names]
    if _SYMBOL not in names or len(file_columns) != 1:
        raise InputError(
            f"{place}: the first row must name the columns, separated by commas, with {_SYMBOL} "
            f"and either {' or '.join(_FILE_COLUMNS)}; it is {','.join(written)[:80]!r}"
        )
    for place, values in lines:
        cells = dict(zip(names, values, strict=False))
        symbol, file = cells.pop(_SYMBOL, ""), cells.pop(file_columns[0], "")
        try:
            if len(values) < len(names) or any(values[len(names) :]):
                raise InputError(f"the row has {len(values)} cells for {len(names)} columns")
            if not (symbol and file):
                raise InputError(f"the row needs both {_SYMBOL} and {file_columns[0]}")
            path = f"{folder}/{relative_path(file, file_columns[0])}"
            yield ListedRow(place, "", cells, symbol, path, cluster=_cluster(cells))
        except InputError as error:
            yield BadRow(place, f"{','.join(values).rstrip(',')} in {folder}", str(error))


def _cluster(cells: Mapping[str, str]) -> tuple[int, ...]:
    """A gfx1250 kernel works only in clusters of its table's size, where 0 stands for 1."""
    sizes = []
    for name in ("cluster_x", "cluster_y", "cluster_z"):
        size = _number_or_text(cells.get(name) or "0")
        if isinstance(size, str) or size not in range(1 << 16):
            raise InputError(f"{name} is {size!r}, not a number of workgroups")
        sizes.append(size or 1)
    return tuple(sizes) if max(sizes) > 1 else ()


def _lines(text: str, where: str) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and cells of each row that is not empty."""

    def blank(comment: re.Match[str]) -> str:
        if comment[0].startswith("/*") and not comment[0].endswith("*/"):
            line = text.count("\n", 0, comment.start()) + 1
            raise InputError(f"{where}:{line}: the comment never ends")
        return comment[0] if comment[0].startswith('"') else "\n" * comment[0].count("\n")

    reader = csv.reader(io.StringIO(_COMMENT.sub(blank, text)), skipinitialspace=True)
    try:
        for row in reader:
            check_limit(where, reader.line_num, limits.ENTRIES, "rows")
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield f"{where}:{reader.line_num}", cells
    except csv.Error as error:
        raise InputError(f"{where}:{reader.line_num}: {error}") from None


def _target(path: str) -> str:
    arch, *folders, _ = path.split("/")
    return "-".join([arch, *map(str.lower, filter(_CHIP_FOLDER.fullmatch, folders[-1:]))])


def _without_chip(path: str) -> str:
    folder, name = posixpath.split(path)
    parent, last = posixpath.split(folder)
    return posixpath.join(parent, name) if _CHIP_FOLDER.fullmatch(last) else path
