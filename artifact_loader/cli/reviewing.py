"""What `check` and `bump` share: the requirements, and how findings are judged and shown."""

from __future__ import annotations

import argparse
import glob
import os
from typing import TYPE_CHECKING

from artifact_loader.cli.output import UsageError, add_manifest_option

if TYPE_CHECKING:
    from kernel_meta.analysis.presence import Requirement


def add_check_options(parser: argparse.ArgumentParser) -> None:
    add_manifest_option(parser)
    parser.add_argument(
        "requirements",
        nargs="*",
        metavar="REQUIREMENTS.toml",
        help="the default is those beside the manifest",
    )
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument("--github", action="store_true", help="also print GitHub annotations")


def chosen_requirements(args: argparse.Namespace) -> list[Requirement]:
    from kernel_meta.analysis.presence import read_requirements

    if args.github and args.json:
        raise UsageError("--github and --json both need stdout; give one")
    return read_requirements(*args.requirements or _beside(args.manifest))


def _beside(manifest_path: str) -> list[str]:
    """`NAME.requirements.toml` and `NAME.*.requirements.toml`, or else `requirements.toml`."""
    stem = glob.escape(os.path.splitext(manifest_path)[0])
    named = glob.glob(f"{stem}.requirements.toml") + glob.glob(f"{stem}.*.requirements.toml")
    plain = os.path.join(os.path.dirname(manifest_path), "requirements.toml")
    return sorted(named) or glob.glob(glob.escape(plain))
