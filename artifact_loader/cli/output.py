"""What commands share: common options, and reports as text or JSON."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable

from artifact_loader.manifest import Manifest, installed_manifests, read_manifests
from artifact_loader.settings import Settings, read_settings
from kernel_meta.arch import Device, parse_device
from kernel_meta.errors import RequestError

_VARIABLE = "ARTIFACT_LOADER_MANIFESTS"


class UsageError(Exception):
    """The words of a command are wrong; it exits with 2."""


def add_manifest_option(
    parser: argparse.ArgumentParser, help: str = "the manifest with the pins"
) -> None:
    """The command takes one manifest, and finds its path in `args.manifest`."""
    text = f"{help}; by default ${_VARIABLE}"
    parser.add_argument("-m", "--manifest", action="append", default=[], help=text)
    parser.set_defaults(takes_one_manifest=True)


def fill_in_manifest(args: argparse.Namespace) -> None:
    if getattr(args, "takes_one_manifest", False):
        paths = list(dict.fromkeys(args.manifest or read_settings().manifests))
        if len(paths) > 1:
            source = "-m" if args.manifest else _VARIABLE
            raise UsageError(f"{source} names {len(paths)} manifests; give this command one -m")
        if not paths:
            raise UsageError(f"give -m MANIFEST, or set {_VARIABLE}")
        args.manifest = paths[0]


def add_manifests_option(
    parser: argparse.ArgumentParser, help: str = "a manifest or a bundle", greedy: bool = False
) -> None:
    """The command takes many. If `greedy`, one `-m` takes all the words that follow it."""
    parser.add_argument(
        "-m",
        "--manifest",
        dest="manifests",
        metavar="MANIFEST",
        action="extend",
        nargs="+" if greedy else 1,
        default=[],
        help=f"{help}; may be repeated; by default ${_VARIABLE}",
    )
    parser.add_argument(
        "--installed", action="store_true", help="also those that installed libraries declare"
    )


def chosen_manifests(
    args: argparse.Namespace, settings: Settings, required: bool = True
) -> list[Manifest]:
    """Returns each once, in the order given. Their signatures are not checked here."""
    paths = list(args.manifests or settings.manifests)
    if args.installed:
        paths += installed_manifests()
    if required and not paths:
        raise UsageError(f"give -m MANIFEST or --installed, or set {_VARIABLE}")
    found = [manifest for path in paths for manifest in read_manifests(path)]
    return list({(one.real_path, one.name): one for one in found}.values())


def parse_assignments(words: Iterable[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for word in words:
        name, equals, value = (part.strip() for part in word.partition("="))
        if not (name and equals):
            raise UsageError(f"{word!r} is not of the form COLUMN=VALUE")
        if values.setdefault(name, value) != value:
            raise UsageError(f"{name} is given twice, as {values[name]} and as {value}")
    return values


def parse_device_word(word: str) -> Device:
    try:
        return parse_device(word)
    except RequestError as error:
        raise UsageError(str(error)) from None


def report(args: argparse.Namespace, data: object, text: str) -> None:
    if args.json:
        print_json(data)
    else:
        print(text)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def note(message: str) -> None:
    """Progress and remarks go to stderr, so that stdout stays data."""
    print(message, file=sys.stderr, flush=True)
