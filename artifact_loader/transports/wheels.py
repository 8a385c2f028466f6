"""Finds the stores that installed data wheels carry. Their names and versions play no part."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from artifact_loader.transports.folder import FolderStore

DATA_FOLDER = "artifact_loader_data"


def installed_stores() -> list[FolderStore]:
    """One listing for each entry of `sys.path`; importlib.metadata would take 50 ms to import."""
    folders: list[str] = []
    for entry in sys.path:
        root = os.path.abspath(os.path.join(entry, DATA_FOLDER))
        with suppress(OSError):
            folders += (os.path.join(root, name) for name in sorted(os.listdir(root)))
    return list(map(FolderStore, dict.fromkeys(folders)))
