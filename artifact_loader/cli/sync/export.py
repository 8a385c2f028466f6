"""Write manifests and the chosen kernels as a bundle, folder, wheels, source's tree or SBOM."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from artifact_loader.cli import selecting
from artifact_loader.cli.output import UsageError, add_manifests_option, note, report
from artifact_loader.manifest import is_export, read_manifests
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings, read_settings
from artifact_loader.sync.bundles import read_export
from artifact_loader.sync.exporting import Exporter, check_version
from artifact_loader.sync.meter import showing_progress
from artifact_loader.sync.sbom import write_sbom
from artifact_loader.sync.selection import Filters, Part, blobs_of, by_device, chosen_before, select
from artifact_loader.sync.sources import Sources
from artifact_loader.sync.transfer import Transfer
from artifact_loader.transports import is_url
from artifact_loader.transports.folder import FolderStore
from kernel_meta.errors import InputError
from kernel_meta.formatting import format_size

_FORMAT_OF_OPTION = {
    "max_size": "bundle",
    "unpacked": "folder",
    "name": "wheels",
    "version": "wheels",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifests_option(parser)
    parser.add_argument("output", help="the bundle or SBOM, or the folder of any other format")
    parser.add_argument(
        "--format",
        choices=("bundle", "folder", "wheels", "tree", "flashinfer", "cyclonedx"),
        help="by default a bundle, unless OUTPUT is a folder; flashinfer is the same as tree",
    )
    parser.add_argument(
        "--since",
        action="append",
        default=[],
        metavar="OLD",
        help="leave out what that bundle holds, or that manifest gives; may be repeated",
    )
    parser.add_argument("--max-size", type=selecting.parse_size, help="split a larger bundle")
    parser.add_argument("--unpacked", action="store_true", help="add each blob as a plain file")
    parser.add_argument("--name", help="what the wheels' names start with")
    parser.add_argument("--version", help="of the wheels; by default a hash of their contents")
    selecting.add_filter_options(parser)
    selecting.add_dry_run_option(parser)


def run(args: argparse.Namespace) -> int:
    form, settings = _format(args), read_settings()
    registries = selecting.open_registries(args, settings)
    manifests = [registry.manifest for registry in registries]
    sources = Sources.of(registries, fills_cache=not args.dry_run)
    filters = selecting.read_filters(args, {name for one in manifests for name in one.pins})
    chosen = selecting.chosen_pins(args, manifests)
    # The SBOM of a bundle lists what it holds, which may be less than its manifests pin.
    paths = dict.fromkeys(one.path for one in manifests)
    held = None
    if form == "cyclonedx" and all(map(is_export, paths)):
        held = [part for path in paths for part in read_export(path, settings).parts]
        pins = {part.pin for part in held}
        chosen = {(name, pin): one for (name, pin), one in chosen.items() if pin in pins}
    parts = select(sources.pinned(chosen), filters)
    if held is not None:
        parts = _split(parts, blobs_of(held))[0]
    base, parts = _split(parts, _carried_before(args, registries, settings, filters))

    files: list[str] = []
    with showing_progress() as meter:
        exporter = Exporter(sources, manifests, meter)
        if args.dry_run:
            size = Transfer(sources, FolderStore(os.devnull), dry_run=True).run(parts).bytes
            size += sum(len(sources.packed_table(part)) for part in parts)
        elif form == "bundle":
            files = exporter.bundle(parts, base, args.output, args.max_size)
        elif form == "wheels":
            name = args.name or f"{Path(manifests[0].path).stem}-kernels"
            for device, subset in by_device(parts, filters.devices).items():
                files.append(exporter.wheel(subset, args.output, f"{name}-{device}", args.version))
        elif form == "folder":
            exporter.folder(parts, args.output, args.unpacked)
            there = Sources([FolderStore(args.output)], settings, reads_cache=False)
            if lacking := blobs_of(base) - there.held(base):
                note(f"{args.output} lacks {len(lacking)} blobs of its base; copy it over that one")
        elif form == "cyclonedx":
            write_sbom(parts, args.output)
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
    if is_url(args.output):
        raise UsageError("export writes local files; `mirror` writes to a remote store")
    is_folder = args.unpacked or args.output.endswith("/") or os.path.isdir(args.output)
    form: str = args.format or ("folder" if is_folder else "bundle")
    for option, needed in _FORMAT_OF_OPTION.items():
        if getattr(args, option) and form != needed:
            raise UsageError(f"--{option.replace('_', '-')} is for --format {needed}")
    if form not in ("bundle", "cyclonedx") and os.path.isfile(args.output):
        raise InputError(f"{args.output} is a file, and --format {form} writes a folder")
    if args.max_size == 0:
        raise UsageError("--max-size must be above zero")
    if args.since and form not in ("bundle", "folder"):
        raise UsageError(f"--since is not for --format {form}, which must stand alone")
    if args.dry_run and form == "cyclonedx":
        raise UsageError("--dry-run is not for --format cyclonedx, which moves no blob")
    if args.version:
        check_version(args.version)
    return form


def _split(parts: Sequence[Part], blobs: set[str]) -> tuple[list[Part], list[Part]]:
    """Returns the parts with just those blobs, and the parts without them."""
    return (
        [part._replace(blobs=part.blobs & blobs) for part in parts],
        [part._replace(blobs=part.blobs - blobs) for part in parts],
    )


def _carried_before(
    args: argparse.Namespace, registries: Sequence[Registry], settings: Settings, filters: Filters
) -> set[str]:
    """Returns the blobs that the other side has, by `--since`."""
    # An old release only leaves things out, so it needs no signature.
    settings, carried = settings._replace(trusted_keys=()), set[str]()
    for path in args.since:
        if is_export(path):
            export = read_export(path, settings)
            carried |= blobs_of([*export.parts, *export.base])
            continue
        if args.used:
            note(f"{path} does not say which blobs were used then; give --since the old bundle")
        wanted = selecting.words(args.family)
        for old in read_manifests(path):
            # The old tables may be only where the new release is.
            stores = (*(store for one in registries for store in one.manifest.stores), *old.stores)
            registry = Registry(old._replace(stores=tuple(dict.fromkeys(stores))), settings)
            sources = Sources.of([registry], fills_cache=not args.dry_run)
            names = [name for name in old.pins if name in wanted or not wanted]
            carried |= chosen_before(sources.families(old, names), filters)
    return carried
