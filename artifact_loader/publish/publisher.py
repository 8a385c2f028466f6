"""Writes blocks, then the index, then the table, and the pin last: a pin never dangles."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from artifact_loader.manifest import read_manifest
from artifact_loader.manifest.writer import write_pins
from artifact_loader.publish.packing import ZSTD_LEVELS, Packer
from artifact_loader.settings import Settings, read_settings
from artifact_loader.store.blocks import pack_frame
from artifact_loader.store.destination import Destination, open_destination
from artifact_loader.store.index import Block, index_of
from artifact_loader.store.layout import block_name, index_name, table_name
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
    *,
    settings: Settings | None = None,
    expected: Mapping[str, str | None] | None = None,
    group: Callable[[str], str] = lambda sha256: "",
) -> list[Published]:
    """The manifest changes once, after every family is whole in the store.

    With a `blob_store`, which goes on serving the blobs as it does, only tables are written.
    PinMoved is raised if the manifest does not have the `expected` pins when it is changed.
    Blobs to which `group` gives different labels never share a new block.
    """
    if effort not in ZSTD_LEVELS:
        raise InputError(f"effort is {effort!r}; it must be one of {', '.join(ZSTD_LEVELS)}")
    target = open_destination(os.fspath(store), settings or read_settings())
    exists = manifest_path is not None and os.path.exists(manifest_path)
    old_pins = read_manifest(manifest_path).pins if manifest_path and exists else {}
    # Every table is encoded first, so that a refusal leaves the store untouched.
    encoded: dict[str, tuple[Draft, bytes]] = {}
    for draft in drafts:
        if draft.contents.name in encoded:
            raise InputError(f"two families are named {draft.contents.name}")
        encoded[draft.contents.name] = draft, encode_table(draft.contents)
    results: dict[str, Published] = {}

    def write() -> set[str]:
        packer, names = None if blob_store else Packer(target, effort, group), set[str]()
        for name, (draft, data) in encoded.items():
            results[name], used = _publish_family(
                draft, data, target, old_pins.get(name), effort, packer
            )
            names |= used
        return names

    def pin() -> None:
        if manifest_path is not None:
            pins = {name: done.pin for name, done in results.items()}
            stores = filter(None, [os.fspath(store), blob_store])
            write_pins(manifest_path, pins, *stores, expected=expected or {})

    target.fill(write, pin)
    return list(results.values())


def _publish_family(
    draft: Draft,
    data: bytes,
    store: Destination,
    previous_pin: str | None,
    effort: str,
    packer: Packer | None,
) -> tuple[Published, set[str]]:
    """Also returns the names of the objects that the release relies on."""
    table, pin = Table(data), sha256_of(data)
    reused, written = list[Block](), list[Block]()
    if packer:
        reused = packer.reusable_blocks(table, [pin, previous_pin or pin])
        held = {blob for block in reused for blob in block.blobs}
        lacking = [blob for blob in table.blobs if blob.sha256 not in held]
        written = packer.write_blocks(lacking, lambda sha256: _read(draft, table, sha256))
        store.merge_index(pin, index_of(reused + written, table))
    if store.read_if_intact(wanted_table(pin)) is None:
        store.write(table_name(pin), pack_frame(data, ZSTD_LEVELS[effort]))
    names = {table_name(pin), *(block_name(block.sha256) for block in reused + written)}
    done = Published(
        family=table.name,
        pin=pin,
        previous_pin=previous_pin,
        entries=len(table),
        blobs=len(table.blobs),
        blob_bytes=sum(blob.size for blob in table.blobs),
        stored_bytes=sum(block.size for block in reused + written),
        new_bytes=sum(block.size for block in written),
        absent=tuple(draft.absent),
    )
    return done, names | ({index_name(pin)} if packer else set())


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
