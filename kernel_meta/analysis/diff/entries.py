"""Entries that came, went or changed."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernel_meta.analysis.diff.changes import MOST_EXAMPLES, Change, fold_by_column, with_counts
from kernel_meta.analysis.diff.pairing import Pairing
from kernel_meta.analysis.diff.schema import json_differences
from kernel_meta.arch import driver_version_text
from kernel_meta.formatting import counted, entry_data, entry_text
from kernel_meta.model import Kernel
from kernel_meta.table import Table

Pair = tuple[int, int]
_MOST_STEPS = 8

# Each gives None where the table does not know, as one that was imported alone does not.
_FACTS: dict[str, tuple[str, Callable[[Kernel], Any]]] = {
    "params": ("launch ABI, parameter bytes", lambda k: None if k.params is None else [*k.params]),
    "threads": ("launch ABI, threads in a block", lambda k: k.threads or None),
    "cluster": ("launch ABI, cluster", lambda k: None if k.params is None else [*k.cluster]),
    "shared_bytes": ("dynamic shared memory in bytes", lambda k: k.shared_bytes),
    "static_shared_bytes": (
        "static shared memory in bytes",
        lambda k: None if k.params is None else k.static_shared_bytes,
    ),
    "registers": ("registers", lambda k: k.registers or None),
}


def rows_change(kind: str, table: Table, numbers: Sequence[int], what: str = "") -> Change:
    if len(numbers) <= MOST_EXAMPLES:
        lines = [entry_text(table, number) for number in numbers]
    else:
        lines = [f"arch: {with_counts(map(table.fields['arch'].at, numbers))}"]
        lines += fold_by_column(table, numbers, table.columns)
    summary = f"{counted(len(numbers), 'entry')} {what or kind}"
    return Change(kind, summary, lines, lambda: [entry_data(table, number) for number in numbers])


def rebuilt_rows(pairing: Pairing) -> list[int]:
    old, new = pairing.old.kernels, pairing.new.kernels
    return sorted(
        after
        for before, after in pairing.partners.items()
        if old[before] != new[after] and [k[:2] for k in old[before]] != [k[:2] for k in new[after]]
    )


def fact_changes(pairing: Pairing) -> Iterator[Change]:
    old, new = pairing.old, pairing.new
    pairs = sorted(pairing.partners.items())
    differing = [(a, b) for a, b in pairs if old.kernels[a] != new.kernels[b]]
    for kind, (what, fact) in _FACTS.items():
        steps = [
            (b, before, after)
            for a, b in differing
            for before, after in zip(
                map(fact, old.kernels[a]), map(fact, new.kernels[b]), strict=False
            )
            if before != after and None not in (before, after)
        ]
        # With no launch description, it is the caller's own code that lays out the parameters.
        breaking = kind == "params" and new.table.call is None
        yield from _steps_change(kind, what, new.table, steps, breaking)
    for kind, what, text in (
        ("min_driver", "oldest driver", driver_version_text),
        ("guard", "guard", repr),
    ):
        if kind == "min_driver" and not pairing.has_binaries:
            continue
        before, after = list(old.column(kind)), list(new.column(kind))
        steps = [(b, text(before[a]), text(after[b])) for a, b in pairs if before[a] != after[b]]
        yield from _steps_change(kind, what, new.table, steps)
    yield from _launch_change(pairing, pairs)
    lacking = [b for a, b in pairs if b in new.without_binary and a not in old.without_binary]
    if lacking:
        yield rows_change("no_binary", new.table, lacking, "listed without a binary now")


def _steps_change(
    kind: str,
    what: str,
    table: Table,
    steps: Sequence[tuple[int, Any, Any]],
    breaking: bool = False,
) -> Iterator[Change]:
    if not steps:
        return
    counts = Counter(f"{before} -> {after}" for _, before, after in steps)
    lines = [f"{step} ({count:,})" for step, count in counts.most_common(_MOST_STEPS)]
    if len(counts) > _MOST_STEPS and isinstance(steps[0][1], int):
        growth = [after - before for _, before, after in steps]
        lines.insert(0, f"by {min(growth):+,} to {max(growth):+,}, most often:")
    yield Change(
        kind,
        f"{counted(len({number for number, _, _ in steps}), 'entry')} changed: {what}",
        lines,
        lambda: [{**entry_data(table, n), "old": old, "new": new} for n, old, new in steps],
        breaking,
    )


def _launch_change(pairing: Pairing, pairs: Sequence[Pair]) -> Iterator[Change]:
    old, new = pairing.old.table, pairing.new.table
    # A table gives one object for all the rows that share a description.
    alike: dict[Pair, list[Pair]] = {}
    for a, b in pairs:
        alike.setdefault((id(old.launch(a)), id(new.launch(b))), []).append((a, b))
    counts, numbers = Counter[str](), list[int]()
    for group in alike.values():
        before, after = old.launch(group[0][0]), new.launch(group[0][1])
        if json.dumps(before) != json.dumps(after):
            numbers += [b for _, b in group]
            counts.update(dict.fromkeys(json_differences(before, after, "launch"), len(group)))
    if numbers:
        change = rows_change("launch", new, sorted(numbers), "changed: launch ABI, description")
        yield change._replace(lines=[f"{line} ({count:,})" for line, count in counts.most_common()])
