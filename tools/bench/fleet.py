"""`status` and a `pull` with nothing to do: twenty manifests beside one of the same total size."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

from artifact_loader.publish.publisher import publish
from tests.support.tables import make_draft, make_row
from tools.bench.harness import alternating_medians, run_measured, script, show

MANIFESTS, ENTRIES = 20, 16_000


def publish_fleet(folder: Path, count: int) -> list[str]:
    """Returns the `-m` options. Each library has a family and a store of its own."""
    options, each = [], ENTRIES // count
    for number in range(count):
        sizes = range(number * each, (number + 1) * each)
        rows = [make_row(("sm_80", "sm_90a")[size % 2], head_dim=size) for size in sizes]
        manifest = folder / f"{number}.toml"
        publish([make_draft(rows, f"f{number}")], folder / f"store{number}", manifest, "fast")
        options += ["-m", str(manifest)]
    return options


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        fleets = {n: publish_fleet(Path(scratch, str(n)), n) for n in (MANIFESTS, 1)}

        def seconds(count: int, *words: str) -> float:
            cache = {"ARTIFACT_LOADER_CACHE": Path(scratch, f"cache{count}")}
            return run_measured([script("artifact-sync"), *words, *fleets[count]], cache).seconds

        for held, filters in (("half", ["--arch=sm_90"]), ("all", [])):
            for count in fleets:
                seconds(count, "pull", *filters)
            for words in (["status"], ["pull", *filters]):
                many, one = alternating_medians(7, *(partial(seconds, n, *words) for n in fleets))
                show(f"{words[0]}, {held} cached, {MANIFESTS} manifests / one", many, "s", one, 3)


if __name__ == "__main__":
    main()
