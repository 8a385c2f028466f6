"""Says much about many values in few words. Names from a table never break a line."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kernel_meta.columns import format_value
from kernel_meta.table import Table

_MAX_VALUES = 12
_MAX_CHARS = 300
_PHRASE_CHARS = 48
HASH = r"\b[0-9a-f]{32,}\b"


def counted(count: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def format_size(size_bytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes:.0f} B"


def one_line(text: str) -> str:
    """Writes each character that cannot be printed as its escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, limit: int = _MAX_CHARS) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def is_phrase(value: object) -> bool:
    """Recorded families hold whole lists of constants, and hashes, as single values."""
    return isinstance(value, str) and bool(re.search(f" |{HASH}", value))


def has_phrases(table: Table) -> bool:
    """One such column may be a label in an ordinary family, so it takes several."""
    return sum(any(map(is_phrase, table.fields[name].values)) for name in table.columns) > 1


def brief(value: object) -> str:
    """Gives a value in a form that can stand among others in a line."""
    text = format_value(value)
    if not is_phrase(text):
        return text or '""'
    text = re.sub(HASH, lambda found: found[0][:8], text)
    return f'"{shortened(text, _PHRASE_CHARS)}"' if " " in text else text


def brief_values(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={brief(value)}" for name, value in values.items() if value != "")


def fold_values(values: Iterable[Any]) -> str:
    """`5..8` stands for a run of integers, as in a requirements file."""
    listed = list(values)
    is_numbers = all(type(value) is int for value in listed)
    words = _runs(sorted(listed)) if is_numbers else list(map(format_value, listed))
    if len(words) > _MAX_VALUES:
        words[_MAX_VALUES - 1 :] = [f"... ({len(listed):,} values)"]
    return ",".join(one_line(shortened(word)) for word in words)


def fold_box(box: Mapping[str, Iterable[Any]]) -> str:
    return " ".join(f"{name}={fold_values(values)}" for name, values in box.items())


def entry_text(table: Table, number: int) -> str:
    """It leaves out the columns in which all entries agree."""
    row = table.row(number)
    telling = {name: v for name, v in row.values.items() if len(table.fields[name].values) > 1}
    guard = f" if {row.guard}" if row.guard else ""
    return f"{row.symbol}: {brief_values({'arch': row.arch, **telling})}{guard}"


def entry_data(table: Table, number: int) -> dict[str, Any]:
    row = table.row(number)
    return {name: getattr(row, name) for name in ("arch", "symbol", "sha256", "values", "guard")}


def _runs(numbers: Sequence[int]) -> list[str]:
    words, start = [], 0
    for end, number in enumerate(numbers, 1):
        if end == len(numbers) or numbers[end] != number + 1:
            run = numbers[start:end]
            words += [f"{run[0]}..{number}"] if len(run) > 2 else list(map(str, run))
            start = end
    return words
