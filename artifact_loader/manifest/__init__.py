"""The manifest: the stores to try and a pin for each family. It is the root of trust.

An export of several manifests holds them as a *set*: one file that quotes the text and the
signatures of each.
"""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, NamedTuple

from artifact_loader.files import begins_with
from artifact_loader.store.layout import ROOT
from artifact_loader.transports import is_url, locate, open_local_store, without_secrets
from artifact_loader.transports.base import Store, StoreFailure
from kernel_meta import limits
from kernel_meta.errors import ArtifactError, FormatError, InputError, IntegrityError
from kernel_meta.names import check_family_name, parse_digest
from kernel_meta.userfiles import as_list, parse_record, parse_toml, parse_value, read_text

FORMAT_VERSION = 1
SET_FORMAT_VERSION = 2
SIGNATURE_SUFFIX = ".sig"
SIGNATURE_FILE = "a signature", begins_with(rb"(?i)(\xef\xbb\xbf)?\s*ed25519:")
"""`writing_output` knows one by these arguments."""
EXPORTED_NAME = "manifest.toml"
"""The manifest has this name in a bundle, an exported folder or a data wheel."""
_ENTRY_POINTS = "artifact_loader.manifests"


class Manifest(NamedTuple):
    path: str
    stores: tuple[str, ...]
    """These are URLs and absolute paths. In the file, a path is relative to the manifest."""
    pins: Mapping[str, str]
    text: str = ""
    """A signature covers this text."""
    signatures: str = ""
    """They are read with the manifest, so that they go wherever it is copied or pickled to."""
    is_exported: bool = False
    """One that came from an export or a set cannot be edited or signed."""
    name: str = ""
    """It had this file name before it went into a set."""
    members: tuple[Manifest, ...] = ()
    """If it stands for a set as a whole, these are the manifests that its pins come from."""
    real_path: str = ""

    def __repr__(self) -> str:
        return f"Manifest({self.path!r}, pins={self.pins!r})"  # Stores and text may hold secrets.

    def __reduce__(self) -> tuple[Any, ...]:
        """Credentials stay out of a pickle. Its reader takes them from the file, if it can."""
        bare = self._replace(
            stores=tuple(map(without_secrets, self.stores)),
            text="" if secret_stores(self.text) else self.text,
        )
        if bare == self:
            return Manifest, tuple(self)
        return _with_secrets_again, (bare,)

    def __deepcopy__(self, memo: object) -> Manifest:
        return self


def secret_stores(text: str) -> list[str]:
    """Names the stores in a manifest's text that hold credentials, and leaves those out."""
    stores = as_list(parse_toml(text, "a manifest").get("stores", []))
    return [without_secrets(store) for store in stores if without_secrets(store) != store]


def _with_secrets_again(bare: Manifest) -> Manifest:
    with suppress(ArtifactError):
        found = read_manifest(bare.real_path)
        if tuple(map(without_secrets, found.stores)) == bare.stores:
            text = found.text if found.pins == bare.pins else ""
            return bare._replace(stores=found.stores, text=bare.text or text)
    return bare


class _Document(NamedTuple):
    format: int = FORMAT_VERSION
    stores: tuple[str, ...] = ()
    families: Mapping[str, str] = MappingProxyType({})


class _Member(NamedTuple):
    name: str
    text: str
    signatures: str


class _Set(NamedTuple):
    format: int
    manifests: list[_Member]


def read_manifests(path: str | os.PathLike[str]) -> list[Manifest]:
    """Reads all that a file, bundle or exported folder holds. An export is their only store."""
    if is_url(path := os.fspath(path)):
        raise InputError(f"{without_secrets(path)} is a URL; a manifest must be a local file")
    try:
        text = read_text(path)
        return parse_manifests(text, path, _signatures_beside(path))
    except InputError:
        if not is_export(path):
            raise
    store, beside = open_local_store(locate(path)), EXPORTED_NAME + SIGNATURE_SUFFIX
    text = _text_in(store, EXPORTED_NAME)
    found = parse_manifests(text, path, _text_in(store, beside) if store.has(beside) else "")
    return [one._replace(stores=(store.location,), is_exported=True) for one in found]


def read_manifest(path: str | os.PathLike[str]) -> Manifest:
    """A set reads as one manifest with the families of all."""
    return _joined(read_manifests(path))


