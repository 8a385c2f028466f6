"""The manifest: the stores to try and a pin for each family. It is the root of trust."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from typing import NamedTuple

from artifact_loader.store.layout import ROOT
from artifact_loader.transports import locate, open_local_store
from artifact_loader.transports.base import Store, StoreFailure
from kernel_meta import limits
from kernel_meta.errors import FormatError, InputError, IntegrityError
from kernel_meta.names import check_family_name, parse_digest
from kernel_meta.userfiles import as_list, check_keys, expect, parse_toml, read_text

FORMAT_VERSION = 1
SIGNATURE_SUFFIX = ".sig"
EXPORTED_NAME = "manifest.toml"
"""Of the manifest in a bundle, an exported folder or a data wheel."""


class Manifest(NamedTuple):
    path: str
    stores: tuple[str, ...]
    """URLs and absolute paths. In the file, a path is relative to the manifest."""
    pins: Mapping[str, str]
    text: str = ""
    """What a signature covers."""
    signatures: str | None = None
    """If they came with it. Otherwise they are in a file beside it."""

    @property
    def is_exported(self) -> bool:
        return self.signatures is not None


def read_manifest(path: str | os.PathLike[str]) -> Manifest:
    """`path` may also be a bundle or an exported folder, which is then the only store."""
    path = os.fspath(path)
    try:
        return parse_manifest(read_text(path), path)
    except InputError:
        if not _is_export(path):
            raise
    return _exported_manifest(path)


def read_signatures(manifest: Manifest) -> str:
    if manifest.signatures is not None:
        return manifest.signatures
    path = manifest.path + SIGNATURE_SUFFIX
    return read_text(path) if os.path.exists(path) else ""


def parse_manifest(text: str, path: str) -> Manifest:
    document = parse_toml(text, path)
    version = expect(document.get("format", FORMAT_VERSION), int, f"{path}: format")
    if version != FORMAT_VERSION:
        raise FormatError(
            f"{path} is in format {version}, and this release reads format {FORMAT_VERSION}; "
            "upgrade artifact-loader"
        )
    check_keys(document, path, optional=("format", "stores", "families"))
    folder = os.path.dirname(os.path.realpath(path))
    stores = tuple(
        locate(expect(store, str, f"{path}: each store"), folder)
        for store in as_list(document.get("stores", []))
    )
    pins = {}
    for name, pin in expect(document.get("families", {}), dict, f"{path}: families").items():
        where = f"{path}: the pin of {name}"
        pins[check_family_name(name)] = parse_digest(expect(pin, str, where), where)
    return Manifest(path, stores, pins, text)


def _is_export(path: str) -> bool:
    from artifact_loader.transports.bundle import is_bundle

    inside = (os.path.join(path, name) for name in (EXPORTED_NAME, ROOT))
    return all(map(os.path.exists, inside)) or is_bundle(path)


def _exported_manifest(path: str) -> Manifest:
    store = open_local_store(locate(path))
    signatures = EXPORTED_NAME + SIGNATURE_SUFFIX
    return parse_manifest(_text_in(store, EXPORTED_NAME), path)._replace(
        stores=(store.location,),
        signatures=_text_in(store, signatures) if store.has(signatures) else "",
    )


def _text_in(store: Store, name: str) -> str:
    try:
        with store.open(name) as source:
            data = source.read(limits.TEXT_FILE_BYTES)
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except StoreFailure as error:
        raise InputError(f"cannot read {name} of {store.location}: {error}") from None
    except (IntegrityError, UnicodeDecodeError) as error:
        raise IntegrityError(f"cannot read {name} of {store.location}: {error}") from None
