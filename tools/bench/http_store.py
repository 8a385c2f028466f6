"""A folder store over loopback HTTP, for benchmarks that run where there is no nginx."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

from artifact_loader.loopback import LoopbackServer


class _QuietFiles(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def http_store(folder: Path) -> Iterator[str]:
    """It gives the store's URL."""
    with LoopbackServer(functools.partial(_QuietFiles, directory=folder)).running() as address:
        yield f"http://{address}"
