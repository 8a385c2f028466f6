"""Progress on stderr: a bar on a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from artifact_loader.cli.output import note
from artifact_loader.sync.meter import Meter
from kernel_meta.formatting import format_size

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def showing_progress() -> Iterator[Meter]:
    if not sys.stderr.isatty():
        yield _Lines()
        return

    from rich import progress as bars
    from rich.console import Console

    columns = [bars.TextColumn("{task.description}"), bars.BarColumn(), bars.DownloadColumn()]
    columns += [bars.TransferSpeedColumn(), bars.TimeRemainingColumn()]
    with bars.Progress(*columns, console=Console(stderr=True)) as progress:
        yield _Bars(progress)


class _Bars(Meter):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def begin(self, work: str, total_bytes: int) -> None:
        self._task = self._progress.add_task(work, total=total_bytes)

    def advance(self, size_bytes: int) -> None:
        self._progress.advance(self._task, size_bytes)


class _Lines(Meter):
    def __init__(self) -> None:
        self._lock = threading.Lock()

    def begin(self, work: str, total_bytes: int) -> None:
        self._work, self._total, self._done = work, total_bytes, 0
        self._began_at = self._told_at = time.monotonic()
        note(f"{work} {format_size(total_bytes)}")

    def advance(self, size_bytes: int) -> None:
        with self._lock:
            self._done += size_bytes
            now = time.monotonic()
            if self._done and now - self._told_at >= _SECONDS_BETWEEN_LINES:
                self._told_at, rate = now, self._done / (now - self._began_at)
                note(
                    f"{self._work}: {format_size(self._done)} of {format_size(self._total)}, "
                    f"{format_size(rate)}/s, {(self._total - self._done) / rate:.0f} s left"
                )
