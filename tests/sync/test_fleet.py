"""pull, verify, status, mirror, gc, doctor and serve, with several manifests at once."""

import shutil

import pytest

from artifact_loader.publish.publisher import publish
from tests.support.server import serve
from tests.support.syncing import all_read_right, entries, service
from tests.support.tables import grid_rows, make_draft

ALL = ("-m", "manifest.toml", "-m", "newer.toml", "-m", "other.toml")
BLOBS = 48 + 20 + 8


@pytest.fixture(autouse=True)
def other_library(manifest):
    """It has a store of its own, and a target that no other has."""
    publish([make_draft(grid_rows(("sm_120a",)), "other")], "other-store", "other.toml")


def test_one_cache_for_two_releases_and_two_libraries(sync, monkeypatch):
    assert sync("pull", *ALL, "--json").data["blobs"] == BLOBS
    shutil.rmtree("store"), shutil.rmtree("other-store")
    monkeypatch.setenv("ARTIFACT_LOADER_MANIFESTS", ",".join(ALL[1::2]))
    assert sync("verify", "--json").data["intact"] == BLOBS
    rows = sync("status", "--json").data["families"]
    assert sorted((row["family"], row["local"]) for row in rows) == [
        ("fmha", 42),
        ("fmha", 62),
        ("gemm", 6),
        ("other", 8),
    ]
    assert sync("pull", "--json").data["held_blobs"] == BLOBS
    assert sync("gc", "--json").data["removed_files"] == 0
    assert len(sync("doctor", "--json").data["families"]) == 4
    sync("gc", "-m", "other.toml")
    assert "the table of gemm" in sync("verify", code=1).out


@pytest.mark.parametrize("command", ["pull", "verify", "status", "mirror copy"])
def test_a_device_need_only_match_one_manifest(sync, command):
    sync(*command.split(), *ALL, "--arch=sm_120,sm_90")
    assert "gfx942 runs none" in sync(*command.split(), *ALL, "--arch=gfx942", code=1).err


def test_a_store_is_asked_only_for_what_its_manifests_pin(sync, tmp_path):
    with serve("store") as first, serve("other-store") as second:
        for name, url in (("manifest", first.url), ("newer", first.url), ("other", second.url)):
            path = tmp_path / f"{name}.toml"
            path.write_text(
                path.read_text().replace("other-store", "store").replace('"store"', f'"{url}"')
            )
        sync("pull", *ALL)
    for server in (first, second):
        assert len(set(server.requests)) == server.count()
        assert all((server.folder / path[1:]).exists() for path in server.requests)


def test_one_manifest_is_not_proved_by_anothers_store(sync):
    shutil.copytree("other-store", "store", dirs_exist_ok=True)
    shutil.rmtree("other-store")
    assert "the table of other" in sync("verify", *ALL, code=1).out
    assert "other: no intact table" in sync("status", *ALL).out


def test_one_mirror_holds_them_all(store, sync, monkeypatch):
    assert sync("mirror", store, *ALL, "--json").data["blobs"] == BLOBS
    assert sync("verify", *ALL, "--store", store, "--json").data["intact"] == BLOBS
    monkeypatch.setenv("ARTIFACT_LOADER_STORES", store)
    assert sync("pull", *ALL, "--json").data["blobs"] == BLOBS
    assert sync("doctor", *ALL, "--json").data["stores"] == {store: "has 4 of the 4 tables"}


def test_one_service_serves_them_all(monkeypatch):
    with service(*ALL) as url:
        monkeypatch.setenv("ARTIFACT_LOADER_STORES", url)
        assert all_read_right(entries("newer.toml") + entries("other.toml"))


def test_one_bundle_stands_for_them_all(sync, air_gap):
    sync("export", *ALL, "all.zip")
    air_gap()
    assert sync("verify", "-m", "all.zip", "--json").data["intact"] == BLOBS
    assert len(sync("status", "-m", "all.zip", "--json").data["families"]) == 4
    assert sync("pull", "-m", "all.zip", "--json").data["blobs"] == BLOBS
    assert sync("gc", "-m", "all.zip", "--json").data["removed_files"] == 0
    sync("verify", "-m", "all.zip", "--cache")
