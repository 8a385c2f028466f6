"""Moves the path and hash pins in FlashInfer's `artifacts.py`, and changes no other byte."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernel_meta.errors import InputError
from kernel_meta.importers import flashinfer
from kernel_meta.importers.flashinfer.pins import CHECKSUMS, Literal, Pin, read_pins
from kernel_meta.table import Table


class Rewritten(NamedTuple):
    source: bytes
    remarks: Sequence[str]
    """They say what a reviewer must know, or do by hand."""


def rewrite_pins(
    source: bytes, where: str, old: Mapping[str, Table], new: Mapping[str, Table]
) -> Rewritten:
    """`new` holds the families that move, and `old` their tables before."""
    pins = read_pins(source, where)
    sharing: dict[Literal, list[Pin]] = {}
    for pin in pins:
        sharing.setdefault(pin.path_literal, []).append(pin)
    edits: dict[Literal, str] = {}
    remarks = [
        f"{where} has no pin for {name}" for name in new if name not in {p.family for p in pins}
    ]
    for path, group in sharing.items():
        moving = {pin: _pinned_by(new[pin.family], where) for pin in group if pin.family in new}
        paths = {_path_literal(pin, folder, where) for pin, (folder, _) in moving.items()}
        if paths - {path.value} and (len(paths) > 1 or len(moving) < len(group)):
            others = (
                ", ".join(pin.family for pin in group if pin not in moving) or "its other folders"
            )
            remarks.append(f"{group[0].name} was not moved: its path also serves {others}")
            continue
        edits |= dict.fromkeys([path], *paths) if paths else {}
        for pin, target in moving.items():
            edits[pin.sha256_literal] = target[1]
            if pin.family in old and pin.sha256 not in (checksums_of(old[pin.family]), target[1]):
                remarks.append(
                    f"{pin.name} was not at the manifest's pin, which the diff starts from"
                )
            if pin.name == "DEEPGEMM":
                remarks.append(
                    "KERNEL_MAP_HASH in deep_gemm.py was not touched, and may have to move"
                )
    for literal in sorted(edits, key=lambda literal: -literal.start):
        if edits[literal] != literal.value:
            source = (
                source[: literal.start]
                + _quoted(edits[literal], source, literal)
                + source[literal.end :]
            )
    return Rewritten(source, remarks)


def checksums_of(table: Table) -> str | None:
    return table.file(f"{table.about.get('folder')}/{CHECKSUMS}")


def _pinned_by(table: Table, where: str) -> tuple[str, str]:
    folder, sha256 = str(table.about.get("folder")), checksums_of(table)
    if table.about.get("format") != flashinfer.FORMAT or not sha256:
        raise InputError(
            f"{where} cannot pin {table.name}, which was not imported from FlashInfer "
            f"with its {CHECKSUMS}"
        )
    return folder, sha256


def _path_literal(pin: Pin, folder: str, where: str) -> str:
    """A nested pin's keys are the end of its folder, and no part of the path literal."""
    stem = pin.path_literal.value.strip().rstrip("/")
    keys = pin.folder.removeprefix(stem)
    if not folder.endswith(keys):
        raise InputError(f"{where}: {pin.name} cannot pin {folder}, which does not end in {keys}")
    return folder.removesuffix(keys) + "/" * pin.path_literal.value.strip().endswith("/")


def _quoted(text: str, source: bytes, old: Literal) -> bytes:
    """Uses the file's own kind of quotes, where that needs no escapes."""
    quoted = ascii(text)
    if source[old.start] == ord('"') and quoted == f"'{text}'" and '"' not in text:
        quoted = f'"{text}"'
    return quoted.encode()
