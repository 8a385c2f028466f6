"""Gets one stored object: in place from a local store, or else through the cache from a mirror."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from artifact_loader.settings import Settings
from artifact_loader.store.cache import Cache
from artifact_loader.store.mirrors import Answer, Exhausted, Mirrors
from artifact_loader.store.verify import corrupt
from artifact_loader.transports.base import Readable, Store
from kernel_meta.caching import cached_property

T = TypeVar("T")
_CHUNK_BYTES = 1 << 18
_SAMPLE_BYTES = 1024


class Wanted(NamedTuple, Generic[T]):
    name: str
    limit_bytes: int
    accept: Callable[[Readable], T]
    """Checks the object and gives what the caller needs of it, or raises IntegrityError."""
    sha256: str | None = None
    """Of the object as stored, if known. `limit_bytes` is then its exact size."""
    on_bytes: Callable[[int], None] = lambda so_far: None


class Downloads:
    def __init__(self, stores: Sequence[Store], settings: Settings) -> None:
        self.cache = Cache(settings)
        self.stores = stores
        self.remote = [] if settings.offline else [store for store in stores if not store.is_local]
        self.mirrors = Mirrors()

    @cached_property
    def local(self) -> list[Store]:
        """Data wheels are looked for on the first miss of the cache, and so not by a warm start."""
        from artifact_loader.transports.wheels import installed_stores

        return [self.cache, *(s for s in self.stores if s.is_local), *installed_stores()]

    def get(self, wanted: Wanted[T], answers: list[Answer]) -> T:
        """Raises Exhausted, with what each store said added to `answers`."""
        with suppress(Exhausted):
            return self.read(wanted, self.local, answers)
        return self.download(wanted, self.remote, answers)

    def read(self, wanted: Wanted[T], stores: Sequence[Store], answers: list[Answer]) -> T:
        """Straight from a store, and without keeping a copy."""

        def take(store: Store) -> T:
            with store.open(wanted.name) as source:
                return wanted.accept(source)

        return self.mirrors.ask(stores, wanted.name, take, answers)

    def buffer(self, wanted: Wanted[T], stores: Sequence[Store], answers: list[Answer]) -> T:
        """As `read`, but size and hash are checked first, and `accept` may seek."""
        return self.mirrors.ask(stores, wanted.name, lambda s: read_whole(s, wanted), answers)

    def download(
        self, wanted: Wanted[T], stores: Sequence[Store], answers: list[Answer], keep_as: str = ""
    ) -> T:
        """Into the cache, unless another process has done it by the time we hold the lock."""
        if not stores:
            raise Exhausted
        kept = wanted._replace(name=keep_as or wanted.name)
        with self.cache.lock(kept.name) as report_progress:
            with suppress(Exhausted):
                return self.buffer(kept, [self.cache], [])

            def take(store: Store) -> T:
                with self.cache.staging(kept.name) as file:

                    def write(chunk: bytes) -> None:
                        try:
                            file.write(chunk)
                        except OSError as error:  # A local store would take it for its own.
                            raise self.cache.write_failure(error) from error
                        report_progress()

                    with store.open(wanted.name) as source:
                        _copy(source, write, wanted)
                    # From our own handle: on NFS the final name may be stale after the rename.
                    file.seek(0)
                    return wanted.accept(file)

            return self.mirrors.ask(stores, wanted.name, take, answers)


def read_whole(store: Store, wanted: Wanted[T]) -> T:
    """One try at one store, with size and hash checked before `accept` sees the object."""
    with store.open(wanted.name) as source:
        # A local store's object is read twice, which takes no memory.
        file = source if isinstance(source, io.BufferedReader) else io.BytesIO()
        _copy(source, len if file is source else file.write, wanted)
        file.seek(0)
        return wanted.accept(file)


def _copy(source: Readable, write: Callable[[bytes], object], wanted: Wanted[T]) -> None:
    digest, size, start = hashlib.sha256(), 0, b""
    while chunk := source.read(_CHUNK_BYTES):
        size += len(chunk)
        start += chunk[: _SAMPLE_BYTES - len(start)]
        if size > wanted.limit_bytes:
            raise corrupt(start, f"it is larger than {wanted.limit_bytes} bytes")
        digest.update(chunk)
        write(chunk)
        wanted.on_bytes(size)
    if wanted.sha256 is None:
        return
    if size < wanted.limit_bytes:
        raise corrupt(start, f"it has only {size} of {wanted.limit_bytes} bytes")
    if digest.hexdigest() != wanted.sha256:
        raise corrupt(start, f"sha256 is {digest.hexdigest()}, not {wanted.sha256}")
