"""Fetch what manifests pin into the cache, verify every blob, and repair what is damaged."""

from __future__ import annotations

import argparse

from artifact_loader.cli import selecting
from artifact_loader.cli.output import add_manifests_option
from artifact_loader.settings import read_settings
from artifact_loader.sync.meter import showing_progress
from artifact_loader.sync.sources import Sources
from artifact_loader.sync.transfer import Transfer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifests_option(parser)
    selecting.add_filter_options(parser)
    selecting.add_dry_run_option(parser)


def run(args: argparse.Namespace) -> int:
    registries = selecting.open_registries(args, read_settings())
    sources = Sources.of(registries, fills_cache=not args.dry_run)
    parts = selecting.choose(args, registries, sources)
    cache = sources.cache
    with showing_progress() as meter:
        moved = Transfer(sources, cache, meter, dry_run=args.dry_run).run(parts)
    selecting.report_move(args, parts, moved, "fetched", cache=cache.location)
    return 0
