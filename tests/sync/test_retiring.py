"""`status --store` and `gc --store`, on a folder, SeaweedFS and docker-registry."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from artifact_loader import Registry, StoreUnavailable
from artifact_loader.cli.main import artifact_sync
from artifact_loader.publish import publisher
from artifact_loader.publish.publisher import publish
from artifact_loader.settings import read_settings
from artifact_loader.store import destination
from artifact_loader.store.destination import Destination, open_destination
from artifact_loader.transports import open_store
from tests.support import real_servers
from tests.support.syncing import flip, objects, snapshot
from tests.support.tables import grid_rows, make_draft

NOW = ("--delete", "--min-age=0")


def names(store):
    opened = open_store(store, read_settings())
    kinds = ("tables", "indexes", "blocks", "gc")
    return {name for kind in kinds for name in opened.names(f"v1/{kind}")}


def small(*head_dims):
    return [make_draft(grid_rows(("sm_90a",), head_dims))]


def gc_now(store, manifest):
    assert artifact_sync(["gc", "--store", store, "-m", manifest, *NOW]) == 0


def test_it_lists_shows_and_deletes_only_when_told(store, sync):
    for manifest, head_dims in (("old", (32,)), ("mid", (64,)), ("new", (64, 128))):
        publish(small(*head_dims), store, f"{manifest}.toml")
    pins = {Registry(f"{name}.toml")["fmha"].pin: name for name in ("old", "mid", "new")}
    listed = sync("status", "--store", store, "-m", "new.toml", "--json").data["releases"]
    assert {pins[r["pin"]]: (r["held_blobs"], r["pinned"]) for r in listed} == {
        "old": (4, False),
        "mid": (4, False),
        "new": (8, True),
    }
    words, before = ("gc", "--store", store, "-m", "new.toml"), names(store)
    assert "spares 2 releases" in sync(*words, "--delete").out
    shown = sync(*words, "--min-age=0").out
    assert shown.count(": goes") == 2 and "add --delete" in shown and names(store) == before
    planned = sync(*words, "--min-age=0", "--json").data
    assert sync(*words, *NOW, "--json").data == planned | {"dry_run": False}
    assert len(before - names(store)) == planned["removed_files"]
    assert sum("blocks" in name for name in before - names(store)) == 1, "mid's block is shared"
    sync("verify", "-m", "new.toml", "--store", store)
    sync("verify", "-m", "old.toml", "--store", store, code=1)
    assert "1 release," in sync("status", "--store", store).out


@pytest.mark.parametrize("moment", ["reuse", "pin"])
def test_a_publisher_outlives_the_deletion_of_blocks_it_reused(store, sync, monkeypatch, moment):
    publish(small(64), store, "old.toml")
    publish(small(32), store, "kept.toml")
    owner, name = (Destination, "merge_index") if moment == "reuse" else (publisher, "write_pins")
    real = getattr(owner, name)

    def collect_first(*args, **kwargs):
        monkeypatch.setattr(owner, name, real)
        gc_now(store, "kept.toml")
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, collect_first)
    publish(small(64, 128), store, "new.toml")
    listed = sync("status", "--store", store, "--json").data["releases"]
    assert sorted(one["held_blobs"] for one in listed) == [4, 8]
    sync("verify", "-m", "new.toml", "-m", "kept.toml", "--store", store)


def test_a_publisher_waits_for_a_collector_that_has_made_its_plan(store, sync, monkeypatch):
    publish(small(64), store, "m.toml")
    publish(small(32), store, "m.toml")
    planned, waiting = threading.Event(), threading.Event()
    kind, real_wait = type(open_store(store, read_settings())), Destination._await_notices
    real_delete = kind.delete

    def delete(self, name):
        planned.set()
        assert waiting.wait(60)
        real_delete(self, name)

    monkeypatch.setattr(kind, "delete", delete)
    monkeypatch.setattr(Destination, "_await_notices", lambda s: waiting.set() or real_wait(s))
    with ThreadPoolExecutor() as pool:
        collector = pool.submit(gc_now, store, "m.toml")
        assert planned.wait(60)
        publish(small(64, 128), store, "m.toml")
        collector.result()
    listed = sync("status", "--store", store, "-m", "m.toml", "--json").data["releases"]
    assert [one["held_blobs"] for one in listed if one["pinned"]] == [8]
    sync("verify", "-m", "m.toml", "--store", store)


def test_a_mirror_brings_back_a_retired_release(store, sync):
    publish(small(64), "origin", "old.toml")
    publish(small(32), "origin", "new.toml")
    sync("mirror", "origin", store)
    gc_now(store, "new.toml")
    sync("mirror", "origin", store)
    listed = sync("status", "--store", store, "--json").data["releases"]
    assert [one["held_blobs"] for one in listed] == [4, 4]


def test_a_collector_that_died_holds_a_publisher_up_once(manifest, monkeypatch):
    monkeypatch.setattr(destination, "_NOTICE_SECONDS", 0.1)
    open_store("store", read_settings()).write(f"v1/gc/{'0' * 64}", b"alive")
    publish(small(32), "store", manifest)
    assert objects("store", "gc") == []


def test_a_collector_that_cannot_renew_its_notice_stops(manifest, monkeypatch):
    before = snapshot("store")
    with open_destination("store", read_settings()).deleting() as delete:
        monkeypatch.setattr(destination, "_NOTICE_SECONDS", 0)
        with pytest.raises(StoreUnavailable, match="cannot renew"):
            delete(f"v1/blocks/{objects('store', 'blocks')[0].name}")
    assert snapshot("store") == before


def test_a_registry_that_forbids_deleting_is_left_usable(sync, monkeypatch):
    monkeypatch.setattr(destination, "_NOTICE_SECONDS", 1000)
    with real_servers.docker_registry(deletes=False) as server:
        store = f"oci+http://{server.host}/kernels"
        publish(small(64), store, "old.toml")
        publish(small(32), store, "new.toml")
        assert "cannot delete" in sync("gc", "--store", store, "-m", "new.toml", *NOW, code=1).err
        publish(small(128), store, "new.toml")
        sync("verify", "-m", "old.toml", "-m", "new.toml", "--store", store)


def test_age_decides_by_default_and_a_strangers_files_stay(manifest, sync):
    notes = [Path("store/v1/blocks/notes"), Path("store", "a" * 64)]
    for path in notes:
        path.write_text("mine")
    for path in snapshot("store"):
        os.utime(path, (1, 1))
    (unindexed := Path("store/v1/blocks", "b" * 64)).write_text("just written")
    assert (
        sync("gc", "--store=store", "-m", manifest, "--delete", "--json").data["removed_files"] == 7
    )
    assert all(path.exists() for path in [*notes, unindexed])


def test_it_deletes_nothing_when_it_cannot_tell_what_is_needed(manifest, sync):
    publish([make_draft(grid_rows(), "other")], "far", "other.toml")
    publish(small(32), "far", "next.toml")
    words = ("gc", "--store=store", *NOW)
    assert "give -m" in sync(*words, code=2).err
    assert "holds no family" in sync(*words, "-m", "other.toml", code=1).err
    assert "has not arrived" in sync(*words, "-m", "next.toml", manifest).out
    flip(Path("store/v1/indexes", Registry(manifest)["fmha"].pin))
    before = snapshot("store")
    assert "is damaged" in sync(*words, "-m", manifest, code=1).err
    assert snapshot("store") == before
    sync("verify", "-m", "newer.toml", "--store=store")


def test_an_exported_folder_keeps_the_older_blocks_that_it_needs(manifest, sync):
    sync("export", "-m", manifest, "seed/")
    sync("export", "-m", "newer.toml", "seed/", "--since", manifest)
    shutil.rmtree("store")
    assert sync("gc", "--store=seed", "-m", "newer.toml", *NOW, "--json").data["removed_files"] == 2
    sync("verify", "-m", "newer.toml", "--store=seed")


@pytest.mark.parametrize(
    "words",
    [
        "--delete",
        "--store=store --min-age=5",
        "--store=store --delete --dry-run",
        "--store=a --store=b",
    ],
)
def test_words_that_could_be_misread_are_refused(manifest, sync, words):
    before = snapshot("store")
    sync("gc", *words.split(), "-m", manifest, code=2)
    assert snapshot("store") == before
