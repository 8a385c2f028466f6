"""What `check`, `diff` and `bump` share."""

from __future__ import annotations

import argparse
import atexit
import gc
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from artifact_loader.cli.output import UsageError, add_manifest_option

if TYPE_CHECKING:
    from kernel_meta.analysis.presence import Requirement


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """A review keeps most of what it makes, so looking for cycles every 700 objects is wasted."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # Python's exit would search all of it several times more.
    try:
        yield
    finally:
        gc.set_threshold(*usual)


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
