"""Hash everything that a manifest pins, with no network, and name what is missing or corrupt."""

from __future__ import annotations

import argparse

from artifact_loader.cli import selecting
from artifact_loader.cli.output import add_manifest_option, report
from artifact_loader.cli.progress import showing_progress
from artifact_loader.registry import Registry
from artifact_loader.store.layout import table_name
from artifact_loader.sync.audit import Flaw, audit, open_held_stores
from artifact_loader.sync.bundles import check_bundle
from artifact_loader.sync.selection import blobs_of, select
from artifact_loader.sync.sources import Sources
from artifact_loader.transports.bundle import BundleStore
from kernel_meta.errors import IntegrityError, StoreUnavailable
from kernel_meta.formatting import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifest_option(parser)
    parser.add_argument(
        "--store",
        action="append",
        default=[],
        help="prove this store or bundle, in place of the cache, local stores and data wheels",
    )
    parser.add_argument("--cache", action="store_true", help="prove the cache alone")
    selecting.add_filter_options(parser)


def run(args: argparse.Namespace) -> int:
    registry = Registry(args.manifest)
    stores = open_held_stores(args.store + [registry.settings.cache] * args.cache, registry)
    sources = Sources(stores, registry.settings, reads_cache=False)
    filters = selecting.read_filters(args, registry)
    flaws, families = [], []
    for bundle in (store for store in stores if isinstance(store, BundleStore)):
        try:
            check_bundle(bundle)
        except IntegrityError as error:
            flaws.append(Flaw("corrupt", bundle.location, str(error)))
    for name in selecting.chosen_families(args, registry):
        try:
            families += sources.families(registry.manifest, [name])
        except (StoreUnavailable, IntegrityError) as error:
            item = table_name(registry[name].pin)
            is_corrupt = isinstance(error, IntegrityError)
            flaws.append(Flaw("corrupt" if is_corrupt else "missing", item, str(error)))
    # Without every table, a filter that matches nothing need not be a mistake.
    parts = select(families, filters, strict=not flaws)
    with showing_progress() as meter:
        found = audit(parts, stores, meter=meter)
    flaws += found.flaws

    count = len(blobs_of(parts))
    lines = [
        *map(str, flaws),
        *(f"{counted(n, 'blob')} in {store}" for store, n in found.held.items() if n),
    ]
    lines.append(f"{len(found.proven)} of {count} blobs are intact")
    if flaws:
        lines.append(f"{counted(len(flaws), 'flaw')}; `pull` or `import` repairs a cache")
    if any(flaw.problem == "missing" for flaw in flaws):
        lines.append("if only a subset was pulled or exported, give the same filters here")
    data = {
        "ok": not flaws,
        "blobs": count,
        "intact": len(found.proven),
        "stores": found.held,
        "families": selecting.summarize(parts),
        "flaws": [flaw._asdict() for flaw in flaws],
    }
    report(args, data, "\n".join(lines))
    return 1 if flaws else 0
