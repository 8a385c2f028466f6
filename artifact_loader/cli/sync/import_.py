"""Verify a bundle and take it into the cache. A damaged one leaves the cache as it was."""

from __future__ import annotations

import argparse
import os

from artifact_loader.cli import selecting
from artifact_loader.cli.output import note, report
from artifact_loader.cli.progress import showing_progress
from artifact_loader.settings import read_settings
from artifact_loader.sync.bundles import import_bundle
from artifact_loader.sync.exporting import save_manifest
from artifact_loader.transports.bundle import BundleStore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundles", nargs="+", metavar="BUNDLE", help="or any of its parts")
    parser.add_argument(
        "--save-manifest", metavar="FILE", help="write the last one's manifest and signature here"
    )


def run(args: argparse.Namespace) -> int:
    settings, bundles, lines = read_settings(), [], []
    for path in dict.fromkeys(BundleStore(path).location for path in args.bundles):
        with showing_progress() as meter:
            imported = import_bundle(path, settings, meter)
        families = selecting.summarize(imported.parts)
        for family, (_, table, _) in zip(families, imported.parts, strict=True):
            family["lacking"] = sum(blob.sha256 not in imported.cached for blob in table.blobs)
            if family["lacking"]:
                note(f"the cache lacks {family['lacking']} other blobs of {table.name}")
        bundles.append({"bundle": path, "families": families} | imported.moved._asdict())
        lines.append(
            selecting.describe(families, selecting.describe_move(imported.moved, "copied"))
        )
    if args.save_manifest:
        save_manifest(imported.manifest, os.path.abspath(args.save_manifest))
    report(args, {"cache": settings.cache, "bundles": bundles}, "\n".join(lines))
    return 0
