"""The diff of two manifests."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress

from artifact_loader.family import Family
from artifact_loader.manifest import Manifest, parse_manifest
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings
from artifact_loader.store.index import Index
from artifact_loader.store.indexes import wanted_index
from artifact_loader.store.mirrors import Exhausted
from kernel_meta.analysis.diff import FamilyDiff, compare_tables
from kernel_meta.errors import InputError


def compare_manifests(old: Manifest, new: Manifest, settings: Settings) -> list[FamilyDiff]:
    """The families whose pins differ. Only their tables and indexes are fetched."""
    # No store is trusted, so either side's may supply a table: the old ones may be gone by now.
    stores = settings.stores or tuple(dict.fromkeys(new.stores + old.stores))
    # A manifest is compared before it is signed, and nothing is loaded from it.
    settings = settings._replace(stores=stores, trusted_keys=())
    registries = Registry(old, settings), Registry(new, settings)
    diffs = []
    for name in sorted({*old.pins, *new.pins}):
        before, after = (registry.get(name) for registry in registries)
        if before is not None and after is not None and before.pin == after.pin:
            continue
        diff = compare_tables(name, *(None if f is None else f.pinned for f in (before, after)))
        if after is not None and diff.new_blobs:
            diff = diff._replace(download_bytes=_download_bytes(before, after, diff.new_blobs))
        diffs.append(diff)
    return diffs


def manifest_at(revision: str, path: str) -> Manifest:
    """As git has it. It pins nothing if the file was not there yet."""
    folder, name = os.path.split(os.path.realpath(path))

    def git(*words: str) -> bytes:
        command = ["git", "--literal-pathspecs", "-C", folder, *words]
        done = subprocess.run(command, capture_output=True, check=False)
        if done.returncode:
            why = done.stderr.decode(errors="replace").strip()
            raise InputError(f"cannot read {path} at {revision!r}: {why}")
        return done.stdout

    commit = (
        git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    )
    if not git("ls-tree", commit, "--", name):
        return Manifest(path, (), {})
    text = git("cat-file", "blob", f"{commit}:./{name}").decode("utf-8-sig", errors="replace")
    return parse_manifest(text, path)._replace(path=f"{revision}:{path}")


def _download_bytes(old: Family | None, new: Family, blobs: frozenset[str]) -> int | None:
    """For a user who has pulled all of the old pin."""
    index = _index(new)
    if index is None:
        return None
    old_index = None if old is None else _index(old)
    held = {block.sha256 for block in old_index.blocks} if old_index else set()
    needed: dict[str, int] = {}
    for number in map(new.table.blob_number, blobs):
        blocks = index.blocks_for(number or 0)
        if not blocks:
            return None
        if held.isdisjoint(block.sha256 for block in blocks):
            needed[blocks[0].sha256] = blocks[0].size
    return sum(needed.values())


def _index(family: Family) -> Index | None:
    with suppress(Exhausted):
        return family.fetcher.downloads.get(wanted_index(family.pin), [])
    return None
