import errno
import os
import random
import re
import shutil
import socket
import time

import pytest

from artifact_loader import CacheError, IntegrityError, Registry, StoreUnavailable
from artifact_loader.publish.publisher import publish
from artifact_loader.store.index import BlockRef, Index
from kernel_meta.model import Blob, Contents, Draft
from tests.support import server as faults
from tests.support.server import serve
from tests.support.tables import grid_rows, image_of, make_draft, sha256

pytestmark = pytest.mark.usefixtures("no_pauses")
KINDS = ("tables", "indexes", "blocks")
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def reads_right(entry):
    return entry.read() == image_of(entry.symbol)


def test_three_requests_for_the_first_kernel_then_at_most_one(server, entry):
    assert reads_right(entry())
    assert [path.split("/")[2] for path in server.requests] == list(KINDS)
    assert reads_right(entry(head_dim=64)) and server.count() == 3
    assert reads_right(entry(arch="sm_80")) and server.count() == 4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (faults.status(404), StoreUnavailable, "HTTP 404"),
        (faults.status(401), StoreUnavailable, "HTTP 401; give credentials"),
        (faults.status(503), StoreUnavailable, "HTTP 503"),
        (faults.cut, StoreUnavailable, "cut short"),
        (faults.dropped, StoreUnavailable, "dropped"),
        (faults.altered, IntegrityError, "corrupt"),
        (faults.html_page, IntegrityError, "HTML page"),
        (faults.instead(LFS), IntegrityError, "LFS pointer"),
        (faults.instead(b""), IntegrityError, "empty"),
    ],
)
def test_a_bad_answer_is_a_typed_error_and_leaves_nothing(
    server, entry, cache_folder, kind, answer, error, message
):
    server.fail(kind, answer)
    with pytest.raises(error, match=f"{server.url}: v1/{kind}/.*{message}"):
        entry().read()
    assert files(cache_folder / "v1" / kind) == []
    server.fail(kind, None)
    assert reads_right(entry())


@pytest.mark.parametrize("code", [401, 404])
def test_a_final_answer_is_not_asked_again(server, entry, code):
    server.fail("blocks", faults.status(code))
    with pytest.raises(StoreUnavailable):
        entry().read()
    assert server.count("blocks") == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("answer", [*map(faults.status, (403, 429, 503)), faults.cut])
def test_a_passing_fault_is_retried(server, entry, kind, answer):
    server.fail(kind, answer, times=3)
    assert reads_right(entry())
    assert server.count(kind) == 4


