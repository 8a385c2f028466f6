"""A store behind any static HTTP(S) server."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

from artifact_loader.settings import Settings
from artifact_loader.transports.base import Readable, Store
from artifact_loader.transports.http_client import HttpClient, check_status
from artifact_loader.transports.urls import without_secrets


class HttpStore(Store):
    def __init__(self, url: str, settings: Settings) -> None:
        self.location = without_secrets(url)
        self._client = HttpClient(url, settings)

    @contextmanager
    def open(self, name: str) -> Iterator[Readable]:
        with self._client.send("GET", f"{self.location.rstrip('/')}/{quote(name)}") as response:
            check_status(response)
            yield self._client.body(response)


connect = HttpStore
