"""Run a command, and publish and pin the Triton kernels and FlashInfer modules that it uses.

The command follows `--`. With none, only what --used and --arch ask for is built, on any machine.
"""

from __future__ import annotations

import argparse
import sys

from artifact_loader.cli.output import UsageError, note, parse_device_word, report
from artifact_loader.cli.publishing import add_publish_options, report_published
from kernel_meta.arch import parse_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_publish_options(parser)
    parser.add_argument(
        "--arch",
        action="append",
        default=[],
        help="also build the recorded kernels for this device; may repeat",
    )
    parser.add_argument(
        "--used",
        action="append",
        default=[],
        metavar="LOG",
        help="also build the misses in this usage log, which holds source code; may repeat",
    )
    parser.add_argument(
        "--replace",
        action="store_true",
        help="start each family that this run records afresh, in place of adding to it",
    )
    parser.add_argument("command", nargs="*", metavar="COMMAND")


def run(args: argparse.Namespace) -> int:
    from artifact_loader.libraries.recording import record
    from artifact_loader.settings import read_settings

    if not (args.command or args.used or args.arch):
        raise UsageError("give a command after --, or --used, or --arch")
    if args.replace and not args.command:
        raise UsageError("--replace needs a command")
    devices = [parse_device_word(word).arch for word in args.arch]
    if amd := [device for device in devices if parse_target(device).is_amd]:
        raise UsageError(f"recorded kernels are built for NVIDIA GPUs, and not for {amd[0]}")
    published, warnings = record(
        args.command,
        args.store,
        args.manifest,
        read_settings(),
        usage_logs=args.used,
        devices=devices,
        replace=args.replace,
        effort=args.effort,
        output=sys.stderr.fileno() if args.json else None,
    )
    for warning in warnings:
        note(warning)
    if published:
        return report_published(published, args)
    report(args, {"families": []}, f"nothing new was recorded, so {args.manifest} is unchanged")
    return 0