def parse_manifest(text: str, path: str) -> Manifest:
    return _joined(parse_manifests(text, path))


def parse_manifests(text: str, path: str, signatures: str = "") -> list[Manifest]:
    document = parse_toml(text, path)
    if document.get("format") != SET_FORMAT_VERSION or "manifests" not in document:
        return [_manifest(document, text, path)._replace(signatures=signatures)]
    members = [
        _manifest(parse_toml(one.text, f"{one.name} in {path}"), one.text, path)._replace(
            signatures=one.signatures, is_exported=True, name=one.name
        )
        for one in parse_record(_Set, document, path).manifests
    ]
    if not members:
        raise InputError(f"{path} is a set of no manifests")
    return members


def _manifest(document: Mapping[str, Any], text: str, path: str) -> Manifest:
    version = parse_value(int, document.get("format", FORMAT_VERSION), f"{path}: format")
    if version != FORMAT_VERSION:
        raise FormatError(
            f"{path} is in format {version}, and this release reads format {FORMAT_VERSION} and "
            "sets of such manifests; upgrade artifact-loader"
        )
    record, real_path = parse_record(_Document, document, path), os.path.realpath(path)
    stores = tuple(locate(store, os.path.dirname(real_path)) for store in record.stores)
    pins = {
        check_family_name(name): parse_digest(pin, f"{path}: the pin of {name}")
        for name, pin in record.families.items()
    }
    return Manifest(path, stores, pins, text, real_path=real_path)


def _joined(members: list[Manifest]) -> Manifest:
    if len(members) == 1:
        return members[0]
    pinned_by: dict[str, Manifest] = {}
    for one in members:
        for family, pin in one.pins.items():
            if (first := pinned_by.setdefault(family, one)).pins[family] != pin:
                raise InputError(
                    f"{one.path} holds two releases of {family}, in {first.name} and {one.name}; "
                    "name one of those, which `artifact-sync import --save-manifest DIR/` writes"
                )
    stores = tuple(dict.fromkeys(store for one in members for store in one.stores))
    pins = {family: one.pins[family] for family, one in pinned_by.items()}
    return members[0]._replace(stores=stores, pins=pins, text="", members=tuple(members))


def _signatures_beside(path: str) -> str:
    """A manifest that is a link may have them beside the link, or beside its target."""
    texts = []
    for name in [path, os.path.realpath(path)] if os.path.islink(path) else [path]:
        with suppress(InputError):
            texts.append(read_text(name + SIGNATURE_SUFFIX))
    return "\n".join(texts)


def is_export(path: str) -> bool:
    """Says whether it is a bundle or an exported folder."""
    from artifact_loader.transports.bundle import is_bundle

    inside = (os.path.join(path, name) for name in (EXPORTED_NAME, ROOT))
    return all(map(os.path.exists, inside)) or is_bundle(path)


def _text_in(store: Store, name: str) -> str:
    try:
        with store.open(name) as source:
            data = source.read(limits.TEXT_FILE_BYTES)
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except StoreFailure as error:
        raise InputError(f"cannot read {name} of {store.location}: {error}") from None
    except (IntegrityError, UnicodeDecodeError) as error:
        raise IntegrityError(f"cannot read {name} of {store.location}: {error}") from None


def installed_manifests() -> list[str]:
    """Libraries declare these as PACKAGE:FILE. No library is imported, as that is slow."""
    from importlib.metadata import entry_points
    from importlib.util import find_spec

    paths = []
    for point in sorted(
        entry_points(group=_ENTRY_POINTS), key=lambda point: (point.name, point.value)
    ):
        package, _, name = (part.strip() for part in point.value.partition(":"))
        top, *inner = package.split(".")
        spec = find_spec(top) if top.isidentifier() and name else None
        folders = (spec and spec.submodule_search_locations) or ()
        found = [path for f in folders if os.path.exists(path := os.path.join(f, *inner, name))]
        if not found:
            raise InputError(
                f"the entry point {point.name} of {_ENTRY_POINTS} is {point.value!r}, "
                "which is not PACKAGE:FILE for a file in an installed package"
            )
        paths.append(found[0])
    if not paths:
        raise InputError(
            f"no installed library declares an entry point in the group {_ENTRY_POINTS}"
        )
    return paths
