"""Changes to what a family declares: its columns, its call signature and its other files."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kernel_meta.analysis.diff.changes import Change
from kernel_meta.analysis.diff.pairing import Pairing, Side
from kernel_meta.columns import Column
from kernel_meta.formatting import counted, fold_values
from kernel_meta.table import Table


def declared_changes(old: Table, new: Table) -> Iterator[Change]:
    found = list(_column_differences(old, new))
    for breaking in (True, False):
        if lines := [line for line, breaks in found if breaks == breaking]:
            what = "old requests must change" if breaking else "old requests still work"
            yield _listed(
                "columns", f"{counted(len(lines), 'column change')}: {what}", lines, breaking
            )
    if lines := list(json_differences(old.call, new.call, "call")):
        # A family that gains a signature stops taking raw parameter bytes, so that breaks too.
        yield _listed("call", "the call signature changed", lines, breaking=True)
    if old.has_binaries and not new.has_binaries:
        yield _listed("binaries", "the table has no binaries any more", [], breaking=True)


def file_changes(pairing: Pairing) -> Iterator[Change]:
    """Headers and the like. A release moves their folder, so paths count from there."""
    old, new = pairing.old, pairing.new
    before, after = _other_files(old), _other_files(new)
    lines = [
        f"{'added' if path not in before else 'changed' if path in after else 'removed'} {path}"
        for path in sorted(before.keys() | after.keys())
        if before.get(path) != after.get(path)
    ]
    if lines and pairing.has_binaries:
        yield _listed("files", f"{counted(len(lines), 'other file')} changed", lines)
    if lines := list(json_differences(old.table.about, new.table.about, "about")):
        yield _listed("about", "the notes changed", lines)


def json_differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            yield from json_differences(old.get(key), new.get(key), f"{path}.{key}")
    elif (before := _by_name(old)) and (after := _by_name(new)):
        if list(before) != list(after):
            yield f"{path}: {', '.join(before)} -> {', '.join(after)}"
        for name in before:
            if name in after:
                yield from json_differences(before[name], after[name], f"{path}[{name}]")
    elif old != new:
        yield f"{path}: {json.dumps(old)} -> {json.dumps(new)}"


def _by_name(value: Any) -> Mapping[str, Any] | None:
    """A list of arguments, workspaces or kernels."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return {str(item.get("name", at)): item for at, item in enumerate(value)}
    return None


def _column_differences(old: Table, new: Table) -> Iterator[tuple[str, bool]]:
    for name in old.columns:
        if name not in new.columns:
            yield f"removed {name}, which was {fold_values(old.fields[name].values)}", True
    for name, column in new.columns.items():
        values = fold_values(new.fields[name].values)
        if name not in old.columns:
            needed = _is_needed(column)
            yield f"added {name} = {values}{', which requests must give' * needed}", needed
            continue
        before = old.columns[name]
        for field in Column._fields:
            if (was := getattr(before, field)) != (now := getattr(column, field)):
                yield (
                    f"{name}.{field}: {json.dumps(was)} -> {json.dumps(now)}",
                    _breaks(field, before, column),
                )
    ranked = [[c.name for c in table.columns.values() if c.prefer] for table in (old, new)]
    if ranked[0] != ranked[1] and sorted(ranked[0]) == sorted(ranked[1]):
        yield f"preferences apply in the order {', '.join(ranked[1])}", False
    if gone := sorted(set(old.sizes) - {*new.sizes, *new.columns}):
        yield f"removed the sizes {', '.join(gone)}", True


def _is_needed(column: Column) -> bool:
    return not column.tuning and column.default is None and column.default_from is None


def _breaks(field: str, old: Column, new: Column) -> bool:
    if field in ("default", "default_from"):
        return not (_is_needed(old) or old.tuning)
    return field == "type" or (field == "tuning" and _is_needed(new))


def _other_files(side: Side) -> dict[str, str]:
    of_entries = {kernel.sha256 for kernels in side.kernels for kernel in kernels}
    folder = f"{side.table.about.get('folder', '')}/"
    files = side.table.files.items()
    return {path.removeprefix(folder): sha256 for path, sha256 in files if sha256 not in of_entries}


def _listed(kind: str, summary: str, lines: Sequence[str], breaking: bool = False) -> Change:
    return Change(kind, summary, lines, lambda: [{"change": line} for line in lines], breaking)
