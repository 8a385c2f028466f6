"""Finds recorded kernels and autotune winners in the catalog, and explains a miss."""

from __future__ import annotations

import contextlib
import gc
import json
import math
from collections.abc import Iterator
from typing import Any

from artifact_loader.family import Entry
from artifact_loader.libraries import recorded
from artifact_loader.libraries.catalog import UNAVAILABLE, Catalog
from artifact_loader.triton.recipes import (
    NOT_MEASURED,
    Wanted,
    Winner,
    changed_names,
    family_name,
    recipe_path,
)
from kernel_meta.arch import Device, driver_version_text, runs_on
from kernel_meta.model import Json

_COMPARED = ("triton", "source", "dtypes", "constants", "warps", "options")
# It is the distance between two values that are not both sizes: that of sizes 256 times apart.
_UNLIKE = 8.0


@contextlib.contextmanager
def sparing_the_collector() -> Iterator[None]:
    """The objects of a lookup must not set off a full collection, 0.15 s with torch loaded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(0)
            gc.enable()


def find_kernel(catalog: Catalog, device: Device, wanted: Wanted, key: str) -> Entry | None:
    """The entry that assumes the most of what holds. A recording takes only the exact one."""
    holding = set(wanted.assumes.split())

    def fits(entry: Entry) -> bool:
        if catalog.recording:
            return (entry.arch, entry["assumes"]) == (wanted.arch, wanted.assumes)
        return holding.issuperset(str(entry["assumes"]).split())

    def rank(entry: Entry) -> tuple[bool, int]:
        return entry.arch == wanted.arch, len(str(entry["assumes"]).split())

    for entries in _selections(catalog, wanted.module, device, key=key):
        if fitting := list(filter(fits, entries)):
            return max(fitting, key=rank)
    return None


def find_winners(
    catalog: Catalog, device: Device, module: str, source: str, asked: Winner
) -> list[Winner]:
    """The recorded winners of a function, those most like the asked one first."""

    def distance(winner: Winner) -> tuple[Any, ...]:
        elsewhere = winner.tuned_on != asked.tuned_on
        apart = _distance(winner.tuned_for, asked.tuned_for)
        return apart + elsewhere + (winner.tuned_on == NOT_MEASURED), winner

    for entries in _selections(catalog, module, device, source=source, fallback=False):
        winners = {Winner.of(entry.values) for entry in entries}
        if ranked := sorted(winners - {Winner()}, key=distance):
            return ranked
    return []


def read_recipe(entry: Entry) -> Json:
    sha256 = entry.family.table.file(recipe_path(entry["key"])) or ""
    recipe: Json = json.loads(entry.family.read(sha256))
    return recipe


def explain_miss(catalog: Catalog, device: Device, wanted: Wanted) -> str:
    asked = wanted.columns()

    def distance(entry: Entry) -> tuple[int, bool, bool]:
        apart = sum(len(_words(entry[name]) ^ _words(asked[name])) for name in _COMPARED)
        return apart, not runs_on(entry.arch, device), bool(entry["fallback"])

    entries = next(
        filter(None, _selections(catalog, wanted.module, None, function=wanted.function)), []
    )
    if not entries:
        return "no function of this name was recorded"
    nearest, reasons = min(entries, key=distance), []
    for name in _COMPARED:
        here, there = _words(asked[name]), _words(nearest[name])
        if name == "source" and here != there:
            reasons.append(f"the source has changed{_changes(nearest, wanted)}")
        elif here != there:
            sides = [" ".join(sorted(side)) or "none" for side in (here - there, there - here)]
            reasons.append(f"{name}: {sides[0]} here, {sides[1]} recorded")
    if not runs_on(nearest.arch, device):
        reasons.append(f"it was built for {nearest.arch}, which {device.arch} cannot run")
    elif device.driver and nearest.row.min_driver > device.driver:
        reasons.append(f"it needs a driver for CUDA {driver_version_text(nearest.row.min_driver)}")
    if not reasons and (unmet := _words(nearest["assumes"]) - _words(wanted.assumes)):
        reasons.append(f"it assumes {' '.join(sorted(unmet))}")
    return f"the nearest entry differs: {'; '.join(reasons) or f'it does not fit {device.arch}'}"


def _selections(
    catalog: Catalog, module: str, device: Device | None, **request: object
) -> Iterator[list[Entry]]:
    """It gives the entries of the module's own package, and only then those of the others.

    The others are asked because a function that has moved is still the same function.
    """
    families, name = recorded("triton", catalog.families), family_name(module)
    for is_own in True, False:
        entries, failure = [], None
        for family in families:
            try:
                if (family.name == name) == is_own and (is_own or not catalog.recording):
                    entries += family.select(device, **request)
            except UNAVAILABLE as error:
                failure = error
        yield entries
        if failure and is_own:
            raise failure


def _changes(entry: Entry, wanted: Wanted) -> str:
    with contextlib.suppress(*UNAVAILABLE):
        if names := changed_names(read_recipe(entry)["functions"], wanted.recipe["functions"]):
            return f" ({', '.join(names)})"
    return ""


def _words(value: object) -> set[str]:
    return set(str(value).split())


def _distance(one: str, other: str) -> float:
    """How far apart two autotune keys are, counting each doubling of a size as 1."""
    left, right = (dict(word.partition("=")[::2] for word in key.split()) for key in (one, other))
    pairs = [(left.get(name, "?"), right.get(name, "?")) for name in sorted({*left, *right})]
    return sum(
        abs(math.log2((int(a) + 1) / (int(b) + 1))) if a.isdigit() and b.isdigit() else _UNLIKE
        for a, b in pairs
        if a != b
    )
