"""Move pins to newly published tables, once the stores hold them and the requirements pass."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from artifact_loader.cli.output import UsageError, parse_assignments, report
from artifact_loader.cli.reviewing import add_check_options, chosen_requirements
from artifact_loader.files import begins_with

if TYPE_CHECKING:
    from artifact_loader.registry import Registry

_TITLE = rb"(\[breaking\] )?Update [^\n]*\n\Z"
_BODY = rb"(\*\*This update is breaking|Nothing here is breaking)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_check_options(parser)
    parser.add_argument("--to", metavar="MANIFEST", help="take the pins of this manifest")
    parser.add_argument("--pin", action="append", default=[], metavar="FAMILY=SHA256")
    parser.add_argument("--remove", action="append", default=[], metavar="FAMILY", help="unpin it")
    parser.add_argument(
        "--store", action="append", default=[], help="prove this store in place of the manifest's"
    )
    parser.add_argument("--artifacts", metavar="artifacts.py", help="move FlashInfer's pins too")
    parser.add_argument("--title-file", metavar="FILE", help="for the pull request's title")
    parser.add_argument("--body-file", metavar="FILE", help="for the pull request's body")
    parser.add_argument("--fail-on-breaking", action="store_true", help="refuse a breaking update")
    parser.add_argument("--dry-run", action="store_true", help="prove and report, but edit nothing")


def run(args: argparse.Namespace) -> int:
    from artifact_loader.registry import Registry
    from artifact_loader.review.bumping import Output, apply, propose
    from kernel_meta.analysis.diff import formats as diffs
    from kernel_meta.analysis.presence import formats as checks

    if not (args.to or args.pin or args.remove):
        raise UsageError("give --to MANIFEST, --pin FAMILY=SHA256 or --remove FAMILY")
    requirements = chosen_requirements(args)
    registry = Registry(args.manifest)
    pins, notes = _wanted_pins(args, registry)
    proposal = propose(registry, pins, requirements, args.store, args.artifacts, args.strict, notes)
    if proposal is None:
        report(args, {"changed": False, "passed": True}, f"{args.manifest} has these pins already")
        return 0
    refused = args.fail_on_breaking and diffs.is_breaking(proposal.families)
    passed = proposal.result.passed and not refused
    changed = passed and not args.dry_run
    title, body = proposal.title, proposal.body
    if changed:
        texts = {
            args.title_file: Output(f"{title}\n".encode(), "a title", begins_with(_TITLE)),
            args.body_file: Output(body.encode(), "a pull request's body", begins_with(_BODY)),
        }
        files = {path: output for path, output in texts.items() if path}
        apply(args.manifest, proposal.pins, {**proposal.files, **files})
    lines = [
        *(checks.as_annotations(proposal.result, args.manifest) if args.github else ()),
        diffs.as_text(proposal.families),
        *proposal.remarks,
        checks.as_text(proposal.result),
        f"{args.manifest}: {title}"
        if changed
        else f"{args.manifest} was left as it was{', since the update is breaking' * refused}",
    ]
    data = {"changed": changed, "passed": passed, "title": title, "body": body}
    if args.json:
        data |= {"check": checks.as_json(proposal.result), "diff": diffs.as_json(proposal.families)}
    report(args, data, "\n".join(lines))
    return 0 if passed else 1


def _wanted_pins(
    args: argparse.Namespace, registry: Registry
) -> tuple[dict[str, str | None], list[str]]:
    """Returns the pins, with None for a family to remove, and remarks on those left behind."""
    from artifact_loader.manifest import read_manifest
    from artifact_loader.review.bumping import find_dropped
    from kernel_meta.names import check_family_name, parse_digest

    pins: dict[str, str | None] = {}
    remarks: list[str] = []
    if args.to:
        new = read_manifest(args.to).pins
        dropped, remarks = find_dropped(registry.manifest, new, args.store, registry.settings)
        pins = {**new, **dict.fromkeys(dropped)}
    for name, pin in parse_assignments(args.pin).items():
        pins[check_family_name(name)] = parse_digest(pin, f"--pin {name}")
    return pins | {registry[name].name: None for name in args.remove}, remarks
