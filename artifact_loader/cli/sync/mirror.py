"""Copy kernels from one store to another: a folder, a bucket or an OCI registry."""

from __future__ import annotations

import argparse

from artifact_loader.cli import selecting
from artifact_loader.cli.output import UsageError
from artifact_loader.cli.progress import showing_progress
from artifact_loader.manifest import Manifest
from artifact_loader.registry import Registry
from artifact_loader.settings import read_settings
from artifact_loader.store.destination import open_destination, open_reachable
from artifact_loader.store.fetcher import Pinned
from artifact_loader.store.layout import TABLES
from artifact_loader.sync.selection import Part, select
from artifact_loader.sync.sources import Sources
from artifact_loader.sync.transfer import Transfer
from kernel_meta.errors import InputError
from kernel_meta.table import Table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stores", nargs="+", metavar="[SOURCE] DESTINATION")
    parser.add_argument(
        "-m", "--manifest", help="copy what it pins, by default from its stores; else every release"
    )
    selecting.add_filter_options(parser)
    selecting.add_dry_run_option(parser)


def run(args: argparse.Namespace) -> int:
    *origins, location = args.stores
    if len(origins) > 1 or not (origins or args.manifest):
        raise UsageError("give SOURCE and DESTINATION, or DESTINATION and a manifest")
    settings = read_settings()
    destination = open_reachable(location, settings)
    if args.manifest:
        registry = Registry(args.manifest, settings._replace(stores=(*origins,) or settings.stores))
        sources = Sources(registry.stores, settings, reads_cache=False)
        parts = selecting.choose(args, registry, sources)
    else:
        sources, parts = _every_release(origins[0], args)
    with showing_progress() as meter:
        moved = Transfer(sources, destination, meter, dry_run=args.dry_run).run(parts)
    selecting.report_move(args, parts, moved, "copied", store=destination.location)
    return 0


def _every_release(location: str, args: argparse.Namespace) -> tuple[Sources, list[Part]]:
    settings = read_settings()
    origin = open_destination(location, settings)
    sources = Sources([origin.store], settings, reads_cache=False)
    pins = origin.digests(TABLES)
    if not pins:
        raise InputError(f"{origin.store.location} lists no tables; name a manifest with -m")
    releases = [Pinned(pin, Table(sources.table_bytes(pin, pin))) for pin in pins]
    # No manifest is trusted here, so none needs a signature. This one only names the families.
    named = Manifest(origin.store.location, (), {one.table.name: one.pin for one in releases})
    registry = Registry(named, settings._replace(trusted_keys=()))
    families = selecting.chosen_families(args, registry)
    chosen = [release for release in releases if release.table.name in families]
    return sources, select(chosen, selecting.read_filters(args, registry))
