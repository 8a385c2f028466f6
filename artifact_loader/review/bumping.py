"""Moves a manifest's pins, once the new tables have been proved and checked."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from artifact_loader.files import writing_output
from artifact_loader.flashinfer.pins import rewrite_pins
from artifact_loader.manifest import Manifest
from artifact_loader.manifest.writer import write_pins
from artifact_loader.registry import Registry
from artifact_loader.review.checking import check_registry, prove, stores_to_prove, with_stores
from artifact_loader.review.comparing import compare_manifests
from artifact_loader.settings import Settings
from kernel_meta.analysis.diff import FamilyDiff
from kernel_meta.analysis.diff import formats as diff_formats
from kernel_meta.analysis.presence import Requirement
from kernel_meta.analysis.presence import formats as check_formats
from kernel_meta.errors import StoreUnavailable
from kernel_meta.formatting import one_line, shortened
from kernel_meta.importers.provenance import was_dropped
from kernel_meta.model import Json

_CHECK_BYTES = 16000


class Output(NamedTuple):
    """This file changes together with the manifest, under the rule of `check_output`."""

    data: bytes
    kind: str
    is_ours: Callable[[str], bool]


class Proposal(NamedTuple):
    pins: Mapping[str, str | None]
    """Only the pins that move are here, with None for a family that is removed."""
    result: check_formats.Result
    families: Sequence[FamilyDiff]
    remarks: Sequence[str]
    files: Mapping[str, Output]

    @property
    def title(self) -> str:
        return diff_formats.title(self.families)

    @property
    def body(self) -> str:
        *lines, verdict = *self.remarks, *check_formats.as_text(self.result).split("\n")
        fit = bisect(list(accumulate(len(line.encode()) + 1 for line in lines)), _CHECK_BYTES)
        kept = lines[:fit] + ["..."] * (fit < len(lines))
        checks = f"\n\n### Checks\n\n{diff_formats.fenced([*kept, shortened(verdict)])}\n"
        room = diff_formats.PULL_REQUEST_BYTES - len(checks.encode())
        return diff_formats.as_markdown(self.families, room) + checks


def propose(
    old: Registry,
    pins: Mapping[str, str | None],
    requirements: Sequence[Requirement],
    locations: Sequence[str] = (),
    artifacts: str | None = None,
    strict: bool = False,
    notes: Sequence[str] = (),
) -> Proposal | None:
    """Nothing is written. None means that the manifest has these pins already."""
    changes = {name: pin for name, pin in pins.items() if old.manifest.pins.get(name) != pin}
    if not changes:
        return None
    moved = sorted(name for name, pin in changes.items() if pin)
    stores, old = stores_to_prove(old, locations), with_stores(old, locations)
    merged = {**old.manifest.pins, **changes}
    manifest = old.manifest._replace(pins={name: pin for name, pin in merged.items() if pin})
    new = Registry(manifest, old.settings._replace(trusted_keys=()))  # It is signed afterwards.
    result = check_registry(new, requirements, strict=strict)
    proofs = [prove(new[name], range(len(new[name])), stores, whole=True) for name in moved]
    result = result._replace(
        findings=[*result.findings, *(finding for _, found in proofs for finding in found)],
        proved_blobs=sum(count for count, _ in proofs),
    )
    checked = {requirement.family for requirement in requirements}
    remarks = [*notes] + [
        f"no requirement names {name}" for name in moved if name not in checked and len(new[name])
    ]
    if manifest.signatures:
        remarks.append("the manifest must be signed again")
    files = {}
    if artifacts:
        tables = ({n: side[n].table for n in moved if n in side} for side in (old, new))
        source = Path(artifacts).read_bytes()
        rewritten = rewrite_pins(source, artifacts, *tables)
        remarks += rewritten.remarks
        if rewritten.source != source:
            files[artifacts] = Output(rewritten.source, "FlashInfer's pins", bool)
    families = compare_manifests(old.manifest, manifest, old.settings)
    return Proposal(changes, result, families, [f"note: {one_line(r)}" for r in remarks], files)


def find_dropped(
    old: Manifest, new_pins: Mapping[str, str], locations: Sequence[str], settings: Settings
) -> tuple[list[str], list[str]]:
    """Returns the imported families that their source no longer has, and remarks for the user."""
    left = sorted(old.pins.keys() - new_pins.keys())
    moved = [name for name, pin in new_pins.items() if old.pins.get(name, pin) != pin]
    if not (left and moved):
        return [], []
    settings = settings._replace(trusted_keys=())  # The new pins are not signed yet.
    before = with_stores(Registry(old, settings), locations)
    after = Registry(old._replace(pins=new_pins), before.settings)

    def about(registry: Registry, name: str) -> Json:
        with suppress(StoreUnavailable):
            return registry[name].table.about
        return {}

    siblings = [(name, about(before, name), about(after, name)) for name in moved]
    formats = {new.get("format") for _, _, new in siblings} - {None}
    offered = {name for _, _, new in siblings for name in new.get("same_source", ())}
    dropped, doubtful = [], []
    for name in left if formats else ():
        own = about(before, name)
        if any(was_dropped(name, own, *sibling) for sibling in siblings):
            dropped.append(name)
        elif name not in offered and (not own or own.get("format") in formats):
            doubtful.append(name)
    remarks = [f"{name} is removed, since its source no longer has it" for name in dropped]
    if doubtful:
        remarks.append(
            f"still pinned, though not among the new families: {', '.join(doubtful)}; "
            "if upstream dropped one, run `kernel-meta bump --remove FAMILY`"
        )
    return dropped, remarks


def apply(manifest_path: str, pins: Mapping[str, str | None], files: Mapping[str, Output]) -> None:
    """The other files are on disk before the manifest changes, and get their names after it."""
    with ExitStack() as staged:
        for path, output in files.items():
            file = staged.enter_context(writing_output(path, output.kind, output.is_ours))
            file.write(output.data)
            file.flush()
        write_pins(manifest_path, pins)
