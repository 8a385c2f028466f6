"""What is local never waits for a remote store, and a store that is down is waited for once."""

import shutil
import time

import pytest

from artifact_loader import Registry, StoreUnavailable
from artifact_loader.cli.main import artifact_sync
from artifact_loader.flashinfer import CubinLoader
from artifact_loader.publish.publisher import publish
from tests.support import server as faults
from tests.support.tables import grid_rows, image_of, make_draft, make_row, sha256


@pytest.fixture
def installed(manifest, tmp_path, monkeypatch):
    """A kernel of the manifest's last family, which alone is in a data wheel."""
    row = make_row("sm_90a", head_dim=7)
    publish([make_draft([row], "last")], tmp_path / "site/artifact_loader_data/wheel", manifest)
    monkeypatch.syspath_prepend(tmp_path / "site")
    return row


def test_an_installed_blob_waits_for_no_other_familys_table(manifest, server, installed):
    assert Registry(manifest).read(installed.sha256) == image_of(installed.symbol)
    assert server.requests == []


def test_nor_does_it_in_flashinfers_loader(manifest, server, installed, monkeypatch, tmp_path):
    loader = CubinLoader(manifest)
    assert loader.get_artifact("a.cubin", installed.sha256) == image_of(installed.symbol)
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository/b.cubin").write_bytes(b"other")
    monkeypatch.setenv("FLASHINFER_CUBINS_REPOSITORY", str(tmp_path / "repository"))
    assert CubinLoader(manifest).get_artifact("b.cubin", sha256(b"other")) == b"other"
    assert server.requests == []


def test_the_loader_records_a_kernel_that_it_has_unpacked(manifest, entry, monkeypatch, tmp_path):
    (found := entry()).read()
    monkeypatch.setenv("ARTIFACT_LOADER_USAGE_LOG", str(tmp_path / "log"))
    CubinLoader(manifest).get_artifact("a.cubin", found.sha256)
    assert found.sha256 in (tmp_path / "log").read_text()


def test_a_cached_block_of_another_release_comes_before_a_remote_store(manifest, server, entry):
    assert artifact_sync(["pull", "-m", str(manifest)]) == 0
    shutil.rmtree(server.folder)
    publish([make_draft(grid_rows(head_dims=(128,)))], server.folder, manifest)
    found, _ = entry(), server.requests.clear()
    assert found.read() == image_of(found.symbol)
    assert server.requests == []


def test_a_silent_store_is_not_waited_for_on_each_call(server, entry, monkeypatch):
    monkeypatch.setenv("ARTIFACT_LOADER_TIMEOUT", "0.3")
    found = entry()
    server.fail("", lambda handler, body: time.sleep(1))
    with pytest.raises(StoreUnavailable):
        found.read()
    server.requests.clear()
    for other in found.family:
        with pytest.raises(StoreUnavailable, match="not asked again yet, after: "):
            other.read()
    assert server.requests == []
    server.fail("", None)
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 61)
    assert found.read() == image_of(found.symbol)


def test_a_store_that_fails_quickly_is_asked_briefly_until_it_is_back(server, entry):
    found = entry()
    server.fail("", faults.status(503, Retry_After=600))
    with pytest.raises(StoreUnavailable):
        found.read()
    server.fail("", faults.status(503))
    server.requests.clear()
    with pytest.raises(StoreUnavailable, match="HTTP 503"):
        found.read()
    assert 1 <= server.count() <= 3
    server.fail("", None)
    assert found.read() == image_of(found.symbol)
