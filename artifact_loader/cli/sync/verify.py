"""Hash everything that manifests pin, with no network, and name what is missing or corrupt."""

from __future__ import annotations

import argparse
from collections import Counter

from artifact_loader.cli import selecting
from artifact_loader.cli.output import add_manifests_option, report
from artifact_loader.settings import read_settings
from artifact_loader.store.layout import table_name
from artifact_loader.sync.audit import Flaw, audit
from artifact_loader.sync.bundles import check_bundle
from artifact_loader.sync.meter import showing_progress
from artifact_loader.sync.selection import blobs_of
from artifact_loader.transports.bundle import BundleStore
from kernel_meta.errors import IntegrityError
from kernel_meta.formatting import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifests_option(parser)
    parser.add_argument(
        "--store",
        action="append",
        default=[],
        help="prove this store or bundle, in place of the cache, local stores and data wheels",
    )
    parser.add_argument("--cache", action="store_true", help="prove the cache alone")
    selecting.add_filter_options(parser)


def run(args: argparse.Namespace) -> int:
    settings = read_settings()
    registries = selecting.open_registries(args, settings)
    groups = selecting.choose_held(args, registries, args.store + [settings.cache] * args.cache)
    flaws, unproven, held = list[Flaw](), set[str](), Counter[str]()
    for sources, parts, failures in groups:
        stores = [*sources.local, *sources.remote]
        for bundle in (store for store in stores if isinstance(store, BundleStore)):
            try:
                check_bundle(bundle)
            except IntegrityError as error:
                flaws.append(Flaw("corrupt", bundle.location, str(error)))
        for (_, pin), failure in failures.items():
            is_corrupt = isinstance(failure, IntegrityError)
            flaws.append(
                Flaw("corrupt" if is_corrupt else "missing", table_name(pin), str(failure))
            )
        with showing_progress() as meter:
            found = audit(parts, stores, meter=meter)
        flaws += found.flaws
        unproven |= blobs_of(parts) - found.proven
        held.update(found.held)
    flaws = list(dict.fromkeys(flaws))
    parts = list({part.pin: part for group in groups for part in group.parts}.values())

    count = len(blobs_of(parts))
    lines = [
        *map(str, flaws),
        *(f"{counted(n, 'blob')} in {store}" for store, n in held.items() if n),
    ]
    lines.append(f"{count - len(unproven)} of {count} blobs are intact")
    if flaws:
        lines.append(f"{counted(len(flaws), 'flaw')}; `pull` or `import` repairs a cache")
    if any(flaw.problem == "missing" for flaw in flaws):
        lines.append("if only a subset was pulled or exported, give the same filters here")
    data = {
        "ok": not flaws,
        "blobs": count,
        "intact": count - len(unproven),
        "stores": held,
        "families": selecting.summarize(parts),
        "flaws": [flaw._asdict() for flaw in flaws],
    }
    report(args, data, "\n".join(lines))
    return 1 if flaws else 0
