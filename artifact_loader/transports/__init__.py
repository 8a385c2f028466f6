"""Transports, one to a module. They move named bytes, and know nothing of hashes or retries."""

from __future__ import annotations

import os

from artifact_loader.settings import Settings
from artifact_loader.transports.base import Store
from artifact_loader.transports.folder import FolderStore
from artifact_loader.transports.urls import is_url, locate, without_secrets
from kernel_meta.errors import InputError

__all__ = ["is_url", "locate", "open_local_store", "open_store", "without_secrets"]

_REMOTE_MODULES = {
    **dict.fromkeys(("https", "http"), "http"),
    **dict.fromkeys(("s3", "gs", "az"), "bucket"),
    **dict.fromkeys(("oci", "oci+http"), "oci"),
}


def open_store(location: str, settings: Settings) -> Store:
    """Opening touches no network, and imports no client library."""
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

    return RemoteStore(_REMOTE_MODULES[scheme], location, settings)


def open_local_store(path: str) -> Store:
    if not os.path.isfile(path):
        return FolderStore(path)

    from artifact_loader.transports.bundle import BundleStore

    return BundleStore(path)
