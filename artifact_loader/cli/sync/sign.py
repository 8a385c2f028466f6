"""Sign manifests. Each signature goes in MANIFEST.sig, and every export carries it along."""

from __future__ import annotations

import argparse

from artifact_loader.cli.output import UsageError, add_manifests_option, chosen_manifests, report
from artifact_loader.manifest import SIGNATURE_SUFFIX
from artifact_loader.settings import read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifests_option(parser, "a manifest to sign")
    parser.add_argument("--key", required=True, help="an Ed25519 private key in PEM form")


def run(args: argparse.Namespace) -> int:
    from artifact_loader.manifest.signing import sign_manifest

    manifests = chosen_manifests(args, read_settings())
    if any(manifest.is_exported for manifest in manifests):
        raise UsageError("sign the manifest itself, and then export it")
    paths = [manifest.path + SIGNATURE_SUFFIX for manifest in manifests]
    for manifest in manifests:
        signer = sign_manifest(manifest, args.key)
    data = {"signature": paths[0], "signatures": paths, "public_key": signer}
    report(args, data, f"wrote {', '.join(paths)}, signed by {signer}")
    return 0
