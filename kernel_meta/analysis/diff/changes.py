"""The parts of a diff, and the folding of many rows into a few lines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kernel_meta.formatting import brief, counted, fold_values, has_phrases, is_phrase
from kernel_meta.table import Table

COUNTS = ("added", "removed", "changed", "rebuilt", "lost", "moved")
MAX_EXAMPLES = 3
_MAX_COUNTED = 6


class Change(NamedTuple):
    kind: str
    summary: str
    """Our own words and numbers. Whatever came from a table is in the lines."""
    lines: Sequence[str]
    items: Callable[[], Sequence[Mapping[str, Any]]]
    """This gives everything that the lines fold."""
    breaking: bool = False
    subject: str = ""
    """This text from a table ends the summary, and is shown however little room there is."""

    @property
    def is_loss(self) -> bool:
        return self.breaking and self.kind in ("family", "lost", "not_proved", "binaries")


class FamilyDiff(NamedTuple):
    name: str
    old_pin: str | None
    new_pin: str | None
    changes: Sequence[Change]
    counts: Mapping[str, int]
    """It has the number of entries or requests for each of COUNTS."""
    new_blobs: frozenset[str]
    new_blob_bytes: int
    download_bytes: int | None = None
    """This is the size of the blocks that hold the new blobs, if a store gave its index."""

    @property
    def breaking(self) -> bool:
        return any(change.breaking for change in self.changes)


def unseen_text(entries: int) -> str:
    return f"rebuilds cannot be seen for {counted(entries, 'entry')} with no hash"


def with_counts(values: Iterable[Any] | Mapping[Any, int]) -> str:
    counts = Counter(values)
    if len(counts) > _MAX_COUNTED:
        return fold_values(counts)
    return ", ".join(f"{fold_values([value])} ({counts[value]:,})" for value in sorted(counts))


def fold_by_column(table: Table, numbers: Sequence[int], names: Iterable[str]) -> list[str]:
    """The columns in which some rows have only some of the table's values, most telling first."""
    if has_phrases(table):
        return _fold_by_kernel(table, numbers)
    lines = []
    for name in names:
        field = table.fields[name]
        codes = field.codes()
        taken = Counter(map(codes.__getitem__, numbers))
        if len(taken) < len(field.values):
            rows_alike = sum(map(taken.__contains__, codes))
            counts = {field.values[code]: count for code, count in taken.items()}
            lines.append((rows_alike, f"{name}: {with_counts(counts)}"))
    return [line for _, line in sorted(lines, key=lambda ranked: ranked[0])]


def _fold_by_kernel(table: Table, numbers: Sequence[int]) -> list[str]:
    """Lists of phrases say nothing at a glance, and their entries are builds of a few kernels."""
    counts = Counter(table.kernels(number)[0].symbol for number in numbers)
    return [f"{symbol} ({count:,})" for symbol, count in counts.most_common()]


def step_text(old: Any, new: Any) -> str:
    """Of two phrases, it gives only the words in which they differ."""
    if is_phrase(old) or is_phrase(new):
        before, after = str(old).split(), str(new).split()
        shared = set(before) & set(after) if set(before) != set(after) else set()
        old, new = (" ".join(w for w in words if w not in shared) for words in (before, after))
    return f"from {brief(old)} to {brief(new)}"
