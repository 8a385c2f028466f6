"""Running work on all cores."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS_AT_ONCE = 24
_MAX_WORKERS = 32


def worker_count() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_WORKERS)


def map_in_threads(function: Callable[[T], R], items: Iterable[T], workers: int = 0) -> list[R]:
    """Returns results in order. A failure cancels the work that has not started."""
    items = list(items)
    if len(items) < 2 or workers == 1:
        return list(map(function, items))

    from concurrent.futures import ThreadPoolExecutor

    pool, waits = ThreadPoolExecutor(workers or worker_count()), True
    try:
        return list(pool.map(function, items))
    except KeyboardInterrupt:
        waits = False  # A worker may be blocked on a store for minutes.
        raise
    finally:
        pool.shutdown(waits, cancel_futures=True)
