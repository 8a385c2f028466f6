"""Show what is at hand of each family, for each target, with no hashing and no network."""

from __future__ import annotations

import argparse
from collections import Counter
from contextlib import suppress
from typing import Any

from artifact_loader.cli import selecting
from artifact_loader.cli.output import report
from artifact_loader.registry import Registry
from artifact_loader.settings import read_settings
from artifact_loader.sync.audit import open_held_stores
from artifact_loader.sync.garbage import cached_files
from artifact_loader.sync.selection import Part, select
from artifact_loader.sync.sources import Sources
from kernel_meta.errors import IntegrityError, StoreUnavailable
from kernel_meta.formatting import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--manifest", help="leave it out to see only the cache's size")
    selecting.add_filter_options(parser)


def run(args: argparse.Namespace) -> int:
    cache = read_settings().cache
    files = list(cached_files(cache))
    size = sum(file.size for file in files)
    families = _families(args) if args.manifest else []
    lines = [f"cache {cache}: {len(files)} files, {format_size(size)}"]
    for family in families:
        if family["targets"] is None:
            lines.append(f"{family['family']}: no intact table is at hand")
            continue
        lines.append(f"{family['family']}: {family['local']} of {family['blobs']} blobs at hand")
        lines += [f"  {t}: {n['local']} of {n['blobs']}" for t, n in family["targets"].items()]
    data = {"cache": cache, "files": len(files), "bytes": size, "families": families}
    report(args, data, "\n".join(lines))
    return 0


def _families(args: argparse.Namespace) -> list[dict[str, Any]]:
    registry = Registry(args.manifest)
    stores = open_held_stores([], registry)
    sources = Sources(stores, registry.settings, reads_cache=False)
    names, families = selecting.chosen_families(args, registry), []
    for name in names:
        with suppress(StoreUnavailable, IntegrityError):
            families += sources.families(registry.manifest, [name])
    parts = select(families, selecting.read_filters(args, registry), len(families) == len(names))
    local = sources.held(parts)
    rows: dict[str, dict[str, Any]] = {
        name: {"family": name, "pin": registry[name].pin, "targets": None} for name in names
    }
    for part, row in zip(parts, selecting.summarize(parts), strict=True):
        counts = {"local": len(part.blobs & local), "targets": _by_target(part, local)}
        rows[part.table.name] = row | counts
    return list(rows.values())


def _by_target(part: Part, local: set[str]) -> dict[str, dict[str, int]]:
    chosen = [blob for blob in part.table.blobs if blob.sha256 in part.blobs]
    total = Counter(blob.arch for blob in chosen)
    held = Counter(blob.arch for blob in chosen if blob.sha256 in local)
    return {arch or "any": {"blobs": total[arch], "local": held[arch]} for arch in sorted(total)}
