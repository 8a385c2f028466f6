"""Keeps a call's arguments from being reused while its kernels may still run.

A framework gives freed memory to the next work on its own stream. That is too soon when the call
ran on another stream.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from typing import Any

from artifact_loader.runtime import _runner
from artifact_loader.runtime.frameworks import framework_of

_POLL_SECONDS = 0.001
_MAX_IDLE_POLLS = 100

_held: dict[tuple[int, int, int], deque[tuple[int, list[Any]]]] = {}
"""Each GPU and stream has a queue of events, each with the tensors that wait for it."""
_lock = threading.Lock()
_releasing = False


def keep_until_run(
    passed: tuple[Any, ...], kind: int, device: int, handle: int, stream: object
) -> None:
    """Call this after the launch. `stream` is what the caller passed for `handle`, if anything."""
    global _releasing
    capturing = _runner.is_capturing(kind, device, handle)
    tensors = [
        tensor
        for tensor in passed
        if not framework_of(type(tensor)).delay_reuse(tensor, handle, stream, capturing)
    ]
    if not tensors or capturing:  # A graph's arguments are its owner's to keep, for every replay.
        return
    event = _runner.record_event(kind, device, handle)
    with _lock:
        _held.setdefault((kind, device, handle), deque()).append((event, tensors))
        must_start, _releasing = not _releasing, True
    if must_start:
        with contextlib.suppress(RuntimeError):  # The process is ending, and will reuse nothing.
            threading.Thread(target=_release, name="artifact-loader-release", daemon=False).start()


def _process_goes_on() -> bool:
    others = set(threading.enumerate()) - {threading.current_thread()}
    return any(thread.is_alive() and not thread.daemon for thread in others)


def _release() -> None:
    """Polls, because a wait for one stream would hold up the others, and the process's exit."""
    global _releasing
    idle_polls = 0
    while _process_goes_on():
        time.sleep(_POLL_SECONDS)
        idle_polls = 0 if _held else idle_polls + 1
        for (kind, _, _), queue in _held.copy().items():
            while queue and _runner.finish_event(kind, queue[0][0]):
                queue.popleft()
        with _lock:
            for key in [key for key, queue in _held.items() if not queue]:
                del _held[key]
            if not _held and idle_polls >= _MAX_IDLE_POLLS:
                _releasing = False
                return
