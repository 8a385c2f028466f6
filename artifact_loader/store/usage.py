"""The log of the blobs that a run read: a line of `FAMILY SHA256` for each."""

from __future__ import annotations

import os

from artifact_loader.locks import lock_until_closed
from kernel_meta.errors import InputError
from kernel_meta.names import parse_digest
from kernel_meta.userfiles import read_text


def record_use(path: str, family: str, sha256: str) -> None:
    """Raises if it cannot, since a short log would later leave kernels out of a bundle."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "a", encoding="utf-8") as file:
            # Appending is atomic on a local disk, but not among the nodes that share an NFS file.
            lock_until_closed(file.fileno())
            file.write(f"{family} {sha256}\n")
    except OSError as error:
        raise InputError(f"ARTIFACT_LOADER_USAGE_LOG: {path}: {error.strerror}") from None


def read_usage(path: str) -> dict[str, set[str]]:
    used: dict[str, set[str]] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if words := line.partition("#")[0].split():
            where = f"{path}, line {number}"
            if len(words) != 2:
                raise InputError(f"{where}: expected a family and a sha256")
            used.setdefault(words[0], set()).add(parse_digest(words[1], where))
    return used
