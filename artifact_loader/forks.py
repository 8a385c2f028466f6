"""Makes a fork wait for the imports of other threads.

We import much on first use, and so do the libraries that we call. Python has a lock for each module
that is being imported, and a child that inherits one from another thread waits on it for ever.
Python has no public way to see those locks, so where their names differ this does nothing.
"""

from __future__ import annotations

import os
import time
from _thread import get_ident
from collections.abc import Callable
from importlib import _bootstrap

_PATIENCE_SECONDS = 10.0


def guard_forks() -> None:
    os.register_at_fork(before=_await_imports)


def _await_imports() -> None:
    if not _others_import():
        return
    # A module that arrives while we wait, such as logging, would get only the second half of its
    # own fork hooks, and release a lock that it never took. So we run the first half for it.
    register, late = os.register_at_fork, []

    def register_late(**hooks: Callable[[], object]) -> None:
        register(**hooks)
        late.append(hooks.get("before"))

    os.register_at_fork = register_late  # type: ignore[assignment]
    try:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _others_import() and time.monotonic() < deadline:
            time.sleep(0.001)
    finally:
        os.register_at_fork = register
    for before in filter(None, reversed(late)):
        before()


def _others_import() -> bool:
    locks = [ref() for ref in list(getattr(_bootstrap, "_module_locks", {}).values())]
    # A free lock that is still alive may be about to be taken.
    return any(lock is not None and lock.owner != get_ident() for lock in locks)
