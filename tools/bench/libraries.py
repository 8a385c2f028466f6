"""Unmodified fla and Liger, recorded and then served, beside Triton's own cache.

The peer is a new process on a full TRITON_CACHE_DIR that also holds fla's autotune results. A
served process has empty caches, a store on loopback HTTP, no C compiler and no Triton cache, and
must not miss. All ops are recorded into one manifest.
"""

from __future__ import annotations

import argparse
import fcntl
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from artifact_loader.parallel import map_in_threads, worker_count
from tools.bench.harness import REPOSITORY, folder_mb, show
from tools.bench.http_store import http_store
from tools.bench.library_ops import OTHERS, TIMED

NEW_SIZES = ("333", "1000", "1999")
SERVED_PROCESSES, RESTORED_PROCESSES = 8, 3
TURN = "--lock"
OPS, LAUNCHES = "tools.bench.library_ops", "tools.bench.library_launches"


class Bench:
    def __init__(self, work: Path, url: str) -> None:
        self.work, self.url, self.manifest = work, url, work / "kernels.toml"

    def stock(self, name: str, *words: str, before: Sequence[object] = ()) -> Any:
        return _run([*before, sys.executable, "-m", *words], TRITON_CACHE_DIR=self.work / name)

    def record(self, name: str, *words: str) -> Any:
        before = [
            "kernel-meta",
            "record",
            "--store",
            self.work / "store",
            "-m",
            self.manifest,
            "--",
        ]
        return self.stock(name, *words, before=before)

    def served(self, name: str, *words: str) -> Any:
        with tempfile.TemporaryDirectory(name, dir=self.work) as cache:
            report = _run(
                [sys.executable, "-m", *words],
                ARTIFACT_LOADER_MANIFESTS=self.manifest,
                ARTIFACT_LOADER_ON_MISS="error",
                ARTIFACT_LOADER_STORES=self.url,
                ARTIFACT_LOADER_CACHE=cache,
                TRITON_CACHE_DIR=self.manifest / "cannot-be-made",
                CC="false",
            )
            fetched = (Path(cache, "v1", kind) for kind in ("tables", "indexes", "blocks"))
            return {**report, "MB": sum(map(folder_mb, fetched))}

    def prepare(self, name: str) -> dict[str, Any]:
        """A cold run, which is kept, and the recording."""
        kept = self.work / f"{name}.json"
        if name in TIMED and not kept.exists():
            cold = self.stock(name, OPS, name)
            with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
                archive.add(self.work / name)
            kept.write_text(json.dumps({**cold, "MB": packed.tell() / 1e6}))
        cold = json.loads(kept.read_text()) if name in TIMED else {}
        return {"cold": cold, "recorded": self.record(name, OPS, name)}

    def measure(self, names: Sequence[str]) -> dict[str, list[Any]]:
        """The reports of each op's restored processes, and then of its served ones."""
        sides = [self.stock] * RESTORED_PROCESSES + [self.served] * SERVED_PROCESSES
        runs = [(side, name) for name in names for side in sides]
        reports = iter(_together(lambda run: run[0](run[1], OPS, run[1], "--host", TURN), runs))
        return {name: [next(reports) for _ in sides] for name in names}

    def compare(self, name: str, reports: list[Any], cold: Any, recorded: Any) -> None:
        stock, ours = reports[:RESTORED_PROCESSES], reports[RESTORED_PROCESSES:]

        def medians(key: str) -> list[float]:
            return [statistics.median(one[key] for one in side) for side in (ours, stock)]

        first, restored = medians("first")
        is_fla = name != "liger"
        show(f"{name}: first result, beside a restored cache", first, "s", restored, 0.5)
        show(
            f"{name}: the same, beside a cold start",
            first,
            "s",
            cold["first"],
            1 / 200 if is_fla else None,
        )
        show(
            f"{name}: download, beside the gzipped cache",
            ours[0]["MB"],
            "MB",
            cold["MB"],
            0.1 if is_fla else None,
        )
        host = [1e6 * seconds for seconds in medians("host")]
        show(f"{name}: host time", host[0], "us", host[1], 0.5 if is_fla else None)
        differing = sum(one["result"] != recorded["result"] for one in ours)
        show(f"{name}: results unlike the recording's, of {len(ours)}", differing, "", at_most=0)

    def compare_sizes(self, names: Sequence[str]) -> None:
        runs = [(side, name) for name in names for side in (self.served, self.stock)]
        reports = iter(
            _together(lambda run: run[0](run[1], OPS, run[1], TURN, "--sizes", *NEW_SIZES), runs)
        )
        for name in names:
            ours, stock = next(reports)["gpu"], next(reports)["gpu"]
            for tokens in NEW_SIZES:
                if isinstance(ours[tokens], str):
                    print(
                        f"{name}: {tokens} tokens miss: {ours[tokens].rpartition('differs: ')[2]}"
                    )
                else:
                    show(
                        f"{name}: GPU time at {tokens} tokens",
                        ours[tokens],
                        "us",
                        stock[tokens],
                        1.15,
                    )

    def compare_launches(self) -> None:
        self.record("launches", LAUNCHES)
        ours, stock = self.served("launches", LAUNCHES), self.stock("launches", LAUNCHES)
        # Serving does a part of its set-up here, outside of the first result.
        show("import triton, after torch", ours.pop("import"), "s", stock.pop("import"))
        for kind, seconds in stock.items():
            show(kind, 1e6 * ours[kind], "us", 1e6 * seconds, 1 / 3 if "19" in kind else None)


def _together(run: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return map_in_threads(run, items, len(items))


def _run(command: Sequence[object], **variables: object) -> Any:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with open(__file__) as lock:
        if TURN in command:
            fcntl.flock(lock, fcntl.LOCK_SH)
        words = [f"{TURN}={lock.fileno()}" if word == TURN else str(word) for word in command]
        done = subprocess.run(
            words,
            env=environment,
            capture_output=True,
            text=True,
            cwd=REPOSITORY,
            pass_fds=[lock.fileno()],
        )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    for line in done.stderr.splitlines():
        if "recorded" in line or "build" in line:
            print(line, flush=True)
    return next(json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*TIMED, *OTHERS, "launches"])
    parser.add_argument("--work", type=Path, help="keep caches and the store here, for a rerun")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = args.work or Path(temporary)
        work.mkdir(exist_ok=True)
        with http_store(work / "store") as url:
            bench = Bench(work, url)
            ops = [name for name in args.names if name != "launches"]
            prepared = dict(
                zip(ops, map_in_threads(bench.prepare, ops, worker_count()), strict=True)
            )
            others, timed = ([name for name in ops if name in kind] for kind in (OTHERS, TIMED))
            for name, report in zip(
                others,
                map_in_threads(lambda name: bench.served(name, OPS, name), others),
                strict=True,
            ):
                differs = report["result"] != prepared[name]["recorded"]["result"]
                show(f"{name}: result unlike the recording's", differs, "", at_most=0)
            for name, reports in bench.measure(timed).items():
                bench.compare(name, reports, **prepared[name])
            bench.compare_sizes(timed)
            if "launches" in args.names:
                bench.compare_launches()


if __name__ == "__main__":
    main()
