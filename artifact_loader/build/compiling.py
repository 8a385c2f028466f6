"""Runs builders in parallel, and keeps their results so that nothing unchanged is built again."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from artifact_loader.build.spec import BuildJob
from artifact_loader.parallel import worker_count
from artifact_loader.store.cache import Cache
from artifact_loader.store.layout import BUILDS
from artifact_loader.store.verify import sha256_of
from kernel_meta.errors import CacheError
from kernel_meta.model import Json

Progress = Callable[[int, int], None]
"""Told how many builds are done, and how many this run needs."""


class Built(NamedTuple):
    image: bytes
    symbol: str | None
    """None if the image has only one kernel."""
    shared_bytes: int = 0
    """Dynamic shared memory that the compiler demands."""
    description: Json | None = None
    """Replaces the kernel's description, if the compiler adds to its parameters."""
    guard: str = ""
    """What the compiler assumed of the call's sizes."""
    workspaces: Sequence[Json] = ()
    """Added to the launch's, for scratch memory that the compiler demands."""


class Builder(ABC):
    """One instance serves one run, so it may remember the files that it has read."""

    @abstractmethod
    def fingerprint(self, job: BuildJob[Any]) -> object:
        """Checks the job, and gives JSON that covers all that its result depends on.

        Jobs with equal fingerprints are built once, ever. None means there is nothing to save.
        """

    @abstractmethod
    def build(self, job: BuildJob[Any]) -> Built: ...

    def executor(self, workers: int) -> Executor:
        return ThreadPoolExecutor(workers)


def run_builds(
    jobs: Sequence[tuple[Builder, BuildJob[Any]]], cache: Cache, progress: Progress
) -> list[Callable[[], Built]]:
    """For each job, a way to read its result. Binaries stay on disk until they are needed."""
    results: list[Callable[[], Built]] = []
    stale: dict[Builder, dict[str, BuildJob[Any]]] = {builder: {} for builder, _ in jobs}
    for builder, job in jobs:
        fingerprint = builder.fingerprint(job)
        if fingerprint is None:
            results.append(partial(builder.build, job))
            continue
        key = json.dumps(fingerprint, sort_keys=True)
        name = f"{BUILDS}/{sha256_of(key.encode())}"
        results.append(partial(_load, cache, name))
        try:
            _load(cache, name)
        except CacheError:
            stale[builder].setdefault(name, job)
    done, total = 0, sum(map(len, stale.values()))
    for builder, named in stale.items():
        pool = builder.executor(worker_count())
        try:
            names = {pool.submit(builder.build, job): name for name, job in named.items()}
            for future in as_completed(names):
                _save(cache, names.pop(future), future.result())
                done += 1
                progress(done, total)
        finally:
            pool.shutdown(cancel_futures=True)
    return results


def _save(cache: Cache, name: str, built: Built) -> None:
    body = json.dumps(built[1:]).encode() + b"\n" + built.image
    cache.write(name, sha256_of(body).encode() + b"\n" + body)


def _load(cache: Cache, name: str) -> Built:
    with suppress(OSError):
        digest, _, body = Path(cache.path(name)).read_bytes().partition(b"\n")
        if digest == sha256_of(body).encode():
            facts, _, image = body.partition(b"\n")
            return Built(image, *json.loads(facts))
    raise CacheError(f"{cache.path(name)} vanished or changed while publishing; run it again")
