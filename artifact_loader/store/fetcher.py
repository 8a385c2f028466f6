"""Follows the chain of trust: a pin gives a table, and a table gives verified blobs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from artifact_loader.settings import Settings
from artifact_loader.store.downloads import Downloads, Wanted
from artifact_loader.store.layout import blob_name, block_name, table_name
from artifact_loader.store.mirrors import Answer, Exhausted, explain, trace
from artifact_loader.store.verify import verified
from artifact_loader.transports.base import Readable, Store
from kernel_meta import limits
from kernel_meta.caching import cached_property
from kernel_meta.errors import ArtifactError, FormatError, StoreUnavailable
from kernel_meta.model import Blob
from kernel_meta.table import Table

if TYPE_CHECKING:
    from artifact_loader.store.index import BlockRef
    from artifact_loader.store.indexes import Indexes
    from artifact_loader.store.inventory import Block, Inventory


class Pinned(NamedTuple):
    pin: str
    table: Table


class Fetcher:
    """What only a cold or packed read needs is imported then, to keep warm starts short."""

    def __init__(
        self,
        stores: Sequence[Store],
        settings: Settings,
        manifest_path: str,
        keeps_unpacked: bool = True,
    ) -> None:
        self._keeps_unpacked = keeps_unpacked
        self.downloads = Downloads(stores, settings)
        self.cache = self.downloads.cache
        self._settings = settings
        self._manifest_path = manifest_path
        self._recorded: set[str] = set()

    def table(self, family: str, pin: str) -> Pinned:
        data = self.cache.read_unpacked(pin, limits.TABLE_BYTES)
        if data is None:
            answers: list[Answer] = []
            try:
                data = self.downloads.get(wanted_table(pin), answers)
            except Exhausted:
                raise self._failure(f"the table of {family}", answers, family) from None
            self.cache.keep_unpacked(pin, data)
        return Pinned(pin, open_table(data, family, self._manifest_path))

    def blob(self, pinned: Pinned, sha256: str) -> bytes:
        if self._settings.usage_log and sha256 not in self._recorded:
            from artifact_loader.store.usage import record_use

            record_use(self._settings.usage_log, pinned.table.name, sha256)
            self._recorded.add(sha256)
        data = self.cache.read_unpacked(sha256, limits.BLOB_BYTES)
        if data is not None:
            trace("blob %s: unpacked in %s", sha256, self.cache.location)
            return data
        trace("blob %s of %s: looking in the stores", sha256, pinned.table.name)
        family, blob = pinned.table.name, pinned.table.blob(sha256)
        if blob is None:
            raise StoreUnavailable(
                f"{family} lists {sha256 or 'this kernel'} but was published without its file"
            )
        answers: list[Answer] = []
        for source in (
            self._from_local_stores,
            self._from_other_releases,
            self._from_mirrors,
            self._from_plain_mirrors,
            self._from_unlisted_cached_blocks,
        ):
            with suppress(Exhausted):
                return source(pinned, blob, answers)
        raise self._failure(f"blob {sha256} of {family}", answers, family, blob.arch)

    def is_local(self, pinned: Pinned, sha256: str) -> bool:
        """Whether a file that should hold the blob is at hand. It is not hashed."""
        blob = pinned.table.blob(sha256)
        if blob is None:
            return False
        blocks = [block_name(block.sha256) for block in self._known_blocks(pinned, blob, [])]
        return any(
            store.has(name)
            for store in self.downloads.local
            for name in [*self._plain_names(store, pinned, blob), *blocks]
        ) or any(one.holding(sha256, lists_again=False) for one in self._inventories)

    @cached_property
    def indexes(self) -> Indexes:
        from artifact_loader.store.indexes import Indexes

        return Indexes(self.downloads)

    @cached_property
    def _inventories(self) -> list[Inventory]:
        """The cache's comes first."""
        from artifact_loader.store.inventory import Inventory

        return list(map(Inventory, self.downloads.local))

    def _from_local_stores(self, pinned: Pinned, blob: Blob, answers: list[Answer]) -> bytes:
        for block in self._known_blocks(pinned, blob, answers):
            with suppress(Exhausted):
                wanted = _wanted_from_block(block, blob)
                return self._keep(blob, self.downloads.read(wanted, self.downloads.local, answers))
        for store in self.downloads.local:
            for name in self._plain_names(store, pinned, blob):
                if store.has(name):
                    with suppress(Exhausted):
                        return self.downloads.read(wanted_plain(name, blob), [store], answers)
        raise Exhausted

    def _from_other_releases(self, pinned: Pinned, blob: Blob, answers: list[Answer]) -> bytes:
        return self._search(self._inventories[1:], blob, answers)

    def _from_unlisted_cached_blocks(self, _: Pinned, blob: Blob, answers: list[Answer]) -> bytes:
        """Last, since a mirror's index names the cached blocks too unless it is packed anew."""
        return self._search(self._inventories[:1], blob, answers)

    def _search(self, inventories: list[Inventory], blob: Blob, answers: list[Answer]) -> bytes:
        for inventory in inventories:
            for block in inventory.holding(blob.sha256):
                with suppress(Exhausted):
                    wanted = _wanted_from_block(block, blob)
                    return self._keep(blob, self.downloads.read(wanted, [inventory.store], answers))
        raise Exhausted

    def _from_mirrors(self, pinned: Pinned, blob: Blob, answers: list[Answer]) -> bytes:
        remote = [s for s in self.downloads.remote if not s.plain_names(pinned.table, blob.sha256)]
        number = pinned.table.blob_number(blob.sha256) or 0
        for block in self.indexes.candidates(pinned.pin, number, remote, answers):
            with suppress(Exhausted):
                wanted = _wanted_from_block(block, blob)
                return self._keep(blob, self.downloads.download(wanted, remote, answers))
        raise Exhausted

    def _from_plain_mirrors(self, pinned: Pinned, blob: Blob, answers: list[Answer]) -> bytes:
        for store in self.downloads.remote:
            for name in store.plain_names(pinned.table, blob.sha256):
                with suppress(Exhausted):
                    wanted = wanted_plain(name, blob)
                    return self.downloads.download(wanted, [store], answers, blob_name(blob.sha256))
        raise Exhausted

    def _known_blocks(self, pinned: Pinned, blob: Blob, answers: list[Answer]) -> list[BlockRef]:
        number = pinned.table.blob_number(blob.sha256) or 0
        return self.indexes.local(pinned.pin, answers).blocks_for(number)

    @staticmethod
    def _plain_names(store: Store, pinned: Pinned, blob: Blob) -> list[str]:
        return [blob_name(blob.sha256), *store.plain_names(pinned.table, blob.sha256)]

    def _keep(self, blob: Blob, data: bytes) -> bytes:
        if self._keeps_unpacked:
            self.cache.keep_unpacked(blob.sha256, data)
        return data

    def _failure(
        self, item: str, answers: Sequence[Answer], family: str, arch: str = ""
    ) -> ArtifactError:
        if self.downloads.remote:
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


def wanted_table(pin: str) -> Wanted[bytes]:
    from artifact_loader.store.frames import read_frame

    def accept(source: Readable) -> bytes:
        return verified(read_frame(source, limits.TABLE_BYTES), pin)

    return Wanted(table_name(pin), limits.TABLE_BYTES, accept)


def wanted_unpacked_table(pin: str) -> Wanted[bytes]:
    def accept(source: Readable) -> bytes:
        return verified(b"".join(iter(lambda: source.read(limits.MIB), b"")), pin)

    return Wanted(blob_name(pin), limits.TABLE_BYTES, accept)


def _wanted_from_block(block: BlockRef | Block, blob: Blob) -> Wanted[bytes]:
    from artifact_loader.store.blocks import read_blob

    # The index is not trusted, so the table's own figure caps what it can make us download.
    size = min(block.size, blob.size + limits.SHARED_BLOCK_BYTES)
    return Wanted(block_name(block.sha256), size, lambda file: read_blob(file, blob), block.sha256)


def wanted_plain(name: str, blob: Blob) -> Wanted[bytes]:
    def accept(source: Readable) -> bytes:
        return verified(source.read(blob.size + 1), blob.sha256)

    return Wanted(name, blob.size, accept, blob.sha256)
