"""Writes blocks, then the index, then the table, and the pin last: a pin never dangles."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from artifact_loader.manifest import read_manifest
from artifact_loader.manifest.writer import write_pins
from artifact_loader.publish.packing import ZSTD_LEVELS, reusable_blocks, write_blocks
from artifact_loader.settings import read_settings
from artifact_loader.store.blocks import pack_frame
from artifact_loader.store.destination import Destination, open_destination
from artifact_loader.store.index import Index
from artifact_loader.store.layout import table_name
from artifact_loader.store.objects import wanted_table
from artifact_loader.store.verify import sha256_of, verified
from kernel_meta.errors import InputError, IntegrityError
from kernel_meta.model import Draft
from kernel_meta.table import Table
from kernel_meta.table_writer import encode_table


class Published(NamedTuple):
    family: str
    pin: str
    previous_pin: str | None
    entries: int
    blobs: int
    blob_bytes: int
    stored_bytes: int
    """This counts the blocks that hold the blobs, new and reused."""
    new_bytes: int
    absent: tuple[str, ...]


def publish(
    drafts: Iterable[Draft],
    store: str | os.PathLike[str],
    manifest_path: str | os.PathLike[str] | None = None,
    effort: str = "default",
    blob_store: str = "",
) -> list[Published]:
    """The manifest changes once, after every family is whole in the store.

    With a `blob_store`, which goes on serving the blobs as it does, only tables are written.
    """
    if effort not in ZSTD_LEVELS:
        raise InputError(f"effort is {effort!r}; it must be one of {', '.join(ZSTD_LEVELS)}")
    target = open_destination(os.fspath(store), read_settings())
    exists = manifest_path is not None and os.path.exists(manifest_path)
    old_pins = read_manifest(manifest_path).pins if manifest_path and exists else {}
    # Every table is encoded first, so that a refusal leaves the store untouched.
    encoded: dict[str, tuple[Draft, bytes]] = {}
    for draft in drafts:
        if draft.contents.name in encoded:
            raise InputError(f"two families are named {draft.contents.name}")
        encoded[draft.contents.name] = draft, encode_table(draft.contents)
    results = [
        _publish_family(draft, data, target, old_pins.get(name), effort, packs=not blob_store)
        for name, (draft, data) in encoded.items()
    ]
    if manifest_path is not None:
        pins = {done.family: done.pin for done in results}
        write_pins(manifest_path, pins, os.fspath(store), *filter(None, [blob_store]))
    return results


def _publish_family(
    draft: Draft,
    data: bytes,
    store: Destination,
    previous_pin: str | None,
    effort: str,
    packs: bool,
) -> Published:
    table, pin = Table(data), sha256_of(data)
    reused = reusable_blocks(store, table, [pin, previous_pin or pin]) if packs else []
    held = {table.blob_at(number) for block in reused for number in block.blobs}
    lacking = [blob for blob in table.blobs if packs and blob not in held]
    written = write_blocks(table, lacking, lambda sha: _read(draft, table, sha), store, effort)
    index = Index(table.name, sorted(reused + written))
    if packs:
        store.merge_index(pin, index)
    if store.read_if_intact(wanted_table(pin)) is None:
        store.write(table_name(pin), pack_frame(data, ZSTD_LEVELS[effort]))
    return Published(
        family=table.name,
        pin=pin,
        previous_pin=previous_pin,
        entries=len(table),
        blobs=len(table.blobs),
        blob_bytes=sum(blob.size for blob in table.blobs),
        stored_bytes=sum(block.size for block in index.blocks),
        new_bytes=sum(block.size for block in written),
        absent=tuple(draft.absent),
    )


def _read(draft: Draft, table: Table, sha256: str) -> bytes:
    data = draft.read(sha256)
    try:
        verified(data, sha256)
    except IntegrityError as error:
        paths = [path for path, listed in table.files.items() if listed == sha256]
        raise IntegrityError(
            f"{paths[0] if paths else sha256} of {table.name} is {error}"
        ) from None
    blob = table.blob(sha256)
    if blob is None or blob.size != len(data):
        raise IntegrityError(f"{sha256} of {table.name} is not of the size that its source states")
    return data
