"""Transports, one to a module. They move named bytes, and know nothing of hashes or retries."""

from __future__ import annotations

import os
import re

from artifact_loader.settings import Settings
from artifact_loader.transports.base import Store
from artifact_loader.transports.folder import FolderStore
from kernel_meta.errors import InputError

_REMOTE_MODULES = {
    **dict.fromkeys(("https", "http"), "http"),
    **dict.fromkeys(("s3", "gs", "az"), "bucket"),
    **dict.fromkeys(("oci", "oci+http"), "oci"),
}


def open_store(location: str, settings: Settings) -> Store:
    """Touches no network, and imports no client library."""
    location = locate(location)
    if not is_url(location):
        return open_local_store(location)
    scheme = location.partition("://")[0].lower()
    if scheme.startswith("flashinfer+"):
        from artifact_loader.transports.flashinfer import LayoutStore

        return LayoutStore(open_store(location.partition("+")[2], settings))
    if scheme not in _REMOTE_MODULES:
        raise InputError(
            f"{without_secrets(location)} is not a store: give a folder, a bundle, or a URL "
            f"that starts with one of {', '.join(_REMOTE_MODULES)}"
        )

    from artifact_loader.transports.remote import RemoteStore

    return RemoteStore(_REMOTE_MODULES[scheme], location, without_secrets(location), settings)


def open_local_store(path: str) -> Store:
    if not os.path.isfile(path):
        return FolderStore(path)

    from artifact_loader.transports.bundle import BundleStore

    return BundleStore(path)


def locate(location: str, base_folder: str = "") -> str:
    """A URL as it is, or an absolute path."""
    location = location.strip()
    if location.startswith("file://"):
        from urllib.parse import unquote, urlsplit

        return unquote(urlsplit(location).path)
    if is_url(location):
        return location
    return os.path.abspath(os.path.join(base_folder, os.path.expanduser(location)))


def is_url(location: str) -> bool:
    return "://" in location


def without_secrets(location: str) -> str:
    """Without user, password and query. It takes any text, as a bad URL must be shown too."""
    return re.sub(r"(?<=://).*@|[?#].*", "", location) if is_url(location) else location
