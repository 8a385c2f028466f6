"""What `publish` and `import` share: where the families go, and the report."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from artifact_loader.cli.output import add_manifest_option, note, report
from artifact_loader.manifest import read_manifest
from artifact_loader.transports import locate, without_secrets
from kernel_meta.arch import driver_version_text
from kernel_meta.formatting import format_size
from kernel_meta.model import Draft, Row

if TYPE_CHECKING:
    from artifact_loader.publish.publisher import Published

_ABSENT_SHOWN = 5
_Drivers = dict[str, list[str]]
"""This lists the targets whose builds need each CUDA version."""


def add_publish_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", required=True, help="the store to write to")
    add_manifest_option(parser, help="where to pin; made if missing")
    parser.add_argument(
        "--effort",
        choices=("fast", "default", "max"),
        default="default",
        help="how hard to compress new blocks; the pin is the same",
    )


def report_published(
    results: list[Published],
    args: argparse.Namespace,
    blob_store: str = "",
    built: Iterable[Draft] = (),
) -> int:
    store = without_secrets(locate(args.store))
    listed = set(map(without_secrets, read_manifest(args.manifest).stores))
    for needed in sorted({store, without_secrets(blob_store) or store} - listed):
        note(f"{args.manifest} does not list {needed}; one of its stores must serve these files")
    drivers = {draft.contents.name: _drivers_needed(draft.contents.rows) for draft in built}
    families = [{**one._asdict(), "drivers": drivers.get(one.family, {})} for one in results]
    text = "\n".join(_describe(one, drivers.get(one.family, {})) for one in results)
    report(args, {"store": store, "families": families}, text)
    return 0


def _drivers_needed(rows: Iterable[Row]) -> _Drivers:
    needs: _Drivers = {}
    for version, arch in sorted({(row.min_driver, row.arch) for row in rows if row.min_driver}):
        needs.setdefault(driver_version_text(version), []).append(arch)
    return needs


def _describe(result: Published, drivers: _Drivers) -> str:
    change = "unchanged" if result.previous_pin == result.pin else "pinned"
    lines = [
        f"{result.family}: {change} {result.pin}",
        f"  {result.entries} entries, {result.blobs} blobs, {format_size(result.blob_bytes)} "
        f"packed to {format_size(result.stored_bytes)} ({format_size(result.new_bytes)} new)",
    ]
    for version, targets in drivers.items():
        lines.append(f"  {', '.join(targets)}: needs a driver for CUDA {version} or later")
    if result.absent:
        lines.append(f"  {len(result.absent)} listed files are absent:")
        lines += [f"    {path}" for path in result.absent[:_ABSENT_SHOWN]]
        if len(result.absent) > _ABSENT_SHOWN:
            lines.append("    ... (--json lists all)")
    return "\n".join(lines)
