"""Verify bundles and take them into the cache. If one is damaged, the cache stays as it was."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

from artifact_loader.cli import selecting
from artifact_loader.cli.output import note, report
from artifact_loader.manifest import Manifest
from artifact_loader.manifest.copies import Copy, by_file_name
from artifact_loader.settings import read_settings
from artifact_loader.store.cache import Cache
from artifact_loader.sync.bundles import import_exports, verify_bundles
from artifact_loader.sync.meter import showing_progress
from artifact_loader.sync.selection import blobs_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundles", nargs="+", metavar="BUNDLE", help="or any of its parts")
    parser.add_argument(
        "--save-manifest",
        metavar="FILE",
        help="write the newest one's manifests and signatures here; a folder gets a file for each",
    )


def run(args: argparse.Namespace) -> int:
    settings, bundles, lines = read_settings(), [], []
    with showing_progress() as meter:
        exports = verify_bundles(args.bundles, settings, meter)
        # A delta may be named before its base, whose manifests are the older ones.
        base = blobs_of(part for one in exports for part in one.base)
        newest = max(reversed(exports), key=lambda one: base.isdisjoint(blobs_of(one.parts)))
        copies = _copies(newest.manifests, args.save_manifest, Cache(settings))
        moves, cached = import_exports(exports, meter)
    for copy in copies:
        copy.write()
    for export, moved in zip(exports, moves, strict=True):
        families = selecting.summarize(export.parts)
        for family, (_, table, _) in zip(families, export.parts, strict=True):
            family["lacking"] = sum(blob.sha256 not in cached for blob in table.blobs)
            if family["lacking"]:
                note(f"the cache lacks {family['lacking']} other blobs of {table.name}")
        location = export.store.location
        bundles.append({"bundle": location, "families": families} | moved._asdict())
        lines.append(selecting.describe(families, selecting.describe_move(moved, "copied")))
    report(args, {"cache": settings.cache, "bundles": bundles}, "\n".join(lines))
    return 0


def _copies(manifests: Sequence[Manifest], path: str | None, cache: Cache) -> list[Copy]:
    if not path:
        return []
    if path.endswith("/") or os.path.isdir(path):
        named = by_file_name(manifests).items()
        return [Copy([one], os.path.join(path, name), cache) for name, one in named]
    return [Copy(manifests, path, cache)]
