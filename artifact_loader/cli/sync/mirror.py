"""Copy kernels from one store to another: a folder, a bucket or an OCI registry."""

from __future__ import annotations

import argparse

from artifact_loader.cli import selecting
from artifact_loader.cli.output import UsageError, add_manifests_option
from artifact_loader.manifest import Manifest
from artifact_loader.settings import Settings, read_settings
from artifact_loader.store.destination import open_destination
from artifact_loader.store.fetcher import Pinned
from artifact_loader.store.layout import TABLES, block_name, index_name, table_name
from artifact_loader.sync.meter import showing_progress
from artifact_loader.sync.selection import Part, select
from artifact_loader.sync.sources import Sources
from artifact_loader.sync.transfer import Moved, Transfer
from kernel_meta.errors import InputError
from kernel_meta.table import Table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stores", nargs="+", metavar="[SOURCE] DESTINATION")
    add_manifests_option(parser, "copy what it pins, and not every release")
    selecting.add_filter_options(parser)
    selecting.add_dry_run_option(parser)


def run(args: argparse.Namespace) -> int:
    *origins, location = args.stores
    settings = read_settings()
    replaced = settings._replace(stores=(*origins,) or settings.stores)
    registries = selecting.open_registries(args, replaced, required=False)
    if len(origins) > 1 or not (origins or registries):
        raise UsageError("give SOURCE and DESTINATION, or DESTINATION and a manifest")
    destination = open_destination(location, settings)
    if registries:
        sources = Sources.of(registries, reads_cache=False)
        parts = selecting.choose(args, registries, sources)
    else:
        sources, parts = _every_release(origins[0], args, settings)
    moves: list[Moved] = []

    def copy() -> set[str]:
        with showing_progress() as meter:
            transfer = Transfer(sources, destination.store, meter, dry_run=args.dry_run)
            moves.append(transfer.run(parts))
        names = {name_of(part.pin) for part in parts for name_of in (table_name, index_name)}
        return names | set(map(block_name, transfer.indexed_blocks))

    if args.dry_run:
        copy()
    else:
        destination.fill(copy)
    selecting.report_move(args, parts, moves[0], "copied", store=destination.store.location)
    return 0


def _every_release(
    location: str, args: argparse.Namespace, settings: Settings
) -> tuple[Sources, list[Part]]:
    origin = open_destination(location, settings)
    sources = Sources([origin.store], settings, reads_cache=False)
    pins = origin.digests(TABLES)
    if not pins:
        raise InputError(f"{origin.store.location} lists no tables; name a manifest with -m")
    releases = [Pinned(pin, Table(sources.table_bytes(pin, pin))) for pin in pins]
    # No manifest is trusted here, so none needs a signature. This one only names the families.
    named = Manifest(origin.store.location, (), {one.table.name: one.pin for one in releases})
    families = {name for name, _ in selecting.chosen_pins(args, [named])}
    chosen = [release for release in releases if release.table.name in families]
    return sources, select(chosen, selecting.read_filters(args, named.pins))
