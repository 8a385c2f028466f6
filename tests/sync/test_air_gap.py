"""What crosses an air gap is whole: deltas, signatures, usage logs and bundles in use."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from artifact_loader import InputError, Registry
from artifact_loader.publish.publisher import publish
from artifact_loader.store.usage import read_misses, read_usage, record_miss, record_use
from artifact_loader.transports.bundle import BundleStore
from kernel_meta.arch import Device
from tests.support.syncing import HEADER, all_read_right, blobs_in, entries, release, snapshot
from tests.support.tables import make_draft, make_row, sha256


def log_of(path, found):
    Path(path).write_text("".join(f"fmha {entry.sha256}\n" for entry in found))
    return found


@pytest.mark.parametrize("since", ["old", "manifest.toml"])
def test_a_delta_carries_what_the_old_log_did_not_name(manifest, sync, air_gap, since):
    log_of("old.log", Registry(manifest)["fmha"].select("sm_90", head_dim=64))
    used = log_of("new.log", Registry("newer.toml")["fmha"].select("sm_90"))
    sync("export", "-m", manifest, "old", "--used=old.log")
    sync("export", "-m", "newer.toml", "new", "--used=new.log", "--since", since)
    assert len(blobs_in(BundleStore("new"))) == len(used) - (since == "old") * len(used) // 3
    air_gap()
    sync("import", "new", "old")
    assert all_read_right(Registry("newer.toml")["fmha"].select("sm_90"))


def test_a_delta_carries_a_device_that_the_old_bundle_lacked(manifest, sync, air_gap):
    sync("export", "-m", manifest, "old", "--arch=sm_80")
    sync("export", "-m", "newer.toml", "new", "--arch=sm_80,sm_90", "--since=old")
    air_gap()
    sync("import", "old", "new")
    sync("verify", "-m", "newer.toml", "--arch=sm_80,sm_90")


def test_each_delta_of_a_chain_needs_all_before_it(manifest, sync, air_gap):
    publish(release((64, 128, 256, 512)), "store", "newest.toml")
    sync("export", "-m", manifest, "1")
    sync("export", "-m", "newer.toml", "2", "--since=1")
    sync("export", "-m", "newest.toml", "3", "--since=2")
    added = {entry.sha256 for entry in Registry("newest.toml")["fmha"].select(head_dim=512)}
    assert blobs_in(BundleStore("3")) == added
    cache = air_gap()
    for bundles in (["3"], ["2", "3"], ["1", "3"]):
        told = sync("import", *bundles, "--save-manifest=far.toml", code=1).err
        assert "import the earlier bundle first" in told
        assert not cache.exists() and not os.path.exists("far.toml")
    for name in "123":
        sync("import", name, "--save-manifest=far.toml")
    sync("verify", "-m", "far.toml", "--cache")


def test_a_base_may_be_read_in_place(manifest, sync, air_gap, monkeypatch):
    sync("export", "-m", manifest, "old")
    sync("export", "-m", "newer.toml", "new", "--since=old")
    air_gap()
    monkeypatch.setenv("ARTIFACT_LOADER_STORES", "old")
    sync("import", "new")
    assert all_read_right(entries("newer.toml"))


@pytest.mark.parametrize("words", ["--requirements=r.toml", "--used=log"])
def test_the_build_that_a_newer_driver_picks_comes_along(sync, air_gap, words):
    rows = [make_row("sm_90", symbol=f"k{v}")._replace(min_driver=v) for v in (12000, 13000)]
    publish([make_draft([*rows, make_row("sm_80")])], "store", "m.toml")
    Path("r.toml").write_text('[[require]]\nfamily = "fmha"\narch = "sm_90"\nmin_driver = "12.8"\n')
    log_of("log", rows[:1])
    sync("export", "-m", "m.toml", "b", words)
    assert blobs_in(BundleStore("b")) == {row.sha256 for row in rows}
    air_gap()
    for driver in (12080, 13000):
        assert all_read_right(Registry("b")["fmha"].select(Device("sm_90", driver)))


def test_requirements_bring_the_headers_that_their_kernels_need(manifest, sync):
    Path("r.toml").write_text('[[require]]\nfamily = "fmha"\narch = "sm_90"\n')
    sync("export", "-m", manifest, "b", "--requirements=r.toml")
    assert sha256(HEADER) in blobs_in(BundleStore("b"))


@pytest.mark.parametrize("size", [(), ("--max-size=9kB",), ("--max-size=500",)])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_running_job_outlasts_a_new_export(manifest, sync, monkeypatch, size, in_place):
    sync("export", "-m", manifest, "b", *size)
    with monkeypatch.context() as patch:
        patch.setenv("ARTIFACT_LOADER_CACHE", "node")
        job = Registry("b")
    first, *rest = job["fmha"]
    assert all_read_right([first])
    os.mkdir("next")
    sync("export", "-m", "newer.toml", "next/b" if in_place else "b", *size)
    for path in Path("next").iterdir():
        shutil.copyfile(path, path.name)
    assert all_read_right([*rest, *job["gemm"]])


def test_a_running_job_keeps_what_the_new_bundle_dropped(manifest, sync, monkeypatch):
    sync("export", "-m", manifest, "b")
    with monkeypatch.context() as patch:
        patch.setenv("ARTIFACT_LOADER_CACHE", "node")
        job = Registry("b")
    sync("export", "-m", manifest, "b", "--arch=sm_80", "--family=fmha")
    assert all_read_right([*job["fmha"], *job["gemm"]])


@pytest.fixture
def signed(manifest, sync):
    sync("keygen", "key")
    sync("sign", "-m", manifest, "--key=key")


def test_a_stale_signature_never_travels(manifest, signed, sync):
    sync("export", "-m", manifest, "site/")
    sync("export", "-m", "newer.toml", "site/")
    assert not os.path.exists("site/manifest.toml.sig")
    stale = Path("manifest.toml.sig").read_text()
    Path("newer.toml.sig").write_text(stale)
    assert "sign it again" in sync("export", "-m", "newer.toml", "b", code=1).err
    sync("keygen", "other")
    sync("sign", "-m", "newer.toml", "--key=other")
    valid = Path("newer.toml.sig").read_text()
    Path("newer.toml.sig").write_text(stale + valid)
    sync("export", "-m", "newer.toml", "site/")
    assert Path("site/manifest.toml.sig").read_text() == valid


def test_a_signature_holds_through_a_link_and_a_change_of_folder(signed, monkeypatch, tmp_path):
    monkeypatch.setenv("ARTIFACT_LOADER_TRUSTED_KEYS", str(tmp_path / "key.pub"))
    Path("link.toml").symlink_to("manifest.toml")
    registry = Registry("link.toml")
    monkeypatch.chdir("store")
    assert all_read_right(list(pickle.loads(pickle.dumps(registry))["gemm"]))


def test_a_key_is_rotated_as_the_guide_says(manifest, signed, sync, monkeypatch):
    sync("keygen", "next")
    keys = Path("next.pub").read_text() + "# the old one\n" + Path("key.pub").read_text()
    Path("trusted.pem").write_text(keys)
    monkeypatch.setenv("ARTIFACT_LOADER_TRUSTED_KEYS", "trusted.pem")
    sync("export", "-m", manifest, "before")
    sync("sign", "-m", manifest, "--key=next")
    monkeypatch.setenv("ARTIFACT_LOADER_TRUSTED_KEYS", "next.pub")
    sync("export", "-m", manifest, "after")
    sync("import", "after")
    assert "by no trusted key" in sync("import", "before", code=1).err


def test_many_ranks_leave_each_line_once(tmp_path):
    program = """
