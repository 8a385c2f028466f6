"""How bulk work runs in parallel and tells of its progress.

That goes to stderr: a bar on a terminal, and a plain line now and then in a log.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from artifact_loader.parallel import REQUESTS_AT_ONCE, map_in_threads, worker_count
from kernel_meta import limits
from kernel_meta.formatting import format_size

if TYPE_CHECKING:
    from rich.progress import Progress

_LARGE_BYTES = 16 * limits.MIB
_LARGE_AT_ONCE = 2
_SECONDS_BETWEEN_LINES = 5.0


def cpu_slots() -> threading.Semaphore:
    """Limits unpacking: many threads wait on a network, and each that unpacks holds megabytes."""
    return threading.Semaphore(worker_count())


class Meter:
    """This one shows nothing."""

    def begin(self, work: str, total_bytes: int) -> None:
        pass

    def advance(self, size_bytes: int) -> None:
        """Any thread may call this."""


T = TypeVar("T")
OnBytes = Callable[[int], None]
"""It is told how much of one item has arrived. A retry starts again from zero."""


def run_metered(
    work: str,
    task: Callable[[T, OnBytes], None],
    sizes: Mapping[T, int],
    meter: Meter,
    remote: bool,
) -> None:
    def run(item: T) -> None:
        counted = 0

        def on_bytes(so_far: int) -> None:
            nonlocal counted
            meter.advance(max(so_far - counted, 0))
            counted = max(so_far, counted)

        task(item, on_bytes)
        on_bytes(sizes[item])

    if sizes:
        meter.begin(work, sum(sizes.values()))
        workers = REQUESTS_AT_ONCE if remote else worker_count()
        map_in_threads(run, [item for item in sizes if sizes[item] < _LARGE_BYTES], workers)
        # Large ones go apart, so that memory does not grow with the number of workers.
        map_in_threads(run, [item for item in sizes if sizes[item] >= _LARGE_BYTES], _LARGE_AT_ONCE)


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
        print(work, format_size(total_bytes), file=sys.stderr, flush=True)

    def advance(self, size_bytes: int) -> None:
        with self._lock:
            self._done += size_bytes
            now = time.monotonic()
            if self._done and now - self._told_at >= _SECONDS_BETWEEN_LINES:
                self._told_at, rate = now, self._done / (now - self._began_at)
                done = f"{format_size(self._done)} of {format_size(self._total)}"
                pace = f"{format_size(rate)}/s, {(self._total - self._done) / rate:.0f} s left"
                print(f"{self._work}: {done}, {pace}", file=sys.stderr, flush=True)
