"""Publish the kernels of a FlashInfer, TensorRT-LLM or aiter wheel, folder, server or table."""

from __future__ import annotations

import argparse
import os
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from artifact_loader.cli.output import UsageError, note, parse_assignments
from artifact_loader.cli.publishing import add_publish_options, report_published
from artifact_loader.manifest import read_manifest
from artifact_loader.settings import Settings, read_settings
from artifact_loader.transports import is_url, locate, without_secrets
from kernel_meta.formatting import one_line

if TYPE_CHECKING:
    from kernel_meta.importers.flashinfer.pins import Pins

_REQUIREMENT = r"[A-Za-z0-9][\w.-]*\s*([=<>~!]=?[\w.+*,=<>~! ]+)?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        nargs="?",
        help="a wheel, a folder, one header or CSV table, the URL of a FlashInfer repository, "
        "or NAME==VERSION for pip to download",
    )
    add_publish_options(parser)
    parser.add_argument(
        "--flashinfer",
        "--artifacts",
        metavar="RELEASE",
        help="take only what this FlashInfer pins: installed, latest, a version, a wheel, a folder "
        "or an artifacts.py. It is parsed, never run. SOURCE defaults to its repository",
    )
    parser.add_argument("--index-url", metavar="URL", help="the package index that has SOURCE")
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out, and record, the rows at this TABLE:LINE or with this symbol or file",
    )
    parser.add_argument(
        "--provenance",
        action="append",
        default=[],
        metavar="KEY=TEXT",
        help="record a package, version, repository, commit or license",
    )
    parser.add_argument("--family", action="append", default=[], help="only this one; may repeat")
    parser.add_argument("--prefix", default="", help="put before the name of each family")
    binaries = parser.add_mutually_exclusive_group()
    binaries.add_argument(
        "--in-place",
        action="store_true",
        help="store only the tables; the FlashInfer folder or server goes on serving its files",
    )
    binaries.add_argument(
        "--table-only",
        action="store_true",
        help="read no binary: enough for query, check and diff, but not for loading",
    )


def run(args: argparse.Namespace) -> int:
    from artifact_loader.flashinfer.download import find_pins
    from artifact_loader.manifest.writer import check_editable, write_pins
    from artifact_loader.publish.publisher import publish
    from artifact_loader.review.bumping import find_dropped
    from kernel_meta.importers.sources import import_families

    def tell(message: str) -> None:
        note(one_line(message))

    settings, provenance = read_settings(), _given_provenance(args)
    check_editable(args.manifest)
    old = read_manifest(args.manifest) if os.path.exists(args.manifest) else None
    pins = find_pins(args.flashinfer, settings) if args.flashinfer else None
    tree, mirror = _open_source(args, pins, settings)
    with tree as path:
        drafts = list(
            import_families(
                path,
                pins=pins,
                families=args.family,
                prefix=args.prefix,
                table_only=args.table_only,
                exclude=args.exclude,
                provenance=provenance,
                note=tell,
                summary=tell,
            )
        )
        # An op needs one host module, so each has a block to itself.
        alone = {row.sha256: row.sha256 for one in drafts for row in one.contents.rows if row.host}
        results = publish(
            drafts, args.store, args.manifest, args.effort, mirror, group=lambda s: alone.get(s, "")
        )
    if old and not args.family:
        new = {result.family: result.pin for result in results}
        dropped, remarks = find_dropped(old, new, [args.store], settings)
        write_pins(args.manifest, dict.fromkeys(dropped))
        for remark in remarks:
            tell(remark)
    return report_published(results, args, mirror)


def _open_source(
    args: argparse.Namespace, pins: Pins | None, settings: Settings
) -> tuple[AbstractContextManager[Path], str]:
    """Returns the tree, and the store that goes on serving its files if there is one."""
    from artifact_loader.flashinfer.download import downloaded, downloaded_wheel
    from kernel_meta.importers.flashinfer import find_root

    source = args.source
    if not source and pins and args.index_url and "version" in pins.provenance:
        source = f"flashinfer-cubin=={pins.provenance['version']}"
    elif not source and pins and not args.index_url:
        source = os.environ.get("FLASHINFER_CUBINS_REPOSITORY", "").strip() or pins.repository
    if not source:
        raise UsageError("give SOURCE, or --flashinfer with a release that names its repository")
    if args.index_url or ("==" in source and not is_url(source) and not os.path.exists(source)):
        if args.in_place or not re.fullmatch(_REQUIREMENT, source):
            raise UsageError("an index takes a SOURCE such as NAME==VERSION, and no --in-place")
        return downloaded_wheel(source, args.index_url, settings), ""
    source = locate(source)
    if not is_url(source):
        mirror = f"flashinfer+{find_root(Path(source)).as_uri()}" if args.in_place else ""
        return nullcontext(Path(source)), mirror
    if pins is None:
        raise UsageError("a server's files are known only from their pins; give --flashinfer")
    note(f"downloading from {without_secrets(source)}")
    tree = downloaded(source, pins, settings, args.family, args.table_only)
    return tree, f"flashinfer+{source}" * args.in_place


def _given_provenance(args: argparse.Namespace) -> dict[str, str]:
    from kernel_meta.importers.provenance import KEYS

    given = parse_assignments(args.provenance)
    if given.keys() - KEYS:
        raise UsageError(f"--provenance takes the keys {', '.join(KEYS)}")
    return {key: without_secrets(text) for key, text in given.items()}
