"""Times the check, the diff, the header and the report, on real tables and at ten times a size.

python -m tools.bench.checks [--data FOLDER_OF_WHEELS]
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import json
import math
import statistics
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from artifact_loader import Registry
from artifact_loader.publish.publisher import publish
from artifact_loader.settings import read_settings
from kernel_meta.analysis.presence import read_requirements, run_check
from kernel_meta.analysis.presence.findings import all_findings
from kernel_meta.analysis.presence.formats import Result, as_text
from kernel_meta.columns import Column
from kernel_meta.importers.sources import import_families
from kernel_meta.model import Blob, Contents, Draft, Kernel, Row
from kernel_meta.resolve.resolver import Resolver
from kernel_meta.table import Table
from tools.bench.harness import (
    REPOSITORY,
    alternating_medians,
    run_measured,
    script,
    seconds_of,
    show,
    wheel,
)

# Each has at least 100,000 cells. The second lists only values that the table has.
REAL_CELLS: dict[str, dict[str, list[Any]]] = {
    "with absent values": {
        "arch": ["sm_90", "sm_100", "sm_103", "sm_107", "sm_120"],
        "data_type_q": ["bf16", "fp16", "e4m3", "int8"],
        "data_type_o": ["bf16", "fp16", "e4m3", "e2m1", "fp32"],
        "head_dim_qk": [64, 96, 128, 256, 512],
        "num_tokens_per_page": [16, 32, 33, 64, 128],
        "mask_type": [0, 1, 2, 3],
        "tile_size_q": [8, 16, 32, 64, 128],
        "tile_scheduler": [0, 1],
    },
    "densest": {
        "arch": ["sm_100", "sm_103"],
        "skips_softmax_when_possible": [False, True],
        "tile_scheduler": [0, 1],
        "multi_ctas_kv_mode": [0, 1, 3],
        "tile_size_q": [8, 16, 32, 64, 128],
        "mask_type": [0, 1, 2],
        "num_tokens_per_page": [16, 32, 64, 128],
        "head_dim_qk": [64, 128, 256, 512],
        "data_type_o": ["bf16", "fp16", "e4m3"],
        "data_type_kv": ["bf16", "fp16", "e4m3"],
        "data_type_q": ["bf16", "e4m3"],
    },
}


def write_requirements(path: Path, family: str, axes: Mapping[str, object]) -> Path:
    lines = (
        f"{name} = {json.dumps(value)}\n" for name, value in {"family": family, **axes}.items()
    )
    path.write_text("".join(["[[require]]\n", *lines]))
    return path


def check_real_cells(table: Table, work: Path) -> None:
    rows = [{"arch": row.arch, **row.values} for row in table.rows]

    def scans() -> None:
        for wanted in (row.items() for row in rows[:: len(rows) // 100][:100]):
            [row for row in rows if wanted <= row.items()]  # Compared in C: the quickest scan.

    for name, axes in REAL_CELLS.items():
        path = write_requirements(work / "cells.toml", "fmha", axes)

        def check(path: Path = path) -> None:
            done = run_check(read_requirements(path), lambda _: Resolver(table))
            as_text(Result(done, all_findings(done)))

        ours, peer = alternating_medians(9, lambda: seconds_of(check), lambda: seconds_of(scans))
        cells = math.prod(map(len, axes.values()))
        show(f"check {cells:,} cells, {name} / 100 scans", ours * 1e3, "ms", peer * 1e3, 1)


def real_tables(data: Path, work: Path) -> None:
    environment = {"ARTIFACT_LOADER_CACHE": str(work / "cache")}

    def seconds(*words: object) -> float:
        return run_measured([script("kernel-meta"), *words], environment).seconds

    old, new, store = work / "old.toml", work / "new.toml", ["--store", work / "store"]
    for manifest, version in (old, "0.6.12"), (new, "0.6.13"):
        source = wheel(f"flashinfer-cubin=={version}", data)
        seconds("import", source, "--effort", "fast", *store, "-m", manifest)
    with zipfile.ZipFile(source) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("flashInferMetaInfo.h"))
        header = Path(archive.extract(name, work))

    # It fails unless the table serves, and lacks, all that this file says.
    facts = ["check", "-m", new, REPOSITORY / "manifests/flashinfer.requirements.toml"]
    show("kernel-meta check, manifests/flashinfer.requirements.toml", seconds(*facts), "s")
    show("the same with --deep", seconds(*facts, "--deep"), "s")
    check_real_cells(Registry(new, read_settings(environment))["fmha"].table, work)

    # Both releases have the same FMHA table, so one is also compared with a rebuild of itself.
    (draft,) = import_families(header)
    rebuilt = [
        row._replace(kernels=(row.kernels[0]._replace(sha256=row.sha256[::-1]),))
        for at, row in enumerate(draft.contents.rows)
        if at % 20
    ]
    publish([draft], work / "store", work / "before.toml")
    publish(
        [draft._replace(contents=draft.contents._replace(rows=rebuilt))],
        work / "store",
        work / "after.toml",
    )
    importing = ["import", header, *store, "-m", work / "header.toml"]
    for what, sides in (
        ("0.6.12 to 0.6.13", (old, new)),
        ("FMHA with every entry changed", (work / "before.toml", work / "after.toml")),
    ):
        ours, peer = alternating_medians(
            5,
            lambda sides=sides: seconds("diff", *sides, "--markdown"),
            lambda: seconds(*importing),
        )
        show(f"diff {what} / import one header", ours, "s", peer, 1)


def synthetic(entries: int, release: int) -> tuple[Draft, dict[str, object]]:
    """A matrix with guards and preferences. Release 1 rebuilds it all and drops a hundredth."""
    columns = [
        Column("dtype", "dtype"),
        Column("n", "int"),
        Column("causal", "bool", default=False),
        Column("tile", "int", tuning=True, prefer=(16, 64, 128)),
    ]
    guards = {16: "q_len <= 16", 64: "q_len <= 64", 128: ""}
    dtypes = ["bf16", "fp16"]
    images = [b"%d %d" % (release, number) for number in range(256)]
    blobs = {hashlib.sha256(image).hexdigest(): image for image in images}
    hashes, widths = list(blobs), range(entries // 24)
    matrix = itertools.product(["sm_90a", "sm_100f"], dtypes, widths, [False, True], guards)
    rows = [
        Row(
            arch,
            {"dtype": dtype, "n": n, "causal": causal, "tile": tile},
            (Kernel(f"kernel_{at}", hashes[at % 256], registers=64 + release),),
            guards[tile],
        )
        for at, (arch, dtype, n, causal, tile) in enumerate(matrix)
        if not (release and at % 100 == 0)
    ]
    listed = [Blob(sha256, len(image)) for sha256, image in blobs.items()]
    contents = Contents("synthetic", columns, rows, listed, sizes=["q_len"])
    axes = {"arch": ["sm_90", "sm_100", "sm_103"], "dtype": dtypes, "n": f"0..{widths[-1]}"}
    return Draft(contents, blobs.__getitem__), {**axes, "causal": [False, True], "q_len": "1..128"}


def growth(sizes: Sequence[int], work: Path) -> None:
    runs = []
    for entries in sizes:
        old, new = (work / f"{entries}-{release}.toml" for release in (0, 1))
        for release, manifest in enumerate((old, new)):
            draft, axes = synthetic(entries, release)
            publish([draft], work / "store", manifest)
        commands = {
            "check": ["-m", old, write_requirements(work / f"{entries}.toml", "synthetic", axes)],
            "diff": [old, new, "--markdown"],
            "header": ["-m", old, "-o", work / "header.hpp"],
            "report": ["-m", old, "-o", work / "report.html"],
        }
        runs.append(commands)
    environment, factor = {"ARTIFACT_LOADER_CACHE": work / "cache"}, sizes[1] / sizes[0]
    for name in runs[0]:
        lines = [[script("kernel-meta"), name, *commands[name]] for commands in runs]
        rounds = [[run_measured(line, environment) for line in lines] for _ in range(3)]
        small, large = map(statistics.median_low, zip(*rounds, strict=True))
        what = f"{name}, {sizes[1]:,} entries / {sizes[0]:,}"
        show(what, large.seconds, "s", small.seconds, factor)
        show(what, large.peak_mb, "MB", small.peak_mb, factor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=REPOSITORY / "build/data")
    parser.add_argument("--only", choices=["real", "growth"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "growth":
            real_tables(args.data, Path(folder))
        if args.only != "real":
            growth([15_000, 150_000], Path(folder))


if __name__ == "__main__":
    main()
