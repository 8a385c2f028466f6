"""A diff as text, JSON and Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from kernel_meta.analysis.diff.changes import COUNTS, Change, FamilyDiff
from kernel_meta.formatting import counted, format_size, one_line, shortened

PULL_REQUEST_BYTES = 65536
"""GitHub counts characters, of which there are never more."""
_TITLE_CHARS = 200
_LINE_CHARS = 1000
_MAX_LINES = 20
_TEXT_LINES = 100
_NO_CHANGE = "No pin changed."


def is_breaking(families: Iterable[FamilyDiff]) -> bool:
    return any(family.breaking for family in families)


def title(families: Sequence[FamilyDiff]) -> str:
    totals = {kind: sum(f.counts[kind] for f in families) for kind in COUNTS[:4]}
    counts = ", ".join(f"{count:,} {kind}" for kind, count in totals.items() if count)
    names = shortened(", ".join(family.name for family in families), _TITLE_CHARS // 2)
    return f"{'[breaking] ' * is_breaking(families)}Update {names}{f': {counts}' * bool(counts)}"


def as_text(families: Sequence[FamilyDiff]) -> str:
    """Detail gives way until it fits a screen or two, and that of losses gives way last."""
    for max_lines in range(_MAX_LINES, -1, -1):
        lines = []
        for family in _ranked(families):
            pins = f"{_pin(family.old_pin)} -> {_pin(family.new_pin)}"
            lines.append(f"{family.name}: {pins}, to download: {_download(family)}")
            for change in family.changes:
                lines.append(f"  {'BREAKING: ' * change.breaking}{one_line(_headline(change))}")
                room = max_lines + _MAX_LINES // 5 * change.is_loss if max_lines else 0
                lines += [f"    {line}" for line in _lines(change, room)]
        if len(lines) <= _TEXT_LINES:
            break
    return "\n".join(lines) or _NO_CHANGE


def as_json(families: Sequence[FamilyDiff]) -> dict[str, Any]:
    return {
        "changed": bool(families),
        "breaking": is_breaking(families),
        "families": [
            {
                "family": family.name,
                "old_pin": family.old_pin,
                "new_pin": family.new_pin,
                "breaking": family.breaking,
                **family.counts,
                "new_blobs": len(family.new_blobs),
                "new_blob_bytes": family.new_blob_bytes,
                "download_bytes": family.download_bytes,
                "changes": [
                    {
                        "kind": c.kind,
                        "breaking": c.breaking,
                        "summary": _headline(c),
                        "items": c.items(),
                    }
                    for c in family.changes
                ],
            }
            for family in families
        ],
    }


def as_markdown(families: Sequence[FamilyDiff], max_bytes: int = PULL_REQUEST_BYTES) -> str:
    """Detail gives way until it fits, and then whole families, breaking ones last."""
    if not families:
        return _NO_CHANGE
    ranked = _ranked(families)
    shown, max_lines = len(ranked), _MAX_LINES
    while True:
        text = _markdown(ranked, shown, max_lines)
        if len(text.encode()) < max_bytes or not shown:
            return text
        shown, max_lines = (shown, max_lines // 2) if max_lines else (shown * 3 // 4, 0)


def fenced(lines: Sequence[str]) -> str:
    """Gives Markdown that shows the lines as they are, whatever they hold."""
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _markdown(families: Sequence[FamilyDiff], shown: int, max_lines: int) -> str:
    verdict = (
        "**This update is breaking.**" if is_breaking(families) else "Nothing here is breaking."
    )
    table = [
        "| Family | Added | Removed | Changed | Rebuilt | Requests lost | Requests moved "
        "| To download |",
        "|---|--:|--:|--:|--:|--:|--:|---|",
    ]
    sections = []
    for family in families[:shown]:
        counts = " | ".join(f"{count:,}" for count in family.counts.values())
        table.append(f"| `{family.name}` | {counts} | {_download(family)} |")
        sections.append(f"### `{family.name}`")
        sections.append(f"`{_pin(family.old_pin)}` to `{_pin(family.new_pin)}`")
        for change in family.changes:
            sections.append(f"{'**Breaking:** ' * change.breaking}{change.summary}")
            if max_lines and (change.lines or change.subject):
                subject = [shortened(one_line(change.subject), _LINE_CHARS)] * bool(change.subject)
                sections.append(fenced(subject + _lines(change, max_lines)))
    if rest := len(families) - shown:
        sections.append(f"{rest:,} more changed, which `kernel-meta diff` lists.")
    return "\n\n".join([verdict, "\n".join(table), *sections])


def _ranked(families: Sequence[FamilyDiff]) -> list[FamilyDiff]:
    """Those that lose requests come first, and then others that break."""
    return sorted(families, key=lambda f: (not any(c.is_loss for c in f.changes), not f.breaking))


def _headline(change: Change) -> str:
    return shortened(": ".join(filter(None, (change.summary, change.subject))), _LINE_CHARS)


def _lines(change: Change, limit: int) -> list[str]:
    lines = [shortened(one_line(line), _LINE_CHARS) for line in change.lines[:limit]]
    if lines and (rest := len(change.lines) - limit) > 0:
        lines[-1] += f"  (and {counted(rest, 'more line')})"
    return lines


def _pin(pin: str | None) -> str:
    return pin[:12] if pin else "none"


def _download(family: FamilyDiff) -> str:
    if not family.new_blobs:
        return "only the table" if family.new_pin else "nothing"
    unpacked = f"{format_size(family.new_blob_bytes)} unpacked"
    if family.download_bytes is None:
        return unpacked
    return f"{format_size(family.download_bytes)} ({unpacked})"
