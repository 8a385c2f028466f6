"""Real processes on one cache."""

import errno
import fcntl
import multiprocessing
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from artifact_loader.locks import work_lock
from tests.support import server as faults
from tests.support.tables import image_of, sha256

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def start_readers(entry, count):
    barrier = FORK.Barrier(count)

    def read():
        barrier.wait()
        found = entry()
        assert found.read() == image_of(found.symbol)

    readers = [FORK.Process(target=read) for _ in range(count)]
    for reader in readers:
        reader.start()
    return readers


def all_succeed(readers):
    for reader in readers:
        reader.join(60)
    return [reader.exitcode for reader in readers] == [0] * len(readers)


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.fixture(autouse=True)
def imported_once():
    import artifact_loader.transports.http_client  # noqa: F401


def test_processes_that_miss_together_download_once(server, entry):
    server.fail("", faults.slow(0.2))
    assert all_succeed(start_readers(entry, 8))
    assert server.count() == len(set(server.requests)) == 3


def test_a_cache_that_does_not_exist_yet(server, entry, cache_folder):
    trees = []
    for _ in range(5):
        assert all_succeed(start_readers(entry, 8))
        trees.append(tree(cache_folder))
        shutil.rmtree(cache_folder)
    assert trees == trees[:1] * 5


def test_survivors_finish_when_the_downloader_is_killed(server, entry, cache_folder):
    in_the_body = threading.Event()

    def hang(handler, body):
        handler.answer(200, body[:100], length=len(body))
        in_the_body.set()
        time.sleep(5)

    server.fail("blocks", hang, times=1)
    (victim,) = start_readers(entry, 1)
    assert in_the_body.wait(60)
    survivors = start_readers(entry, 6)
    victim.kill()
    assert all_succeed(survivors)
    (block,) = (cache_folder / "v1/blocks").glob("[0-9a-f]" * 64)
    assert sha256(block.read_bytes()) == block.name


@pytest.mark.parametrize("answer", [errno.ENOSYS, errno.ENOLCK, errno.EWOULDBLOCK, None])
def test_locks_that_fail_lie_or_are_never_released(server, entry, monkeypatch, answer):
    def flock(descriptor, operation):
        if answer:
            raise OSError(answer, "no")

    monkeypatch.setenv("ARTIFACT_LOADER_TIMEOUT", "1" if answer == errno.EWOULDBLOCK else "20")
    monkeypatch.setattr(fcntl, "flock", flock)
    assert all_succeed(start_readers(entry, 4))


def test_a_lock_has_one_holder_although_its_file_comes_and_goes(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def count(_):
        for _ in range(25):
            with work_lock(str(counter)):
                seen = int(counter.read_text())
                time.sleep(0.001)
                counter.write_text(str(seen + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert (counter.read_text(), tree(tmp_path)) == ("100", ["counter"])
