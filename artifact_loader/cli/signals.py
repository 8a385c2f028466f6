"""Ends a command promptly on Ctrl-C, SIGTERM or a hang-up, and leaves no temporary file.

The signal becomes an exception in the main thread, so `finally` blocks run. Other threads, which
may be waiting for a store, are not waited for.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from artifact_loader.files import abandon_temporaries

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 1.2


@contextmanager
def raising_on_signals() -> Iterator[None]:
    """The KeyboardInterrupt holds the exit code. A signal that `nohup` ignores stays ignored."""
    exit_code = 0

    def end_now() -> None:
        abandon_temporaries()
        os._exit(exit_code)

    def interrupt(number: int, frame: object) -> None:
        nonlocal exit_code
        if not exit_code:  # A second signal must not cut the cleanup short.
            exit_code = 128 + number
            deadline.start()
            raise KeyboardInterrupt(exit_code)

    deadline = threading.Timer(_GRACE_SECONDS, end_now)
    previous = {
        number: signal.signal(number, interrupt)
        for number in _SIGNALS
        if threading.current_thread() is threading.main_thread()
        and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        if exit_code:
            if set(threading.enumerate()) - {threading.main_thread(), deadline}:
                end_now()
            abandon_temporaries(for_good=False)
        deadline.cancel()
        for number, handler in previous.items():
            signal.signal(number, handler)
