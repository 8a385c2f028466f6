"""Serves and records unmodified Triton libraries. It is an `artifact_loader.libraries.Library`.

`kernel-meta` never imports Triton: the modules that do so run in the served program, or in a child.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from artifact_loader.family import Family
    from artifact_loader.libraries import Additions, Mismatch
    from artifact_loader.libraries.catalog import Catalog, Note

TITLE = "Triton"
TESTED_VERSIONS = ("3.6.0", "3.9.0")


def attach(catalog: Catalog) -> None:
    from artifact_loader.triton.serving import Server

    Server(catalog).attach()


def build(notes: Sequence[Note], families: Sequence[Family], devices: Sequence[str]) -> Additions:
    from artifact_loader.triton.building import Built

    return Built(notes, families, devices)


def compare(families: Sequence[Family]) -> list[Mismatch]:
    from artifact_loader.triton.checking import compare_families

    return compare_families(families)
