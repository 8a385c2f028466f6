"""Show what changes between two manifests, or in one since a git revision."""

from __future__ import annotations

import argparse

from artifact_loader.cli.output import UsageError, note, print_json
from artifact_loader.cli.reviewing import collecting_rarely


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "manifests", nargs="+", metavar="MANIFEST", help="the old one, then the new"
    )
    parser.add_argument("--rev", help="take the old manifest from this git revision of the new one")
    parser.add_argument("--markdown", action="store_true", help="as the body of a pull request")
    parser.add_argument("--fail-on-breaking", action="store_true", help="exit with 1 if it breaks")


@collecting_rarely()
def run(args: argparse.Namespace) -> int:
    from artifact_loader.manifest import read_manifest
    from artifact_loader.review.comparing import compare_manifests, entries_without_hash
    from artifact_loader.settings import read_settings
    from kernel_meta.analysis.diff import formats
    from kernel_meta.analysis.diff.changes import unseen_text

    if len(args.manifests) != (1 if args.rev else 2):
        raise UsageError("give OLD_MANIFEST NEW_MANIFEST, or one manifest and --rev")
    if args.markdown and args.json:
        raise UsageError("give --markdown or --json, not both")
    new = read_manifest(args.manifests[-1])
    if args.rev:
        from artifact_loader.review.revisions import manifest_at

        old = manifest_at(args.rev, new.path)
    else:
        old = read_manifest(args.manifests[0])
    families = compare_manifests(old, new, read_settings())
    if args.json:
        print_json(formats.as_json(families))
    else:
        print(formats.as_markdown(families) if args.markdown else formats.as_text(families))
    if not families and (count := entries_without_hash(new, read_settings())):
        (note if args.json else print)(f"But {unseen_text(count)}.")
    return int(args.fail_on_breaking and formats.is_breaking(families))
