"""Runs what needs Triton in child processes, which see no GPU.

The compiler holds the GIL and can crash, and importing a library runs its code.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pkgutil
import queue
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from artifact_loader.parallel import map_in_threads, worker_count


def run_in_children(calls: Sequence[tuple[str, Any]]) -> list[Any]:
    """Each call is a function of `child` and its argument. A failure gives its message instead."""
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()

    # Each child is a pool of its own, so that a crash costs only the call that caused it.
    def run(call: tuple[str, Any]) -> Any:
        try:
            pool = idle.get_nowait()
        except queue.Empty:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)
        try:
            result = pool.submit(_call, *call).result()
        except BrokenProcessPool:
            return "its process crashed"
        idle.put(pool)
        return result

    try:
        return map_in_threads(run, calls, worker_count())
    finally:
        while not idle.empty():
            idle.get().shutdown()


def _prepare() -> None:
    import signal
    import threading

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in "MANIFESTS", "RECORDING", "ON_MISS":
        os.environ.pop(f"ARTIFACT_LOADER_{name}", None)


def _call(function: str, argument: Any) -> Any:
    try:
        # Triton and libraries print as they go, and standard output is for the report.
        with open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
            return pkgutil.resolve_name(f"artifact_loader.triton.child:{function}")(argument)
    except BaseException:
        return summary(sys.exception())


def summary(error: BaseException | None) -> str:
    """The root cause in one line, where Triton's errors quote whole functions."""
    while error is not None and error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"
