"""Write a manifest and the chosen kernels as a bundle, a folder, data wheels or a source's tree."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from artifact_loader.cli import selecting
from artifact_loader.cli.output import UsageError, add_manifest_option, report
from artifact_loader.cli.progress import showing_progress
from artifact_loader.manifest import read_manifest
from artifact_loader.registry import Registry
from artifact_loader.store.layout import table_name
from artifact_loader.sync.exporting import Exporter
from artifact_loader.sync.selection import Filters, Part, by_device, select, without_older
from artifact_loader.sync.sources import Sources
from artifact_loader.sync.transfer import Transfer
from artifact_loader.sync.wheels import check_version
from artifact_loader.transports.folder import FolderStore
from kernel_meta.formatting import format_size

_FORMAT_OF_OPTION = {
    "max_size": "bundle",
    "unpacked": "folder",
    "name": "wheels",
    "version": "wheels",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifest_option(parser)
    parser.add_argument("output", help="the bundle, or the folder of any other format")
    parser.add_argument(
        "--format",
        choices=("bundle", "folder", "wheels", "flashinfer"),
        help="by default a bundle, unless OUTPUT is a folder",
    )
    parser.add_argument("--since", metavar="OLD_MANIFEST", help="leave out what that one gives")
    parser.add_argument("--max-size", type=selecting.parse_size, help="split a larger bundle")
    parser.add_argument("--unpacked", action="store_true", help="add each blob as a plain file")
    parser.add_argument("--name", help="what the wheels' names start with")
    parser.add_argument("--version", help="of the wheels; by default a hash of their contents")
    selecting.add_filter_options(parser)
    selecting.add_dry_run_option(parser)


def run(args: argparse.Namespace) -> int:
    form = _format(args)
    registry = Registry(args.manifest)
    sources = Sources(registry.stores, registry.settings, fills_cache=not args.dry_run)
    filters, names = (
        selecting.read_filters(args, registry),
        selecting.chosen_families(args, registry),
    )
    parts = select(sources.families(registry.manifest, names), filters)
    if args.since:
        parts = _new_since(args, registry, parts, filters)
    files: list[str] = []
    with showing_progress() as meter:
        exporter = Exporter(sources, registry.manifest, meter)
        if args.dry_run:
            size = Transfer(sources, FolderStore(os.devnull), dry_run=True).run(parts).bytes
            size += sum(len(sources.packed_table(part)) for part in parts)
        elif form == "bundle":
            files = exporter.bundle(parts, args.output, args.max_size)
        elif form == "wheels":
            name = args.name or f"{Path(args.manifest).stem}-kernels"
            for device, subset in by_device(parts, filters.devices).items():
                files.append(exporter.wheel(subset, args.output, f"{name}-{device}", args.version))
        elif form == "folder":
            exporter.folder(parts, args.output, args.unpacked)
        else:
            parts = exporter.tree(parts, args.output)

    sizes = {path: os.path.getsize(path) for path in files}
    lines = [f"wrote {path}, {format_size(size)}" for path, size in sizes.items()]
    families = selecting.summarize(parts)
    data = {"format": form, "dry_run": args.dry_run, "families": families, "files": sizes}
    if args.dry_run:
        data["bytes"], lines = size, [f"would take at most about {format_size(size)}, packed"]
    report(args, data, selecting.describe(families, *lines or [f"wrote {args.output}"]))
    return 0


def _format(args: argparse.Namespace) -> str:
    is_folder = args.unpacked or args.output.endswith("/") or os.path.isdir(args.output)
    form: str = args.format or ("folder" if is_folder else "bundle")
    for option, needed in _FORMAT_OF_OPTION.items():
        if getattr(args, option) and form != needed:
            raise UsageError(f"--{option.replace('_', '-')} is for --format {needed}")
    if args.max_size == 0:
        raise UsageError("--max-size must be above zero")
    if args.since and form in ("wheels", "flashinfer"):
        raise UsageError(f"--since is not for --format {form}, which must stand alone")
    if args.version:
        check_version(args.version)
    return form


def _new_since(
    args: argparse.Namespace, registry: Registry, parts: Sequence[Part], filters: Filters
) -> list[Part]:
    # It only leaves things out, so it needs no signature.
    settings = registry.settings._replace(trusted_keys=())
    old = Registry(read_manifest(args.since), settings)
    stores = {store.location: store for store in [*registry.stores, *old.stores]}
    sources = Sources(list(stores.values()), settings, fills_cache=not args.dry_run)
    chosen = {part.table.name for part in parts}
    names = [name for name in old if name in chosen or not args.family]
    if old.manifest.is_exported:  # A bundle of some families has no table of the others.
        names = [name for name in names if old.stores[0].has(table_name(old[name].pin))]
    return without_older(parts, sources.families(old.manifest, names), filters)
