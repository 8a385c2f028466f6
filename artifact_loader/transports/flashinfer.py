"""A FlashInfer mirror as a store: each blob is a plain file, at its path in the family's table."""

from __future__ import annotations

from contextlib import AbstractContextManager

from artifact_loader.transports.base import Readable, Store
from kernel_meta.names import check_path
from kernel_meta.table import Table


class LayoutStore(Store):
    """Other names pass through, so the tables may lie in the mirror too."""

    def __init__(self, mirror: Store) -> None:
        self.location = mirror.location
        self.is_local = mirror.is_local
        self._mirror = mirror
        self.is_tree = True

    def open(self, name: str) -> AbstractContextManager[Readable]:
        return self._mirror.open(name)

    def has(self, name: str) -> bool:
        return self._mirror.has(name)


def paths_by_hash(table: Table) -> dict[str, list[str]]:
    """Checked here, since a pin vouches for a table's bytes but not for its good intent."""
    paths: dict[str, list[str]] = {}
    for path, sha256 in table.files.items():
        paths.setdefault(sha256, []).append(check_path(path))
    return paths
