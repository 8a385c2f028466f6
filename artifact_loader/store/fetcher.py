"""Follows the chain of trust: a pin gives a table, and a table gives verified blobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from artifact_loader.settings import Settings
from artifact_loader.store.cache import Cache
from artifact_loader.store.mirrors import Answer, explain, trace
from artifact_loader.transports.base import Store
from kernel_meta import limits
from kernel_meta.caching import cached_property
from kernel_meta.errors import (
    ArtifactError,
    FormatError,
    IntegrityError,
    KernelNotFound,
    StoreUnavailable,
)
from kernel_meta.table import Table

if TYPE_CHECKING:
    from artifact_loader.store.search import Search


class Pinned(NamedTuple):
    pin: str
    table: Table


class Fetcher:
    """What was used before lies unpacked in the cache. Only a miss there starts the search."""

    def __init__(self, stores: Sequence[Store], settings: Settings, manifest_path: str) -> None:
        self.cache = Cache(settings)
        self._stores = stores
        self._settings = settings
        self._manifest_path = manifest_path
        self._tables: dict[tuple[str, str], Pinned] = {}
        self._recorded: set[str] = set()

    @cached_property
    def search(self) -> Search:
        from artifact_loader.store.search import Search

        return Search(self._stores, self._settings)

    def table(self, family: str, pin: str) -> Pinned:
        answers: list[Answer] = []
        if pinned := self._table(family, pin, answers, remote=True):
            return pinned
        raise self._failure(f"the table of {family}", answers, family)

    def local_table(self, family: str, pin: str) -> Pinned | None:
        return self._table(family, pin, [], remote=False)

    def blob(self, pinned: Pinned, sha256: str) -> bytes:
        answers: list[Answer] = []
        if (data := self._blob(pinned, sha256, answers, remote=True)) is not None:
            return data
        family, blob = pinned.table.name, pinned.table.blob(sha256)
        if blob is None:
            raise StoreUnavailable(
                f"{family} lists {sha256 or 'this kernel'} but was published without its file"
            )
        raise self._failure(f"blob {sha256} of {family}", answers, family, blob.arch)

    def is_local(self, pinned: Pinned, sha256: str) -> bool:
        """Says whether a local file should hold the blob. The file is not hashed."""
        need = (*pinned, frozenset([sha256]))
        return pinned.table.blob(sha256) is not None and bool(self.search.held([need]))

    def find_local(self, pins: Mapping[str, str], sha256: str) -> bytes | None:
        """Returns a blob of any of these families, if that takes no remote store."""
        for family, pin in self._open_first(pins):
            pinned = self.local_table(family, pin)
            if pinned is None or pinned.table.blob_number(sha256) is None:
                continue
            if (data := self._blob(pinned, sha256, [], remote=False)) is not None:
                return data
        return None

    def find(self, pins: Mapping[str, str], sha256: str) -> bytes:
        """Returns a blob of any of these families. A table that cannot be had hides no other."""
        if (data := self.find_local(pins, sha256)) is not None:
            return data
        failure = None
        for family, pin in self._open_first(pins):
            try:
                if (pinned := self.table(family, pin)).table.blob_number(sha256) is not None:
                    return self.blob(pinned, sha256)
            except (StoreUnavailable, IntegrityError) as error:
                failure = error
        raise failure or KernelNotFound(f"no family of {self._manifest_path} has a blob {sha256}")

    def _open_first(self, pins: Mapping[str, str]) -> list[tuple[str, str]]:
        return sorted(pins.items(), key=lambda item: item not in self._tables)

    def _table(self, family: str, pin: str, answers: list[Answer], remote: bool) -> Pinned | None:
        if (family, pin) not in self._tables:
            data = self.cache.read_unpacked(pin, limits.TABLE_BYTES)
            if data is None:
                if not (found := self.search.table(pin, answers, remote)):
                    return None
                data = found.data
                self.cache.keep_unpacked(pin, data)
            self._tables[family, pin] = Pinned(pin, open_table(data, family, self._manifest_path))
        return self._tables[family, pin]

    def _blob(
        self, pinned: Pinned, sha256: str, answers: list[Answer], remote: bool
    ) -> bytes | None:
        if self._settings.usage_log and sha256 not in self._recorded:
            from artifact_loader.store.usage import record_use

            record_use(self._settings.usage_log, pinned.table.name, sha256)
            self._recorded.add(sha256)
        if (data := self.cache.read_unpacked(sha256, limits.BLOB_BYTES)) is not None:
            trace("blob %s: unpacked in %s", sha256, self.cache.location)
            return data
        trace("blob %s of %s: looking in the stores", sha256, pinned.table.name)
        blob = pinned.table.blob(sha256)
        return None if blob is None else self.search.blob(*pinned, blob, answers, remote)

    def _failure(
        self, item: str, answers: Sequence[Answer], family: str, arch: str = ""
    ) -> ArtifactError:
        if self.search.remote:
            return explain(item, answers)

        import shlex

        command = ["artifact-sync", "pull", "-m", self._manifest_path, "--family", family]
        command += ["--arch", arch] if arch else []
        why = (
            "ARTIFACT_LOADER_OFFLINE is set" if self._settings.offline else "No remote store is set"
        )
        advice = f"{why}. To fetch or repair it, run this online, with a store that has it:"
        return explain(item, answers, f"{advice}\n  {shlex.join(command)}")


def open_table(data: bytes, family: str, manifest_path: str) -> Table:
    try:
        table = Table(data)
    except FormatError as error:
        raise FormatError(f"{family}: {error}") from error
    if table.name != family:
        raise FormatError(f"{manifest_path} pins the table of {table.name} as {family}")
    return table
