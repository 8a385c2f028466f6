"""How bulk work runs in parallel and tells of its progress."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

from artifact_loader.parallel import REQUESTS_AT_ONCE, map_in_threads, worker_count
from kernel_meta import limits

_LARGE_BYTES = 16 * limits.MIB
_LARGE_AT_ONCE = 2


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
