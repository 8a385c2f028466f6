"""The diff of two manifests."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from artifact_loader.family import Family
from artifact_loader.manifest import Manifest, parse_manifest
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings
from artifact_loader.store.index import Index
from kernel_meta.analysis.diff import FamilyDiff, compare_tables
from kernel_meta.analysis.diff.changes import Change
from kernel_meta.errors import InputError, StoreUnavailable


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
        if after is not None and after.table.hosts:
            diff = diff._replace(changes=[*_host_code(registries[0], after), *diff.changes])
        diffs.append(diff)
    return diffs


def _host_code(old: Registry, family: Family) -> Iterator[Change]:
    if family.name in old and old[family.name].table.hosts:
        return
    is_first = not any(one.table.hosts for one in old.values())
    summary = "it gains host modules, which run on the CPU with the rights of the process"
    summary += "; the manifest had none" * is_first
    hosts = family.table.hosts
    yield Change("host_code", summary, hosts, lambda: [{"host": one} for one in hosts], is_first)


def entries_without_hash(manifest: Manifest, settings: Settings) -> int:
    """A new build of such an entry leaves its pin as it was."""
    count = 0
    with suppress(StoreUnavailable):
        for family in Registry(manifest, settings._replace(trusted_keys=())).values():
            table = family.table
            count += sum(not table.kernels(n)[0].sha256 for n in table.rows_without_binary())
    return count


def manifest_at(revision: str, path: str) -> Manifest:
    """The manifest that the path led to at a revision. It pins nothing if it was not there yet."""

    def git(folder: Path, *words: str, given: str = "") -> bytes:
        command = ["git", "-C", os.fspath(folder), *words]
        done = subprocess.run(command, input=os.fsencode(given), capture_output=True, check=False)
        if done.returncode:
            why = done.stderr.decode(errors="replace").strip()
            raise InputError(f"cannot read {path} at {revision!r}: {why}")
        return done.stdout

    # Links inside the repository are followed as they were then, and others as they are now.
    written = Path(os.path.abspath(path))
    tops = [one for one in written.parents if (one / ".git").exists()]
    written = written if tops else written.resolve()
    found = git(tops[0] if tops else written.parent, "rev-parse", "--show-toplevel")
    top = Path(os.fsdecode(found).removesuffix("\n"))
    verified = git(top, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    commit = verified.decode().strip()

    def names() -> Iterator[str]:
        yield os.path.relpath(written, tops[0] if tops else top)
        yield (real := os.path.relpath(written.resolve(), top))
        listed = git(top, "diff", "-z", "--name-status", "--diff-filter=R", "-M20%", commit, "--")
        words = os.fsdecode(listed).split("\0")
        yield from (old for old, new in zip(words[1::3], words[2::3], strict=True) if new == real)

    for name in names():
        answer = git(
            top, "cat-file", "--batch=%(objecttype)", "--follow-symlinks", given=f"{commit}:{name}"
        )
        kind, _, data = answer.partition(b"\n")
        if kind == b"blob":
            text = data.decode("utf-8-sig", errors="replace")
            return parse_manifest(text, path)._replace(path=f"{revision}:{path}")
        if not kind.endswith(b" missing"):
            raise InputError(
                f"cannot read {path} at {revision!r}: it led to no file of the repository"
            )
    return Manifest(path, (), {})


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
    search = family.fetcher.search
    return search.index(family.pin, search.local + search.remote, [])