import json, sys
from artifact_loader.store.usage import record_miss, record_use
for n in range(50):
    record_use(sys.argv[1], "fmha", f"{n:064x}")
    record_miss(sys.argv[1], json.dumps({"n": n % 2, "text": "# " * 50_000}))"""
    ranks = [subprocess.Popen([sys.executable, "-c", program, tmp_path / "log"]) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert Path("log").read_bytes().count(b"\n") == 52
    assert len(read_usage("log")["fmha"]) == 50
    assert [text[:7] for text in read_misses("log")] == ['{"n": 0', '{"n": 1']


def test_a_log_may_be_long_restarted_or_saved_without_a_last_newline(tmp_path):
    log, a, b = tmp_path / "log", "a" * 64, "b" * 64
    log.write_text(f"fmha {a}\n" * 250_000 + "# mine")
    record_use(str(log), "fmha", b)
    assert read_usage(log) == {"fmha": {a, b}}
    log.write_text("")
    record_use(str(log), "fmha", a)
    record_miss(str(log), "{}")
    assert (read_usage(log), read_misses(log)) == ({"fmha": {a}}, ["{}"])


def test_a_log_is_not_added_to_another_file(manifest):
    before = snapshot(".")
    with pytest.raises(InputError, match="is not a usage log"):
        record_use(str(manifest), "fmha", "a" * 64)
    assert snapshot(".") == before


@pytest.mark.parametrize("order", ["123", "321", "231"])
def test_the_newest_manifest_is_saved_in_any_order_of_deltas(manifest, sync, air_gap, order):
    publish(release((64, 128, 256, 512)), "store", "newest.toml")
    sync("export", "-m", manifest, "1")
    sync("export", "-m", "newer.toml", "2", "--since=1")
    sync("export", "-m", "newest.toml", "3", "--since=2")
    air_gap()
    sync("import", *order, "--save-manifest=far.toml")
    assert Path("far.toml").read_text() == Path("newest.toml").read_text()


def test_a_delta_says_when_its_folder_lacks_the_base(manifest, sync):
    delta = ["export", "-m", "newer.toml", "--since", manifest]
    assert "blobs of its base" in sync(*delta, "alone/").err
    sync("export", "-m", manifest, "whole/")
    assert "blobs of its base" not in sync(*delta, "whole/").err


def test_a_folder_with_no_record_takes_the_next_release(manifest, sync):
    for name in (manifest, "newer.toml"):
        text = Path(name).read_text().replace('"store"', f'"{Path.cwd()}/store"')
        Path(name).write_text(text)
    sync("export", "-m", manifest, "folder/")
    shutil.rmtree("folder/v1/written")
    sync("export", "-m", "newer.toml", "folder/")
    assert Path("folder/manifest.toml").read_text() == text
    shutil.copy(manifest, "store/manifest.toml")
    assert "exists and is not" in sync("export", "-m", "newer.toml", "store/", code=1).err


def test_a_bundle_lists_its_releases(manifest, sync):
    sync("export", "-m", manifest, "-m", "newer.toml", "--family=fmha", "both.zip")
    assert "2 releases" in sync("status", "--store=both.zip").out
    told = sync("export", "-m", manifest, "both.zip", "--format=folder", code=1).err
    assert "is a file" in told
