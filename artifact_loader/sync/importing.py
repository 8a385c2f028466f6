"""Takes a bundle into the cache, which is not touched until all of the bundle has been verified."""

from __future__ import annotations

import os
from typing import NamedTuple

from artifact_loader.manifest import Manifest, read_manifest
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings
from artifact_loader.store.destination import Destination
from artifact_loader.store.inventory import Inventory
from artifact_loader.store.layout import index_name, table_name
from artifact_loader.store.mirrors import explain
from artifact_loader.sync.bundles import check_bundle
from artifact_loader.sync.holdings import Holdings
from artifact_loader.sync.locating import index_of
from artifact_loader.sync.meter import Meter
from artifact_loader.sync.selection import Filters, Part, select
from artifact_loader.sync.sources import Sources
from artifact_loader.sync.transfer import Moved, Transfer
from artifact_loader.transports.bundle import BundleStore
from kernel_meta.errors import InputError, IntegrityError


class Imported(NamedTuple):
    manifest: Manifest
    parts: list[Part]
    moved: Moved
    cached: set[str]
    """The blobs that the cache's blocks now hold, from this bundle or from earlier ones."""


def import_bundle(path: str, settings: Settings, meter: Meter | None = None) -> Imported:
    if os.path.isdir(path):
        raise InputError(
            f"{path} is a folder; for an exported one, run `artifact-sync pull -m` on it"
        )
    if not os.path.isfile(path):
        raise InputError(f"{path}: No such file")
    bundle = BundleStore(os.path.abspath(path))
    check_bundle(bundle)
    manifest = Registry(read_manifest(bundle.location), settings).manifest  # Checks a signature.
    sources = Sources([bundle], settings, reads_cache=False)
    names = [
        name
        for name, pin in manifest.pins.items()
        if bundle.has(table_name(pin)) or bundle.has(index_name(pin))
    ]
    whole = select(sources.families(manifest, names), Filters())

    held = Holdings(bundle, whole, meter)
    if held.answers:
        raise explain(f"the contents of {bundle.location}", held.answers)
    if absent := {sha256 for block in held.listed for sha256 in block.blobs} - held.blobs:
        raise IntegrityError(f"{bundle.location} lacks {min(absent)}, which its index lists")

    cache = sources.downloads.cache
    parts = [part._replace(blobs=part.blobs & held.blobs) for part in whole]
    moved = Transfer(sources, cache, meter, proven=held.blocks).run(parts)
    # A bundle of what is new counts on the blocks of the older release.
    blocks = Inventory(cache).blocks()
    for part in parts:
        Destination(cache).merge_index(part.pin, index_of(blocks, part.table))
    return Imported(manifest, parts, moved, {blob for block in blocks for blob in block.blobs})