def test_retry_after_is_honoured_up_to_a_deadline(server, entry, monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    server.fail("tables", faults.status(429, Retry_After=7), times=1)
    found = entry()
    assert [round(pause) for pause in pauses] == [7]
    server.fail("blocks", faults.status(503, Retry_After="Fri, 01 Jan 2100 00:00:00 GMT"))
    with pytest.raises(StoreUnavailable, match="503"):
        found.read()
    assert server.count("blocks") == 1


@pytest.mark.parametrize(
    ("kind", "answer", "message"),
    [
        ("blocks", faults.endless(), "larger than"),
        ("blocks", faults.slow(2), "stalled"),
        ("tables", faults.endless(pause=0.02, chunk=b"x"), "less than 1024 bytes a second"),
        ("tables", faults.endless(302, Location="/elsewhere"), "HTTP 404"),
    ],
)
def test_no_answer_goes_on_for_ever(server, entry, monkeypatch, kind, answer, message):
    monkeypatch.setenv("ARTIFACT_LOADER_TIMEOUT", "0.4")
    server.fail(kind, answer)
    with pytest.raises((StoreUnavailable, IntegrityError), match=message):
        entry().read()


@pytest.mark.parametrize("answer", [faults.status(404), faults.status(503), faults.html_page])
def test_mirrors_are_tried_in_order(manifest, server, entry, monkeypatch, answer):
    with serve(manifest.parent / "store") as second:
        monkeypatch.setenv("ARTIFACT_LOADER_STORES", f"{server.url}, {second.url}")
        server.fail("blocks", answer)
        assert reads_right(entry())
    assert (server.count(), second.count(), second.count("blocks")) == (3, 1, 1)


def test_a_dead_mirror_is_waited_for_once(manifest, server, entry, monkeypatch):
    monkeypatch.setenv("ARTIFACT_LOADER_TIMEOUT", "0.5")
    with serve(manifest.parent / "store") as dead:
        dead.fail("", lambda handler, body: time.sleep(2))
        monkeypatch.setenv("ARTIFACT_LOADER_STORES", f"{dead.url},{server.url}")
        server.fail("blocks", faults.status(503), times=2)
        assert all(map(reads_right, entry().family))
    assert dead.count() == 1


def test_a_mirror_packed_in_another_way_serves_the_same_pin(manifest, server, entry, monkeypatch):
    assert reads_right(entry(arch="sm_80"))
    monkeypatch.setattr("artifact_loader.publish.similarity._MAX_MEMBERS", 2)
    shutil.rmtree(server.folder)
    publish([make_draft(grid_rows())], server.folder)
    assert reads_right(entry())
    monkeypatch.setenv("ARTIFACT_LOADER_OFFLINE", "1")
    assert reads_right(entry(arch="sm_80", head_dim=64)), "the first mirror's block still serves"


def test_a_lying_index_gives_no_wrong_bytes_and_is_outlived(server, entry):
    other = next(p for p in files(server.folder / "v1/blocks") if b"sm_90a" not in p.read_bytes())
    blocks = [BlockRef(other.name, other.stat().st_size, tuple(range(16)))]
    server.fail("indexes", faults.instead(Index("fmha", blocks).encode()))
    outcomes = []
    for found in entry().family:
        try:
            outcomes.append(reads_right(found))
        except IntegrityError:
            outcomes.append("refused")
    assert sorted(outcomes, key=str) == [True] * 8 + ["refused"] * 8
    server.fail("indexes", None)
    assert all(map(reads_right, entry().family))


@pytest.mark.parametrize("kind", KINDS)
def test_a_corrupt_cache_heals_with_one_request(server, entry, cache_folder, kind):
    entry().read()
    for path in files(cache_folder / "v1/blobs") + files(cache_folder / "v1" / kind):
        flip(path)
    server.requests.clear()
    assert reads_right(entry())
    assert server.count() == server.count(kind) == 1


def test_offline_opens_no_socket_and_says_what_to_run(server, entry, cache_folder, monkeypatch):
    entry().read()
    monkeypatch.setenv("ARTIFACT_LOADER_OFFLINE", "1")
    monkeypatch.setattr(socket, "socket", None)
    assert reads_right(entry()) and reads_right(entry(head_dim=64))
    with pytest.raises(StoreUnavailable, match=r"artifact-sync pull -m .* --arch sm_80"):
        entry(arch="sm_80").read()
    flip(*files(cache_folder / "v1/blocks"))
    shutil.rmtree(cache_folder / "v1/blobs")
    with pytest.raises(IntegrityError, match=r"(?s)corrupt.*repair.*artifact-sync pull"):
        [found.read() for found in entry().family.select(arch="sm_90")]


def test_a_local_store_is_read_in_place_even_with_no_cache(manifest, entry, monkeypatch):
    before = files(manifest.parent)
    monkeypatch.setenv("ARTIFACT_LOADER_CACHE", str(manifest / "under a file"))
    assert reads_right(entry())
    assert files(manifest.parent) == before


def test_a_file_under_a_blobs_name_is_not_trusted(manifest, entry):
    shutil.rmtree(manifest.parent / "store/v1/blocks")
    (manifest.parent / "store/v1/blobs").mkdir()
    (manifest.parent / "store/v1/blobs" / entry().sha256).write_bytes(b"other bytes")
    with pytest.raises(IntegrityError):
        entry().read()


def test_the_log_says_which_source_supplied_a_kernel(server, entry, monkeypatch, caplog, tmp_path):
    found = entry()
    (tmp_path / "override/v1/blobs").mkdir(parents=True)
    (tmp_path / "override/v1/blobs" / found.sha256).write_bytes(b"other bytes")
    monkeypatch.setenv("ARTIFACT_LOADER_STORES", f"{tmp_path}/override,{server.url}")
    caplog.set_level("DEBUG", "artifact_loader")
    assert reads_right(entry())
    assert f"override: v1/blobs/{found.sha256}: corrupt" in caplog.text
    assert re.search(f"{server.url}: v1/blocks/.*: done", caplog.text)


def test_a_full_disk_is_a_typed_error(server, entry, cache_folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(CacheError, match="No space left"):
        patch.setattr(os, "fsync", full)
        entry().read()
    assert files(cache_folder) == []
    assert reads_right(entry())


def test_a_name_that_is_stale_after_the_rename_is_not_needed(server, entry, monkeypatch):
    monkeypatch.setattr(os, "replace", lambda temporary, final: os.unlink(temporary))
    assert reads_right(entry())


def test_two_releases_live_side_by_side(manifest, server, entry, monkeypatch):
    newer = manifest.with_name("newer.toml")
    publish([make_draft(grid_rows(head_dims=(64, 128, 256)))], server.folder, newer)
    assert all(map(reads_right, entry().family))
    server.requests.clear()
    assert all(map(reads_right, Registry(newer)["fmha"]))
    assert server.count("blocks") == 2, "only the new head dim is downloaded"
    monkeypatch.setenv("ARTIFACT_LOADER_OFFLINE", "1")
    assert all(map(reads_right, entry().family))


@pytest.mark.parametrize(("has_ranges", "offsets"), [(True, [0, 2, 4]), (False, [0, 2, 0])])
def test_a_large_block_that_is_cut_goes_on_where_it_was(server, tmp_path, has_ranges, offsets):
    blob, mib = random.Random(0).randbytes(5 << 20), 1 << 20
    contents = Contents("big", [], [], [Blob(sha256(blob), len(blob))])
    publish([Draft(contents, lambda digest: blob)], server.folder, tmp_path / "big.toml")
    asked = []

    def two_mib_at_most(handler, body):
        asked.append(int(handler.headers.get("Range", "bytes=0-")[6:-1]))
        start = asked[-1] if has_ranges else 0
        headers = {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"} if start else {}
        handler.answer(206 if start else 200, body[start:][: 2 * mib], headers, len(body) - start)
        handler.close_connection = True

    server.fail("blocks", two_mib_at_most, times=3 if has_ranges else 2)
    assert Registry(tmp_path / "big.toml").read(sha256(blob)) == blob
    ranges = [headers.get("Range", "bytes=0-") for headers in server.headers[2:]]
    assert ranges == [f"bytes={offset * mib}-" for offset in offsets]


def test_a_lazy_read_flushes_only_the_table(server, entry, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", flushed.append)
    assert all(map(reads_right, entry().family))
    assert len(flushed) == 1
