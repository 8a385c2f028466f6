"""The names of objects. A cache has the same layout as a store, so it can serve as one."""

from __future__ import annotations

import re

from artifact_loader.transports.base import Store
from kernel_meta.names import check_path
from kernel_meta.table import Table

ROOT = "v1"
TABLES = f"{ROOT}/tables"
INDEXES = f"{ROOT}/indexes"
BLOCKS = f"{ROOT}/blocks"
BLOBS = f"{ROOT}/blobs"
BUILDS = f"{ROOT}/builds"
IMPORTS = f"{ROOT}/imports"
NOTICES = f"{ROOT}/gc"
"""Each `gc --store` that is deleting keeps an object here, which writers wait for."""
CACHE_MARK = f"{ROOT}/.cache"
STORE_MARK = f"{ROOT}/.store"
"""These two are empty folders that tell a cache from a store."""
PACKED_NAME = rf"{ROOT}/(tables|indexes|blocks)/([0-9a-f]{{64}})"
"""This matches the objects that a server or a bundle holds."""
DATA_FOLDER = "artifact_loader_data"
"""A data wheel installs its store in a folder of this one."""


def table_name(pin: str) -> str:
    return f"{TABLES}/{pin}"


def index_name(pin: str) -> str:
    return f"{INDEXES}/{pin}"


def block_name(sha256: str) -> str:
    return f"{BLOCKS}/{sha256}"


def blob_name(sha256: str) -> str:
    """Names an unpacked copy of a blob or a table. Only local stores are asked for one."""
    return f"{BLOBS}/{sha256}"


def digests_in(store: Store, folder: str) -> list[str]:
    """Lists the objects in a folder, less temporary files and whatever else lies there."""
    names = (name.removeprefix(f"{folder}/") for name in store.names(folder))
    return list(filter(re.compile("[0-9a-f]{64}").fullmatch, names))


def paths_by_hash(table: Table) -> dict[str, list[str]]:
    """Says where a tree keeps each blob. A pin does not vouch that a path stays inside it."""
    paths: dict[str, list[str]] = {}
    for path, sha256 in table.files.items():
        paths.setdefault(sha256, []).append(check_path(path))
    return paths
