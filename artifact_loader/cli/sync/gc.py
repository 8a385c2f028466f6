"""Remove from the cache what the given manifests do not pin, or trim it to a size."""

from __future__ import annotations

import argparse

from artifact_loader.cli.output import note, report
from artifact_loader.cli.selecting import add_dry_run_option, parse_size, require_families
from artifact_loader.manifest import read_manifest
from artifact_loader.settings import read_settings
from artifact_loader.sync.garbage import collect
from kernel_meta.formatting import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--manifest", action="extend", nargs="+", default=[], help="keep all that it pins"
    )
    parser.add_argument(
        "--max-size", type=parse_size, help="remove only until the cache is no larger, oldest first"
    )
    add_dry_run_option(parser)


def run(args: argparse.Namespace) -> int:
    settings = read_settings()
    keep = [require_families(read_manifest(path)) for path in args.manifest]
    done = collect(settings, keep, args.max_size, args.dry_run)
    if args.max_size is None and not args.manifest:
        note("with neither -m nor --max-size, only abandoned temporary files go")
    elif args.max_size is not None and done.kept_bytes > args.max_size:
        note(f"what is pinned or being written is more than {format_size(args.max_size)}")
    text = (
        f"{'would remove' if args.dry_run else 'removed'} {done.removed_files} files, "
        f"{format_size(done.removed_bytes)}; {done.kept_files} files stay, "
        f"{format_size(done.kept_bytes)}"
    )
    report(args, {"cache": settings.cache, "dry_run": args.dry_run, **done._asdict()}, text)
    return 0
