"""Make an Ed25519 key for signing manifests."""

from __future__ import annotations

import argparse

from artifact_loader.cli.output import note, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("key", metavar="KEY", help="for the private key; KEY.pub gets the public")


def run(args: argparse.Namespace) -> int:
    from artifact_loader.manifest.signing import create_key

    public_key = create_key(args.key)
    note(f"keep {args.key} secret; set ARTIFACT_LOADER_TRUSTED_KEYS to {args.key}.pub, or to:")
    report(args, {"public_key": public_key}, public_key)
    return 0
