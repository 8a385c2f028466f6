"""The files and listings that an unmodified FlashInfer asks for, from the manifest's families."""

from __future__ import annotations

import threading

from artifact_loader.flashinfer.layout import File, Layout, Listing
from artifact_loader.registry import Registry
from artifact_loader.store.fetcher import Fetcher
from artifact_loader.sync.service.objects import Body


class Files:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # A client that downloads everything would otherwise fill the cache with unpacked copies.
        self._fetcher = Fetcher(
            registry.stores, registry.settings, registry.manifest.path, keeps_unpacked=False
        )
        self._lock = threading.Lock()
        self._layout: Layout | None = None

    def find(self, url_path: str) -> Body | Listing | None:
        with self._lock:
            if self._layout is None:
                self._layout = Layout(family.table for family in self._registry.values())
        found = self._layout.find(url_path)
        if not isinstance(found, File):
            return found
        data = self._fetcher.blob(self._registry[found.family].pinned, found.blob.sha256)
        return Body(len(data), found.blob.sha256, data)
