"""Moves a manifest's pins, once the new tables have been proved and checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from artifact_loader.files import writing_output
from artifact_loader.flashinfer.pins import rewrite_pins
from artifact_loader.manifest.writer import write_pins
from artifact_loader.registry import Registry
from artifact_loader.review.checking import check_registry, prove, stores_to_prove, with_stores
from artifact_loader.review.comparing import compare_manifests
from kernel_meta.analysis.diff import FamilyDiff
from kernel_meta.analysis.diff import formats as diff_formats
from kernel_meta.analysis.presence import Requirement
from kernel_meta.analysis.presence import formats as check_formats
from kernel_meta.formatting import one_line, shortened

_CHECK_BYTES = 16000


class Proposal(NamedTuple):
    pins: Mapping[str, str]
    """Only the pins that move are here."""
    result: check_formats.Result
    families: Sequence[FamilyDiff]
    remarks: Sequence[str]
    files: Mapping[str, bytes]
    """These files change together with the manifest."""

    @property
    def title(self) -> str:
        return diff_formats.title(self.families)

    @property
    def body(self) -> str:
        lines = [*self.remarks, *check_formats.as_text(self.result).split("\n")]
        kept: list[str] = []
        for line in lines[:-1]:
            if sum(len(one.encode()) + 1 for one in [*kept, line]) > _CHECK_BYTES:
                kept.append("...")
                break
            kept.append(line)
        checks = f"\n\n### Checks\n\n{diff_formats.fenced([*kept, shortened(lines[-1])])}\n"
        room = diff_formats.PULL_REQUEST_BYTES - len(checks.encode())
        return diff_formats.as_markdown(self.families, room) + checks


def propose(
    old: Registry,
    pins: Mapping[str, str],
    requirements: Sequence[Requirement],
    locations: Sequence[str] = (),
    artifacts: str | None = None,
    strict: bool = False,
) -> Proposal | None:
    """Writes nothing. None means that the manifest has these pins already."""
    moved = {name: pin for name, pin in sorted(pins.items()) if old.manifest.pins.get(name) != pin}
    if not moved:
        return None
    stores, old = stores_to_prove(old, locations), with_stores(old, locations)
    manifest = old.manifest._replace(pins={**old.manifest.pins, **moved})
    new = Registry(manifest, old.settings._replace(trusted_keys=()))  # It is signed afterwards.
    result = check_registry(new, requirements, strict=strict)
    proofs = [prove(new[name], range(len(new[name])), stores, whole=True) for name in moved]
    result = result._replace(
        findings=[*result.findings, *(finding for _, found in proofs for finding in found)],
        proved_blobs=sum(count for count, _ in proofs),
    )
    checked = {requirement.family for requirement in requirements}
    remarks = [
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
        files = {artifacts: rewritten.source} if rewritten.source != source else {}
    families = compare_manifests(old.manifest, manifest, old.settings)
    return Proposal(moved, result, families, [f"note: {one_line(r)}" for r in remarks], files)


def apply(manifest_path: str, pins: Mapping[str, str], files: Mapping[str, bytes]) -> None:
    """The other files are on disk before the manifest changes, and get their names after it."""
    with ExitStack() as staged:
        for path, data in files.items():
            file = staged.enter_context(writing_output(path))
            file.write(data)
            file.flush()
        write_pins(manifest_path, pins)
