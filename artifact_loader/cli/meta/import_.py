"""Publish the kernels of a FlashInfer, TensorRT-LLM or aiter wheel, folder, server or table."""

from __future__ import annotations

import argparse
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from artifact_loader.cli.output import UsageError, note
from artifact_loader.cli.publishing import add_publish_options, publish_and_report
from artifact_loader.settings import read_settings
from artifact_loader.transports import is_url, locate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a wheel, a folder, one header or CSV table, or the URL of a FlashInfer repository",
    )
    add_publish_options(parser)
    parser.add_argument(
        "--artifacts",
        metavar="artifacts.py",
        help="take only what this FlashInfer file pins; it is parsed, never run",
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
    from artifact_loader.flashinfer.download import downloaded
    from kernel_meta.importers.flashinfer import find_root
    from kernel_meta.importers.flashinfer.pins import load_pins
    from kernel_meta.importers.sources import import_families

    source = locate(args.source)
    pins = load_pins(args.artifacts) if args.artifacts else None
    tree: AbstractContextManager[Path] = nullcontext(Path(source))
    if is_url(source):
        if pins is None:
            raise UsageError("a server's files are known only from their pins; give --artifacts")
        tree = downloaded(source, pins, read_settings(), args.family, args.table_only)
    mirror = ""
    if args.in_place:
        mirror = f"flashinfer+{source if is_url(source) else find_root(Path(source)).as_uri()}"
    with tree as path:
        drafts = import_families(
            path,
            pins=pins,
            families=args.family,
            prefix=args.prefix,
            table_only=args.table_only,
            note=note,
        )
        return publish_and_report(drafts, args, blob_store=mirror)
