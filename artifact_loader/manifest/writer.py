"""Moves pins in a manifest, and leaves the rest of the file as its authors wrote it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import tomlkit

from artifact_loader.files import replacing
from artifact_loader.locks import folder_lock
from artifact_loader.manifest import FORMAT_VERSION, read_manifest
from artifact_loader.transports import is_url, locate, without_secrets
from kernel_meta.errors import InputError

_BOM = "\ufeff"
_NEW = f"format = {FORMAT_VERSION}\nstores = []\n\n[families]\n"


def write_pins(path: str | os.PathLike[str], pins: Mapping[str, str], *stores: str) -> bool:
    """Say whether the file changed. `stores` are written only if the manifest names none."""
    file = Path(path).resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    with folder_lock(str(file.parent)):
        old = read_manifest(file) if file.exists() else None
        if old and old.is_exported:
            raise InputError(f"{path} is an export; pins are written to a manifest file")
        before = file.read_bytes().decode() if old else _NEW
        # New lines end as the others do. Where those differ, each keeps its own ending.
        newline = "\r\n" if 0 < before.count("\r\n") == before.count("\n") else "\n"
        document = tomlkit.parse(before.removeprefix(_BOM).replace(newline, "\n"))
        moved = {name: pin for name, pin in pins.items() if not old or old.pins.get(name) != pin}
        needs_store = any(stores) and not (old and old.stores)
        if old and not moved and not needs_store:
            return False
        if needs_store:
            document["stores"] = [_as_written(store, str(file.parent)) for store in stores]
        document.setdefault("families", tomlkit.table()).update(sorted(moved.items()))
        after = tomlkit.dumps(document).replace("\n", newline)
        with replacing(str(file)) as output:
            output.write((_BOM * before.startswith(_BOM) + after).encode())
    return True


def _as_written(store: str, folder: str) -> str:
    location = locate(store)
    if is_url(location):
        return without_secrets(location)
    location = os.path.realpath(location)
    # A store beside the manifest moves with it; one that shares only the root does not.
    nearby = os.path.commonpath([location, folder]) != os.sep
    return os.path.relpath(location, folder) if nearby else location
