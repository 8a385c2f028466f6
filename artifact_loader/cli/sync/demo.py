"""Build the starter op, publish it, serve it on loopback, fetch it, verify it and launch it."""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

from artifact_loader.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-torch", action="store_true", help="launch without torch")


def run(args: argparse.Namespace) -> int:
    from artifact_loader.demo import run_demo

    steps: dict[str, object] = {}
    with tempfile.TemporaryDirectory(prefix="artifact-loader-demo-") as folder:
        # An empty cache shows a true first use, and a proxy could not reach our loopback.
        os.environ.update(ARTIFACT_LOADER_CACHE=f"{folder}/cache", no_proxy="127.0.0.1")
        for step in run_demo(Path(folder), use_torch=not args.no_torch):
            steps[step.name] = step.facts
            if not args.json:
                print(f"{step.name:<8} {step.text}", flush=True)
    if args.json:
        print_json(steps)
    return 0
