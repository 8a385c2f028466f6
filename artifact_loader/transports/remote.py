"""Stands for a remote store until it is used, since its library costs more than a warm start."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager

from artifact_loader.settings import Settings
from artifact_loader.transports.base import Listed, Readable, Store
from artifact_loader.transports.urls import without_secrets


class RemoteStore(Store):
    def __init__(self, module: str, url: str, settings: Settings) -> None:
        """`module` is a sibling of this one, with a function `connect(url, settings)`."""
        self.location = without_secrets(url)
        self._module = module
        self._url = url
        self._settings = settings
        # Each process has its own, so that a fork never shares its parent's connections.
        self._connected: dict[int, Store] = {}

    def open(self, name: str) -> AbstractContextManager[Readable]:
        return self._store().open(name)

    def names(self, folder: str) -> list[str]:
        return self._store().names(folder)

    def listing(self, folder: str) -> list[Listed]:
        return self._store().listing(folder)

    def delete(self, name: str) -> None:
        self._store().delete(name)

    def write(self, name: str, data: bytes) -> None:
        self._store().write(name, data)

    def update(self, name: str, change: Callable[[], bytes | None]) -> None:
        self._store().update(name, change)

    def _store(self) -> Store:
        process = os.getpid()
        if process not in self._connected:
            module = importlib.import_module(f"{__package__}.{self._module}")
            self._connected.setdefault(process, module.connect(self._url, self._settings))
        return self._connected[process]
