"""Serve stores and bundles over HTTP, read-only. Remote ones are fetched through the cache."""

from __future__ import annotations

import argparse
import os
import re
import sys

from artifact_loader.cli.output import UsageError, add_manifests_option, print_json
from artifact_loader.cli.selecting import open_registries
from artifact_loader.settings import read_settings
from artifact_loader.sync.bundles import check_bundle
from artifact_loader.transports import is_url, locate, open_store
from artifact_loader.transports.bundle import BundleStore
from kernel_meta.errors import InputError
from kernel_meta.userfiles import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "stores", nargs="*", metavar="STORE", help="by default the manifests', or else the cache"
    )
    add_manifests_option(parser, "with any, FlashInfer's layout is served too")
    parser.add_argument("--host", default="127.0.0.1", help="the address to bind; default loopback")
    parser.add_argument("--port", type=int, default=8080, help="default 8080; 0 takes a free one")
    parser.add_argument("--token-file", help="demand the bearer token that this file holds")


def run(args: argparse.Namespace) -> int:
    from artifact_loader.sync.service.app import make_app, serve

    if not 0 <= args.port < 65536:
        raise UsageError("--port must be from 0 to 65535")
    for location in map(locate, args.stores):
        if not is_url(location) and not os.path.exists(location):
            raise InputError(f"{location} does not exist")
    settings = read_settings()
    settings = settings._replace(stores=tuple(args.stores) or settings.stores)
    registries = open_registries(args, settings, required=False)
    if registries:
        stores = {store.location: store for one in registries for store in one.stores}
    else:
        opened = (open_store(one, settings) for one in settings.stores or [settings.cache])
        stores = {store.location: store for store in opened}
    for store in stores.values():
        if isinstance(store, BundleStore):
            check_bundle(store)

    def announce(url: str) -> None:
        if args.json:
            print_json({"url": url, "stores": list(stores)})
        else:
            print(f"serving {', '.join(stores)} at {url}")
        sys.stdout.flush()

    token = _token(args.token_file) if args.token_file is not None else None
    serve(
        make_app(list(stores.values()), registries, settings, token), args.host, args.port, announce
    )
    return 0


def _token(path: str) -> str:
    token = read_text(path).strip()
    if not re.fullmatch(r"[!-+\--~]+", token):
        raise InputError(f"{path} must hold one token of printable ASCII, with no space or comma")
    return token
