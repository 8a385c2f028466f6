"""The presence check of a manifest, and the proof that stores hold what it relies on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from artifact_loader.family import Family
from artifact_loader.libraries import compare_installed
from artifact_loader.registry import Registry
from artifact_loader.transports.base import Store
from kernel_meta.analysis.presence import Requirement, run_check
from kernel_meta.analysis.presence.findings import (
    MAX_LISTED,
    Finding,
    Item,
    Level,
    all_findings,
    entry_item,
)
from kernel_meta.analysis.presence.formats import Result
from kernel_meta.errors import InputError
from kernel_meta.formatting import counted


def check_registry(
    registry: Registry,
    requirements: Sequence[Requirement],
    stores: Sequence[Store] = (),
    strict: bool = False,
    recorded: Sequence[Family] = (),
) -> Result:
    """With `stores`, they must hold the binary of each entry that fits a required cell.

    All of a `recorded` family is required, and it must match the library that is installed.
    """
    check = run_check(requirements, lambda name: registry[name].resolver)
    findings, proved = [*all_findings(check), *_mismatches(recorded)], 0
    whole = {family.name: list(range(len(family))) for family in recorded}
    for name, rows in (check.selected_rows() | whole).items() if stores else ():
        if rows and not registry[name].table.has_binaries:
            summary = "it was imported without binaries, so no store can hold them"
            findings.append(Finding("error", "no_binary", name, summary, len(rows), ()))
        count, faults = prove(registry[name], rows, stores, name in whole)
        proved += count
        findings += faults
    return Result(check, findings, strict, proved if stores else None)


def _mismatches(recorded: Sequence[Family]) -> Iterator[Finding]:
    found: dict[tuple[str, bool], list[Item]] = {}
    for family, text, is_certain in compare_installed(recorded):
        found.setdefault((family, is_certain), []).append(Item(text, {"text": text}))
    for (family, is_certain), items in found.items():
        summary = f"{counted(len(items), 'difference')} from the library that is installed"
        level: Level = "error" if is_certain else "warning"
        yield Finding(level, "not_installed_as_recorded", family, summary, len(items), items)


def prove(
    family: Family, rows: Iterable[int], stores: Sequence[Store], whole: bool = False
) -> tuple[int, list[Finding]]:
    """How many blobs are intact, and what is wrong. `whole` adds the blobs that no row names."""
    from artifact_loader.review.inspecting import Inspector
    from artifact_loader.sync.audit import audit
    from artifact_loader.sync.selection import Part

    table, findings = family.table, list[Finding]()
    inspector = Inspector(table, rows)
    blobs = frozenset(b.sha256 for b in table.blobs if whole or b.sha256 in inspector.users)
    found = audit([Part(family.pin, table, blobs)], stores, inspector)
    if flaws := found.flaws:
        where = ", ".join(store.location for store in stores)
        summary = f"{counted(len(flaws), 'object')} missing or corrupt in {where}"
        items = [Item(str(flaw), flaw._asdict()) for flaw in flaws[:MAX_LISTED]]
        findings.append(Finding("error", "not_stored", family.name, summary, len(flaws), items))
    if faults := sorted(inspector.faults.items()):
        summary = f"{counted(len(faults), 'entry')}: the binary is not what the table states"
        items = [entry_item(table, number, why) for number, why in faults[:MAX_LISTED]]
        findings.append(Finding("error", "wrong_binary", family.name, summary, len(faults), items))
    return len(found.proven), findings


def stores_to_prove(registry: Registry, locations: Sequence[str]) -> list[Store]:
    """The given ones, or else the manifest's. The cache is among them only if it is named."""
    from artifact_loader.sync.audit import open_held_stores

    locations = locations or registry.settings.stores or registry.manifest.stores
    if not locations:
        raise InputError(f"{registry.manifest.path} names no store; give --store")
    return open_held_stores(locations, registry)


def with_stores(registry: Registry, locations: Sequence[str]) -> Registry:
    """Tables may then come from these too, as they must in an air gap."""
    if not locations:
        return registry
    stores = (*locations, *(registry.settings.stores or registry.manifest.stores))
    return Registry(registry.manifest, registry.settings._replace(stores=stores))
