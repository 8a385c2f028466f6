import os
import threading

import pytest

from artifact_loader import Registry
from artifact_loader.publish.publisher import publish
from artifact_loader.settings import read_settings
from artifact_loader.sync.garbage import collect
from tests.support.syncing import all_read_right, entries, flip, objects, snapshot
from tests.support.tables import make_draft, make_row


def test_it_keeps_what_the_manifests_pin(manifest, server, sync, cache_folder):
    sync("pull", "-m", "newer.toml")
    sync("pull", "-m", manifest)
    assert all_read_right(entries("newer.toml"))
    before, _ = snapshot(cache_folder), server.requests.clear()
    assert sync("gc", "-m", manifest, "-m", "newer.toml", "--json").data["removed_files"] == 0
    planned = sync("gc", "-m", manifest, "--dry-run", "--json").data
    assert snapshot(cache_folder) == before
    assert sync("gc", "-m", manifest, "--json").data == planned | {"dry_run": False}
    assert planned["removed_files"] == 5 + 20 + 3, "blocks, unpacked blobs, and the table's files"
    sync("verify", "-m", manifest)
    assert server.requests == []


def test_a_pin_that_has_not_arrived_keeps_the_release_before_it(
    manifest, server, sync, cache_folder
):
    sync("pull", "-m", manifest)
    assert sync("gc", "-m", "newer.toml", "--json").data["removed_files"] == 0
    for path in objects(cache_folder, "tables") + objects(cache_folder, "blobs"):
        flip(path)
    before = snapshot(cache_folder)
    assert "corrupt" in sync("gc", "-m", manifest, code=1).err
    assert snapshot(cache_folder) == before


def test_a_size_takes_the_least_recent_and_never_what_is_pinned(
    manifest, server, sync, cache_folder
):
    sync("pull", "-m", "newer.toml")
    os.utime(oldest := objects(cache_folder, "blocks")[3], (1, 1))
    size = sync("status", "--json").data["bytes"]
    assert sync("gc", f"--max-size={size - 1}", "--json").data["removed_files"] == 1
    assert not oldest.exists()
    sync("pull", "-m", manifest)
    assert "is more than 1 B" in sync("gc", "-m", manifest, "--max-size=1").err
    sync("verify", "-m", manifest)


def test_it_removes_only_our_own_files(manifest, sync, cache_folder):
    sync("pull", "-m", manifest)
    blocks = cache_folder / "v1/blocks"
    (blocks / ("a" * 64)).symlink_to(manifest)
    (blocks / ("b" * 64)).mkdir()
    others = [cache_folder / "notes", blocks / "notes", blocks / ("b" * 64) / ("c" * 64)]
    being_written, abandoned = (blocks / f".{digit * 16}.partial" for digit in "01")
    for path in [*others, being_written, abandoned]:
        path.write_text("x")
        if path != being_written:
            os.utime(path, (1, 1))
    assert sync("gc", "--json").data["removed_files"] == 1
    sync("gc", "--max-size=0")
    assert set(snapshot(cache_folder)) == {*others, being_written, blocks / ("a" * 64)}


def test_readers_run_beside_it(manifest, server):
    done, removed = threading.Event(), []

    def collector():
        while not done.wait(0.001):
            removed.append(collect(read_settings(), max_bytes=0).removed_files)

    thread = threading.Thread(target=collector)
    thread.start()
    try:
        assert all(all_read_right(list(Registry(manifest)["fmha"])) for _ in range(3))
    finally:
        done.set()
        thread.join()
    assert sum(removed) > 40


def test_it_removes_an_abandoned_import_and_no_strangers_folder(sync, cache_folder):
    ours = cache_folder / "v1/imports" / f".{'0' * 16}.partial"
    others = [cache_folder / ".import-vacation", ours.with_name(".photos")]
    for folder in [ours, *others]:
        folder.mkdir(parents=True)
        (folder / "file").write_text("x")
        os.utime(folder, (1, 1))
    assert sync("gc", "--dry-run", "--json").data["removed_files"] == 1
    assert sync("gc", "--json").data["removed_files"] == 1
    assert {path.parent for path in snapshot(cache_folder)} == set(others)


@pytest.mark.parametrize("history", ["published", "unmarked", "export", "once a cache"])
def test_a_store_that_is_named_as_the_cache_is_spared(manifest, sync, monkeypatch, history):
    folder = "store" if history in ("published", "unmarked") else "other"
    if history == "export":
        sync("export", "-m", manifest, folder, "--unpacked")
    if history in ("unmarked", "export"):
        os.rmdir(f"{folder}/v1/.store")
    monkeypatch.setenv("ARTIFACT_LOADER_CACHE", folder)
    assert all_read_right(entries(manifest))
    if history == "once a cache":
        sync("mirror", "-m", manifest, folder)
    before = snapshot(folder)
    assert "is also a store" in sync("gc", "--max-size=0", code=1).err
    assert snapshot(folder) == before


def test_a_cache_with_no_mark_is_collected(manifest, sync, cache_folder):
    sync("pull", "-m", manifest)
    (cache_folder / "v1/.cache").rmdir()
    assert sync("gc", "--max-size=0", "--json").data["kept_files"] == 0


def test_the_default_cache_needs_no_mark_or_unpacked_copy(manifest, sync, monkeypatch, tmp_path):
    monkeypatch.delenv("ARTIFACT_LOADER_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    os.renames("store/v1", "xdg/artifact-loader/v1")
    os.rmdir("xdg/artifact-loader/v1/.store")
    assert all_read_right(entries(manifest))
    assert sync("gc", "--max-size=0", "--json").data["kept_files"] == 0


@pytest.mark.parametrize("command", [["status"], ["gc", "--delete"]])
def test_a_mistyped_store_is_an_error(manifest, sync, command):
    assert "does not exist" in sync(*command, "-m", manifest, "--store=stroe", code=1).err
    assert not os.path.exists("stroe")


def one_kernel_never_changes(release):
    rows = [make_row("sm_80", head_dim=n and 10 * release + n) for n in range(8)]
    publish([make_draft(rows)], "store", "m.toml")


def test_old_releases_that_share_a_kernel_are_freed(sync, cache_folder):
    for release in range(4):
        one_kernel_never_changes(release)
        sync("pull", "-m", "m.toml")
        sync("mirror", "-m", "m.toml", "copy")
    sync("gc", "-m", "m.toml")
    sync("gc", "-m", "m.toml", "--store=copy", "--delete", "--min-age=0")
    assert len(objects(cache_folder, "blocks")) == len(objects("copy", "blocks")) == 1
    sync("verify", "-m", "m.toml", "--cache", "--store=copy")


def test_a_good_copy_does_not_go_in_favour_of_a_damaged_one(sync, cache_folder):
    one_kernel_never_changes(0)
    sync("pull", "-m", "m.toml")
    (good,) = objects(cache_folder, "blocks")
    one_kernel_never_changes(1)
    sync("pull", "-m", "m.toml")
    flip(*set(objects(cache_folder, "blocks")) - {good}, -1)
    sync("gc", "-m", "m.toml")
    assert good.exists()
