"""Finds the objects that the service sends. Each is verified before its first byte goes out."""

from __future__ import annotations

import hashlib
import io
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from artifact_loader.registry import Registry
from artifact_loader.store.downloads import Downloads, Wanted
from artifact_loader.store.fetcher import wanted_table
from artifact_loader.store.index import Index
from artifact_loader.store.indexes import merge_index, wanted_index
from artifact_loader.store.inventory import Inventory
from artifact_loader.store.layout import PACKED_NAME
from artifact_loader.store.mirrors import Answer, Exhausted, explain
from artifact_loader.store.verify import corrupt, sha256_of
from artifact_loader.sync.locating import index_of
from artifact_loader.transports.base import Missing, Store
from kernel_meta import limits
from kernel_meta.errors import CacheError, FormatError
from kernel_meta.table import Table

IN_MEMORY_BYTES = 8 * limits.MIB


class Body(NamedTuple):
    size: int
    sha256: str
    data: bytes | None
    """Unless it is large. Then `open` gives a file that can seek."""
    open: Callable[[], AbstractContextManager[Any]] = nullcontext

    @staticmethod
    def of(data: bytes) -> Body:
        return Body(len(data), sha256_of(data), data)


class Objects:
    def __init__(self, registry: Registry, on_upstream: Callable[[int], None]) -> None:
        """`on_upstream` is told the size of each object that was fetched from a remote store."""
        self._downloads = downloads = Downloads(registry.stores, registry.settings)
        # The cache is shown only where it stands for a remote store: it may hold others' kernels.
        self._local = [store for store in registry.stores if store.is_local]
        self._local += [downloads.cache] * (len(self._local) < len(registry.stores))
        self._inventories = list(map(Inventory, self._local))
        self._on_upstream = on_upstream

    def find(self, name: str) -> Body | None:
        """None if no store has it. Raises if one failed to answer or has it damaged."""
        match = re.fullmatch(PACKED_NAME, name)
        if not match:
            return None
        kind, sha256 = match.groups()
        answers: list[Answer] = []
        with suppress(Exhausted):
            if kind == "indexes":
                return Body.of(self._index(sha256, answers).encode())
            if kind == "tables":
                return self._fixed(wanted_table(sha256), answers)
            limit = limits.BLOB_BYTES + limits.SHARED_BLOCK_BYTES
            return self._fixed(Wanted(name, limit, partial(_check_hash, sha256)), answers)
        if all(isinstance(answer.error, Missing) for answer in answers):
            return None
        raise explain(name, answers)

    def _fixed(self, wanted: Wanted[Any], answers: list[Answer]) -> Body:
        def body(store: Store, file: Any) -> Body:
            data = file.read(IN_MEMORY_BYTES + 1)
            if len(data) <= IN_MEMORY_BYTES:
                wanted.accept(io.BytesIO(data))
                return Body.of(data)
            file.seek(0)
            wanted.accept(file)
            file.seek(0)
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            return Body(file.tell(), sha256, None, partial(store.open, wanted.name))

        for store in self._local:
            with suppress(Exhausted):
                local = Wanted(wanted.name, wanted.limit_bytes, partial(body, store))
                return self._downloads.read(local, [store], answers)
        remote = Wanted(wanted.name, wanted.limit_bytes, partial(body, self._downloads.cache))
        found = self._downloads.download(remote, self._downloads.remote, answers)
        self._on_upstream(found.size)
        return found

    def _index(self, pin: str, answers: list[Answer]) -> Index:
        """All that is known. It can grow, so each upstream is asked even if we hold a copy."""
        downloads, wanted, found = self._downloads, wanted_index(pin), []
        for store in [*self._local, *self._responsive_remote()]:
            with suppress(Exhausted):
                found.append(downloads.read(wanted, [store], answers))
                if not store.is_local:
                    self._on_upstream(len(found[-1].encode()))
                    with suppress(CacheError):
                        merge_index(downloads.cache, pin, found[-1])
        if len(self._local) > 1 and not downloads.remote:
            # A bundle of what is new counts on the blocks of the bundle before it.
            with suppress(Exhausted, FormatError):
                table = Table(downloads.read(wanted_table(pin), self._local, []))
                blocks = [block for one in self._inventories for block in one.blocks()]
                found.append(index_of(blocks, table))
        if not found:
            raise Exhausted
        return Index(found[0].family, dict.fromkeys(b for index in found for b in index.blocks))

    def _responsive_remote(self) -> Sequence[Store]:
        remote = self._downloads.remote
        return [store for store in remote if not self._downloads.mirrors.avoids(store)] or remote


def _check_hash(sha256: str, file: Any) -> None:
    if (found := hashlib.file_digest(file, "sha256").hexdigest()) != sha256:
        file.seek(0)
        raise corrupt(file.read(1024), f"sha256 is {found}, not {sha256}")
