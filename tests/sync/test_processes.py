"""Real processes: killed, racing, and on a machine whose driver is broken."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest

from artifact_loader import Registry
from artifact_loader.cli.main import artifact_sync
from tests.support import server as faults
from tests.support.syncing import all_read_right, objects

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture(autouse=True)
def imported_once():
    import artifact_loader.cli.sync.pull
    import artifact_loader.transports.http_client  # noqa: F401


def all_at_once(count, work):
    barrier = FORK.Barrier(count)
    workers = [FORK.Process(target=lambda: (barrier.wait(), work())) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0] * count


@pytest.mark.parametrize("has_subset", [False, True])
def test_64_processes_download_one_cold_kernel_once(
    manifest, server, sync, monkeypatch, has_subset
):
    if has_subset:
        with monkeypatch.context() as patch:
            patch.delenv("ARTIFACT_LOADER_STORES")
            sync("export", "-m", manifest, "b", "--arch=sm_80")
        sync("import", "b")
    server.fail("", faults.slow(0.1))
    all_at_once(
        64, lambda: sys.exit(not all_read_right(Registry(manifest)["fmha"].select("sm_90")))
    )
    assert server.count() == len(set(server.requests)) == 3 - has_subset


def test_pulls_at_once_download_each_object_once(manifest, server, sync):
    server.fail("", faults.slow(0.05))
    all_at_once(8, lambda: sys.exit(artifact_sync(["pull", "-m", str(manifest)])))
    assert server.count() == len(set(server.requests))
    sync("verify", "-m", manifest)


@pytest.mark.parametrize("answered", [0, 3, 4, 7, 11])
def test_a_rerun_after_kill_9_fetches_only_what_is_missing(
    manifest, server, sync, cache_folder, answered
):
    stuck, numbers = threading.Event(), iter(range(99))

    def hang(handler, body):
        handler.answer(200, body[:100], length=len(body))
        stuck.set()
        time.sleep(5)

    server.fault = lambda path: hang if next(numbers) >= answered else None
    victim = FORK.Process(target=artifact_sync, args=(["pull", "-m", str(manifest)],))
    victim.start()
    assert stuck.wait(60)
    time.sleep(0.1)
    victim.kill()
    victim.join()
    kinds = ("tables", "indexes", "blocks")
    held = {f"/v1/{kind}/{path.name}" for kind in kinds for path in objects(cache_folder, kind)}
    with faults.serve(server.folder) as honest:
        os.environ["ARTIFACT_LOADER_STORES"] = honest.url
        sync("pull", "-m", manifest)
    assert held.isdisjoint(honest.requests) and len(held) + honest.count() == 12
    sync("verify", "-m", manifest)


@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
def test_no_command_loads_the_driver_or_torch(manifest, tmp_path):
    source = "#include <cstdlib>\nstatic int loaded = (std::abort(), 0);"
    build = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    program = """
import sys
from artifact_loader.cli.main import artifact_sync
for words in sys.argv[1:]:
    assert artifact_sync(words.split()) == 0
    assert {"torch", "cuda", "numpy"}.isdisjoint(sys.modules), words
"""

    def run(*commands):
        environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
        command = [sys.executable, "-c", program, *commands]
        return subprocess.run(command, env=environment, capture_output=True).returncode

    commands = ["pull --arch=sm_90", "verify", "status", "export b", "mirror copy", "gc"]
    assert run(*(f"{words} -m manifest.toml" for words in commands), "import b") == 0
    assert run("pull -m manifest.toml --arch=auto") < 0, "the stub is what the loader would open"
