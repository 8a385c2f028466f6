"""Sign a manifest. The signature goes in MANIFEST.sig, and every export carries it along."""

from __future__ import annotations

import argparse

from artifact_loader.cli.output import UsageError, add_manifest_option, report
from artifact_loader.manifest import SIGNATURE_SUFFIX, read_manifest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifest_option(parser)
    parser.add_argument("--key", required=True, help="an Ed25519 private key in PEM form")


def run(args: argparse.Namespace) -> int:
    from artifact_loader.manifest.signing import sign_manifest

    manifest = read_manifest(args.manifest)
    if manifest.is_exported:
        raise UsageError("sign the manifest itself, and then export it")
    signer, path = sign_manifest(manifest, args.key), manifest.path + SIGNATURE_SUFFIX
    report(args, {"signature": path, "public_key": signer}, f"wrote {path}, signed by {signer}")
    return 0
