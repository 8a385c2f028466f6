"""Keeps recent answers in memory, and lets the requests for one thing share one search for it."""

from __future__ import annotations

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from artifact_loader.sync.service.objects import Body
from kernel_meta import limits

_MOST_BYTES = 256 * limits.MIB
_ENTRY_BYTES = 512
_SEARCHES_AT_ONCE = 64
# A large object stays on disk, where it may be damaged or collected, so it is checked again.
_CHECKED_FILE_SECONDS = 2.0


class Memory:
    """For the event loop's thread alone."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[Body, float]] = OrderedDict()
        self._bytes = 0
        self._searches: dict[str, asyncio.Future[Body | None]] = {}
        # Not the loop's own pool, where a slow upstream would hold up reads from disk.
        self._pool = ThreadPoolExecutor(_SEARCHES_AT_ONCE)

    async def get(
        self, key: str, find: Callable[[], Body | None], life_seconds: float = math.inf
    ) -> Body | None:
        if key in self._kept and time.monotonic() < self._kept[key][1]:
            self._kept.move_to_end(key)
            return self._kept[key][0]
        if key not in self._searches:
            search = asyncio.get_running_loop().run_in_executor(self._pool, find)
            search.add_done_callback(lambda _: self._finish(key, life_seconds))
            self._searches[key] = search
        # Shielded, so that a client which hangs up does not cancel it for the others.
        return await asyncio.shield(self._searches[key])

    def _forget(self, key: str) -> None:
        if key in self._kept:
            self._bytes -= _weight(self._kept.pop(key)[0])

    def _finish(self, key: str, life_seconds: float) -> None:
        search = self._searches.pop(key)
        if not search.cancelled() and not search.exception() and (body := search.result()):
            self._forget(key)
            if body.data is None:
                life_seconds = min(life_seconds, _CHECKED_FILE_SECONDS)
            self._kept[key] = body, time.monotonic() + life_seconds
            self._bytes += _weight(body)
            while self._bytes > _MOST_BYTES:
                self._forget(next(iter(self._kept)))


def _weight(body: Body) -> int:
    return _ENTRY_BYTES + len(body.data or b"")
