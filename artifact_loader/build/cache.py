"""Runs builders in parallel, and keeps their results so that nothing unchanged is built again."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from functools import partial
from pathlib import Path

from artifact_loader.build.builders import BUILDER_KEYS, make_builder
from artifact_loader.build.builders.base import Builder, BuildJob, Built
from artifact_loader.parallel import worker_count
from artifact_loader.store.cache import Cache
from artifact_loader.store.layout import BUILDS
from artifact_loader.store.verify import sha256_of
from kernel_meta.errors import CacheError, InputError

Progress = Callable[[int, int], None]
"""Told how many builds are done, and how many this run needs."""


def run_builds(
    jobs: Sequence[BuildJob], cache: Cache, progress: Progress
) -> list[Callable[[], Built]]:
    """For each job, a way to read its result. Binaries stay on disk until they are needed."""
    builders = {key: make_builder(key) for key in dict.fromkeys(map(_builder_key, jobs))}
    results: list[Callable[[], Built]] = []
    stale: dict[Builder, dict[str, BuildJob]] = {builder: {} for builder in builders.values()}
    for job in jobs:
        builder = builders[_builder_key(job)]
        fingerprint = builder.fingerprint(job)
        if fingerprint is None:
            results.append(partial(builder.build, job))
            continue
        key = json.dumps([_builder_key(job), fingerprint], sort_keys=True)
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


def _builder_key(job: BuildJob) -> str:
    keys = [key for key in BUILDER_KEYS if key in job.build]
    if len(keys) != 1:
        raise InputError(f"{job.where}: build needs exactly one of {', '.join(BUILDER_KEYS)}")
    return keys[0]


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
