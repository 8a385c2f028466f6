"""Show what is local of each family, with no hashing and no network, or list a store's releases."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from typing import Any

from artifact_loader.cli import selecting
from artifact_loader.cli.output import UsageError, add_manifests_option, report
from artifact_loader.registry import Registry
from artifact_loader.settings import read_settings
from artifact_loader.store.destination import Destination, open_destination
from artifact_loader.sync.garbage import Contents, cached_files
from artifact_loader.sync.selection import Part
from kernel_meta.formatting import counted, format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifests_option(parser, "with none, only the cache's size is shown")
    parser.add_argument(
        "--store",
        action="append",
        default=[],
        help="list what this folder, bucket or registry holds",
    )
    selecting.add_filter_options(parser)


def run(args: argparse.Namespace) -> int:
    settings = read_settings()
    registries = selecting.open_registries(args, settings, required=False)
    if args.store:
        if len(args.store) > 1 or args.arch + args.where + args.requirements + args.used:
            raise UsageError("give one --store, and no filter with it but --family")
        return _list_store(args, open_destination(args.store[0], settings), registries)
    files = list(cached_files(settings.cache))
    size = sum(file.size for file in files)
    families = _families(args, registries) if registries else []
    names = selecting.labels((family["family"], family["pin"]) for family in families)
    lines = [f"cache {settings.cache}: {len(files)} files, {format_size(size)}"]
    for name, family in zip(names, families, strict=True):
        if family["targets"] is None:
            lines.append(f"{name}: no intact table is local")
            continue
        lines.append(f"{name}: {family['local']} of {family['blobs']} blobs are local")
        lines += [f"  {t}: {n['local']} of {n['blobs']}" for t, n in family["targets"].items()]
    data = {"cache": settings.cache, "files": len(files), "bytes": size, "families": families}
    report(args, data, "\n".join(lines))
    return 0


def _list_store(
    args: argparse.Namespace, store: Destination, registries: Sequence[Registry]
) -> int:
    contents, families = Contents(store), selecting.words(args.family)
    pins = {pin for registry in registries for pin in registry.manifest.pins.values()}
    releases = [one for one in contents.releases if not families or one.family in families]
    location, files = store.store.location, len(contents.objects)
    size = sum(one.size for one in contents.objects.values())
    lines = [f"{location}: {counted(len(releases), 'release')}, {files} files, {format_size(size)}"]
    lines += [str(one) + ", pinned" * (one.pin in pins) for one in releases]
    rows = [one._asdict() | {"pinned": one.pin in pins} for one in releases]
    data = {"store": location, "files": files, "bytes": size, "releases": rows}
    report(args, data, "\n".join(lines))
    return 0


def _families(args: argparse.Namespace, registries: Sequence[Registry]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for sources, parts, failures in selecting.choose_held(args, registries):
        local = sources.held(parts)
        for part, row in zip(parts, selecting.summarize(parts), strict=True):
            rows.append(
                row | {"local": len(part.blobs & local), "targets": _by_target(part, local)}
            )
        rows += [{"family": name, "pin": pin, "targets": None} for name, pin in failures]
    return rows


def _by_target(part: Part, local: set[str]) -> dict[str, dict[str, int]]:
    chosen = [blob for blob in part.table.blobs if blob.sha256 in part.blobs]
    total = Counter(blob.arch for blob in chosen)
    held = Counter(blob.arch for blob in chosen if blob.sha256 in local)
    return {arch or "any": {"blobs": total[arch], "local": held[arch]} for arch in sorted(total)}
