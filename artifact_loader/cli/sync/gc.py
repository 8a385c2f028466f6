"""Remove what the given manifests do not pin from the cache or a store, or trim the cache."""

from __future__ import annotations

import argparse
import re

from artifact_loader.cli.output import (
    UsageError,
    add_manifests_option,
    chosen_manifests,
    note,
    report,
)
from artifact_loader.cli.selecting import add_dry_run_option, parse_size, require_families
from artifact_loader.manifest import Manifest
from artifact_loader.settings import Settings, read_settings
from artifact_loader.store.destination import open_destination
from artifact_loader.sync.garbage import Collected, collect, retire
from kernel_meta.formatting import counted, format_size

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}
_MIN_AGE = "1d"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifests_option(parser, "keep all that it pins", greedy=True)
    parser.add_argument(
        "--max-size", type=parse_size, help="remove only until the cache is no larger, oldest first"
    )
    add_dry_run_option(parser)
    group = parser.add_argument_group("retiring releases")
    group.add_argument(
        "--store",
        action="append",
        default=[],
        help="show what would go from this folder, bucket or registry, in place of the cache",
    )
    group.add_argument("--delete", action="store_true", help="do remove it from the store")
    group.add_argument(
        "--min-age",
        metavar="AGE",
        help=f"keep what was written more recently, as 0, 12h or 7d; default {_MIN_AGE}",
    )


def run(args: argparse.Namespace) -> int:
    settings = read_settings()
    if args.store:
        return _retire(args, settings)
    if args.delete or args.min_age:
        raise UsageError("--delete and --min-age are for --store")
    keep = _manifests(args, settings)
    done = collect(settings, keep, args.max_size, args.dry_run)
    if args.max_size is None and not keep:
        note("with neither -m nor --max-size, only abandoned temporary files go")
    elif args.max_size is not None and done.kept_bytes > args.max_size:
        note(f"what is pinned or being written is more than {format_size(args.max_size)}")
    data = {"cache": settings.cache, "dry_run": args.dry_run, **done._asdict()}
    report(args, data, _describe(done, args.dry_run))
    return 0


def _retire(args: argparse.Namespace, settings: Settings) -> int:
    if len(args.store) > 1 or args.max_size is not None or (args.delete and args.dry_run):
        raise UsageError(
            "give one --store, with no --max-size, and not both --delete and --dry-run"
        )
    age = args.min_age or _MIN_AGE
    seconds, store = _seconds(age), open_destination(args.store[0], settings)
    reasons, done = retire(store, lambda: _manifests(args, settings), seconds, args.delete)
    lines = [
        f"{release}: {f'stays ({why})' if why else 'goes'}" for release, why in reasons.items()
    ]
    lines.append(_describe(done, not args.delete))
    if recent := [*reasons.values()].count("recent"):
        lines.append(f"--min-age {age} spares {counted(recent, 'release')}; --min-age 0 would not")
    if done.removed_files and not args.delete:
        lines.append("nothing was removed; add --delete to do so")
    releases = [one._asdict() | {"stays": why or False} for one, why in reasons.items()]
    data = {"store": store.store.location, "dry_run": not args.delete, "releases": releases}
    report(args, data | done._asdict(), "\n".join(lines))
    return 0


def _manifests(args: argparse.Namespace, settings: Settings) -> list[Manifest]:
    return list(map(require_families, chosen_manifests(args, settings, bool(args.store))))


def _seconds(age: str) -> float:
    if not (match := re.fullmatch(r"0|(\d{1,9}(?:\.\d+)?) ?([smhd])", age.strip().lower())):
        raise UsageError(f"{age!r} is not an age such as 0, 30m, 12h or 7d")
    return float(match[1]) * _SECONDS[match[2]] if match[1] else 0


def _describe(done: Collected, dry_run: bool) -> str:
    return (
        f"{'would remove' if dry_run else 'removed'} {done.removed_files} files, "
        f"{format_size(done.removed_bytes)}; {done.kept_files} files stay, "
        f"{format_size(done.kept_bytes)}"
    )
