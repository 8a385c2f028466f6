"""Unmodified FlashInfer, recorded and then served, beside compiling and beside its own warm cache.

A served process has empty caches, a store on loopback HTTP or a bundle, and no nvcc or ninja, and
must not miss. All ops are compiled side by side, and recorded into one manifest.
"""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from artifact_loader.parallel import map_in_threads
from artifact_loader.store.blocks import PACK_LEVEL, pack_block
from artifact_loader.store.verify import sha256_of
from tools.bench.flashinfer_ops import NAMES
from tools.bench.harness import REPOSITORY, folder_mb, run_measured, show
from tools.bench.http_store import http_store

OPS = [sys.executable, "-m", "tools.bench.flashinfer_ops"]
PROCESSES = 3


class Bench:
    def __init__(self, work: Path, url: str, patience_seconds: float) -> None:
        self.work, self.url, self.patience_seconds = work, url, patience_seconds
        self.manifest, self.bundle = work / "kernels.toml", work / "kernels.zip"

    def record(self, name: str) -> Any:
        # The gated delta rule has dozens of sources, and would hold up the other ops.
        nice = ["nice", "-19"] if name == "gdn" else []
        record = ["kernel-meta", "record", "--store", self.work / "store", "-m", self.manifest]
        return self._run(name, [*nice, *record, "--"], FLASHINFER_WORKSPACE_BASE=self.work / name)

    def warm(self, name: str) -> Any:
        return self._run(name, FLASHINFER_WORKSPACE_BASE=self.work / name)

    def from_store(self, name: str) -> Any:
        return self._served(name, self.manifest, ARTIFACT_LOADER_STORES=self.url)

    def from_bundle(self, name: str) -> Any:
        return self._served(name, self.bundle, ARTIFACT_LOADER_OFFLINE=1)

    def paired(self, name: str) -> Any:
        variables = {"ARTIFACT_LOADER_ON_MISS": "error", "ARTIFACT_LOADER_CACHE": self.work / "c"}
        return self._run(
            name, (), [self.bundle], FLASHINFER_WORKSPACE_BASE=self.work / name, **variables
        )

    def compare(self, name: str, cold: Any) -> bool:
        """It is true if every process gave its report."""
        sides = [self.warm] * PROCESSES + [self.from_store] * PROCESSES + [self.from_bundle]
        *reports, paired = map_in_threads(lambda side: side(name), [*sides, self.paired], 16)
        if all(reports):
            self._show_first(name, cold, reports)
        if paired:
            ours, theirs = (1e6 * seconds for seconds in paired["host"])
            work = f"{name}: host time, with {paired['our frames']} frames of ours"
            show(work, ours, "us", theirs, 1.02)
        return all([*reports, paired])

    def _show_first(self, name: str, cold: Any, reports: Sequence[Any]) -> None:
        warm, ours, bundled = reports[:PROCESSES], reports[PROCESSES:-1], reports[-1]
        first, theirs = (statistics.median(one["first"] for one in side) for side in (ours, warm))
        show(f"{name}: first result, beside compiling", first, "s", cold["first"], 1 / 100)
        later = f"{name}: later than the warm cache's {theirs:.3f} s"
        show(later, first - theirs, "s", at_most=0.1)
        modules = [path.read_bytes() for path in (self.work / name).rglob("*.so")]
        alone = sum(len(pack_block({sha256_of(one): one}, PACK_LEVEL)) for one in modules) / 1e6
        work = f"{name}: download, less {1e3 * ours[0]['table MB']:.0f} kB of table and index"
        show(work, ours[0]["MB"], "MB", alone, 1.2)
        differing = sum(one["result"] != cold["result"] for one in [*ours, bundled])
        show(f"{name}: results that differ, from store and bundle", differing, "", at_most=0)

    def _served(self, name: str, manifest: Path, **variables: object) -> Any:
        with tempfile.TemporaryDirectory(dir=self.work) as empty:
            folders = ("ARTIFACT_LOADER_CACHE", "FLASHINFER_WORKSPACE_BASE", "CUDA_HOME", "PATH")
            variables |= dict.fromkeys(folders, empty)
            variables |= {"ARTIFACT_LOADER_MANIFESTS": manifest, "ARTIFACT_LOADER_ON_MISS": "error"}
            report = self._run(name, (), (), **variables)
            blocks, *rest = (
                folder_mb(Path(empty, "v1", k)) for k in ("blocks", "tables", "indexes")
            )
            return report and {**report, "MB": blocks, "table MB": sum(rest)}

    def _run(
        self,
        name: str,
        before: Sequence[object] = (),
        after: Sequence[object] = (),
        **variables: object,
    ) -> Any:
        """It says why, and gives None, if the process fails or takes too long."""
        variables |= {"FLASHINFER_NO_DOWNLOAD": 1, "FLASHINFER_USE_CUDA_NORM": 1}
        with open(__file__) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            process = subprocess.Popen(
                list(map(str, [*before, *OPS, name, "" if before else lock.fileno(), *after])),
                env=os.environ | {key: str(value) for key, value in variables.items()},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                cwd=REPOSITORY,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            try:
                output, errors = process.communicate(timeout=self.patience_seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGTERM)  # ninja passes it on to its compilers.
                process.wait()
                output, errors = "", f"it took over {self.patience_seconds:g} s"
        if process.returncode or not output:
            print(f"{name} failed: {errors.strip()[-600:]}", flush=True)
            return None
        return next(json.loads(line) for line in output.splitlines() if line.startswith("{"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--patience", type=float, default=1800, help="seconds for one compile")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        with http_store(work / "store") as url:
            bench = Bench(work, url, args.patience)
            cold = map_in_threads(bench.record, args.names, len(args.names))
            built = {name: one for name, one in zip(args.names, cold, strict=True) if one}
            if not built:
                return 1
            run_measured(["artifact-sync", "export", "-m", bench.manifest, bench.bundle])
            whole = [bench.compare(name, one) for name, one in built.items()]
    return int(not all([*cold, *whole]))


if __name__ == "__main__":
    sys.exit(main())
