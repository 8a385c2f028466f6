"""Write one HTML page with a coverage grid for each family and architecture."""

from __future__ import annotations

import argparse
import os

from artifact_loader.cli.output import add_manifest_option, parse_device_word, report
from kernel_meta.formatting import format_size, one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifest_option(parser)
    parser.add_argument("-o", "--output", metavar="FILE", default="kernel-report.html")
    parser.add_argument("--family", action="append", default=[], help="only this one; may repeat")
    parser.add_argument("--arch", action="append", default=[], help="only this device; may repeat")


def run(args: argparse.Namespace) -> int:
    from artifact_loader.files import begins_with, writing_output
    from artifact_loader.registry import Registry
    from kernel_meta.analysis.report import render_report
    from kernel_meta.errors import InputError

    registry = Registry(args.manifest)
    families = [registry[name] for name in args.family or registry if len(registry[name])]
    if not families:
        raise InputError(f"{args.manifest} has no entry to show")
    pinned = [(family.pin, family.resolver) for family in families]
    devices = list(map(parse_device_word, args.arch))
    page = render_report(os.path.basename(args.manifest), pinned, devices)
    is_report = begins_with(rb"<!DOCTYPE html>.*<title>Kernel coverage: ")
    with writing_output(args.output, "a report", is_report) as file:
        size = file.write(page.encode())
    data = {"output": args.output, "families": [family.name for family in families], "bytes": size}
    text = f"{args.output}: {', '.join(data['families'])} ({format_size(size)})"
    report(args, data, one_line(text))
    return 0
