import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from artifact_loader import ArtifactError, Registry, StoreUnavailable
from artifact_loader.settings import read_settings
from artifact_loader.sync.bundles import import_exports, verify_bundles
from artifact_loader.sync.meter import Meter
from artifact_loader.transports.bundle import SEAL_START, BundleStore
from tests.support.fuzz import mutations
from tests.support.syncing import all_read_right, blobs_in, entries, flip, objects, snapshot
from tests.support.tables import image_of, sha256


def sealed(data):
    return data[:-64] + hashlib.sha256(data[:-64]).hexdigest().encode()


def rewrite(path, change, seal=SEAL_START):
    """As someone who knows the format would."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = seal + bytes(64)
        for name, data in members.items():
            archive.writestr(name, data)
    Path(path).write_bytes(sealed(Path(path).read_bytes()))


def import_bundle(path):
    import_exports(verify_bundles([path], read_settings(), Meter()), Meter())


def first(members, kind):
    return next(name for name in members if kind in name)


def test_across_an_air_gap(manifest, server, sync, air_gap):
    sync("export", "-m", manifest, "out/bundle", "--arch=sm_103")
    assert os.listdir("out") == ["bundle"]
    air_gap()
    sync("import", "out/bundle", "--save-manifest=far.toml")
    assert Path("far.toml").read_text() == manifest.read_text()
    sync("verify", "-m", "far.toml", "--arch=sm_103", "--cache")
    fmha = Registry("far.toml")["fmha"]
    assert all_read_right(fmha.select("sm_103"))
    with pytest.raises(StoreUnavailable, match=r"artifact-sync pull -m far\.toml .*sm_80"):
        fmha.select("sm_80")[0].read()
    assert sync("import", "out/bundle", "--json").data["bundles"][0]["files"] == 0


def test_the_same_choice_gives_the_same_bytes(manifest, sync):
    for name in "ab":
        sync("export", "-m", manifest, name, "--where=causal=true")
    assert Path("a").read_bytes() == Path("b").read_bytes()
    assert zipfile.ZipFile("a").testzip() is None


@pytest.mark.parametrize("words", ["it", "it --max-size=9kB", "it --format=folder"])
def test_an_export_serves_in_place_with_nowhere_to_write(
    manifest, sync, air_gap, monkeypatch, words
):
    sync("export", "-m", manifest, *words.split())
    air_gap()
    monkeypatch.delenv("ARTIFACT_LOADER_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(manifest / "under a file"))
    before = snapshot(".")
    assert all_read_right(entries("it"))
    sync("verify", "-m", "it")
    monkeypatch.setenv("ARTIFACT_LOADER_STORES", "it")
    assert all_read_right(entries(manifest))
    sync("verify", "-m", manifest)
    assert snapshot(".") == before


def test_hits_come_from_a_seed_and_misses_land_in_the_cache(
    manifest, server, sync, monkeypatch, tmp_path
):
    sync("export", "-m", manifest, "seed/", "--arch=sm_90")
    monkeypatch.setenv("ARTIFACT_LOADER_CACHE", str(tmp_path / "overlay"))
    monkeypatch.setenv("ARTIFACT_LOADER_STORES", f"seed,{server.url}")
    before, _ = snapshot("seed"), server.requests.clear()
    fmha = Registry(manifest)["fmha"]
    assert all_read_right(fmha.select("sm_90")) and server.requests == []
    assert all_read_right(fmha.select("sm_80")) and server.count() == 2
    assert len(objects("overlay", "blocks")) == 1 and snapshot("seed") == before


def test_exports_to_one_folder_add_up(manifest, sync):
    sync("export", "-m", manifest, "plain", "--arch=sm_80", "--unpacked")
    sync("export", "-m", manifest, "plain", "--where=n=2", "--unpacked")
    for filters in ("--arch=sm_80", "--where=n=2"):
        sync("verify", "-m", "plain", filters)
    assert len(objects("plain", "blobs")) == 8 + 1 + 3 + 1 + 2
    assert all(sha256(path.read_bytes()) == path.name for path in objects("plain", "blobs"))
    shutil.rmtree("plain/v1/blocks")
    assert all_read_right(Registry("plain")["fmha"].select("sm_80"))


@pytest.mark.parametrize("given", ["b", "b.0002", "b b.0001 b.0002"])
def test_parts_are_under_the_cap(manifest, sync, air_gap, given):
    sync("export", "-m", manifest, "b", "--max-size=4kB")
    files = sync("export", "-m", manifest, "b", "--max-size=10KiB", "--json").data["files"]
    assert sorted(files) == sorted(path.name for path in Path().glob("b*")), "old parts are gone"
    assert len(files) > 3 and max(files.values()) == 10240
    subprocess.run("sha256sum -c b && cat b.* > whole", shell=True, check=True, capture_output=True)
    air_gap()
    sync("verify", "-m", "whole")
    assert len(sync("import", *given.split(), "--json").data["bundles"]) == 1
    assert all_read_right(entries(manifest))


@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_damaged_part_is_named(manifest, sync, air_gap, harm):
    sync("export", "-m", manifest, "b", "--max-size=10kB")
    cache = air_gap()
    harm(Path("b.0002"))
    assert "b.0002" in sync("import", "b", code=1).err
    assert "b.0002" in sync("verify", "-m", manifest, "--store=b", code=1).out
    assert not cache.exists()


def test_parts_without_their_list(manifest, sync):
    sync("export", "-m", manifest, "b", "--max-size=10kB")
    os.unlink("b")
    assert "list of its parts" in sync("import", "b.0001", code=1).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update({"../escaped": b"x"}), "'../escaped', which is no store object"),
        (lambda m: m.update({f"v1/blocks/../../{'a' * 64}": b"x"}), "no store object"),
        (lambda m: m.update({"/absolute": b"x"}), "no store object"),
        (lambda m: m.update({first(m, "blocks"): m[first(m, "blocks")][:-1]}), "corrupt"),
        (lambda m: m.update({first(m, "tables"): b"<html>"}), "HTML page"),
        (lambda m: m.pop(first(m, "blocks")), "lacks"),
        (lambda m: m.pop(first(m, "indexes")), "not in the bundle"),
        (lambda m: m.pop(first(m, "tables")), "not in the bundle"),
        (lambda m: m.pop("manifest.toml"), "not in the bundle"),
    ],
)
def test_a_crafted_bundle_leaves_the_cache_as_it_was(manifest, sync, cache_folder, change, message):
    sync("pull", "-m", manifest, "--family=gemm")
    sync("export", "-m", manifest, "b")
    rewrite("b", change)
    before = snapshot(cache_folder.parent), snapshot(".")
    assert message in sync("import", "b", code=1).err
    assert (snapshot(cache_folder.parent), snapshot(".")) == before


def test_other_files_and_newer_formats(manifest, sync):
    sync("export", "-m", manifest, "b")
    rewrite("b", lambda members: None, seal=b"artifact-loader bundle 2 sha256 ")
    assert "upgrade" in sync("import", "b", code=1).err
    assert "no bundle" in sync("import", manifest, code=1).err
    assert "No such file" in sync("import", "absent", code=1).err
    assert "is not a bundle" in sync("export", "-m", manifest, manifest, code=1).err


def test_an_output_that_is_a_pipe_or_a_link_stays_one(manifest, sync):
    os.mkfifo("pipe")
    assert "is not a bundle" in sync("export", "-m", manifest, "pipe", code=1).err
    for name in ("bundle", "saved"):
        Path(name).symlink_to(f"real-{name}")
    sync("export", "-m", manifest, "bundle")
    sync("import", "bundle", "--save-manifest=saved")
    assert Path("pipe").is_fifo() and Path("bundle").is_symlink() and Path("saved").is_symlink()
    sync("verify", "-m", "real-saved", "--store=real-bundle")


def test_any_damage_gives_a_typed_error_or_right_bytes(manifest, sync, cache_folder):
    sync("export", "-m", manifest, "b", "--where=n=1", "--family=gemm")
    intact, refused = Path("b").read_bytes(), 0
    # The block is most of the file and has its own fuzzing, so the ZIP's directory gets a share.
    tails = (intact[:-600] + tail for tail in mutations(intact[-600:], 150))
    for damaged in [*mutations(intact, 150), *tails]:
        Path("b").write_bytes(damaged)
        shutil.rmtree(cache_folder, ignore_errors=True)
        if damaged != intact:
            with pytest.raises(ArtifactError):
                import_bundle("b")
            assert not cache_folder.exists()
        Path("b").write_bytes(sealed(damaged))
        try:
            import_bundle("b")
        except ArtifactError:
            assert not cache_folder.exists()
        try:
            found = Registry("b")["gemm"].resolve(arch="sm_90", n=1)
            assert found.read() == image_of("gemm_sm_90a_1")
        except ArtifactError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("filters", [(), ("--where=causal=true", "--arch=sm_90")])
@pytest.mark.parametrize("in_place", [False, True])
def test_since_carries_only_what_is_new(manifest, sync, air_gap, monkeypatch, filters, in_place):
    sync("export", "-m", manifest, "old", *filters)
    sync("export", "-m", "newer.toml", "new", "--since", "old" if in_place else manifest, *filters)
    newest = {e.sha256 for e in Registry("newer.toml")["fmha"].select(head_dim=256)}
    assert blobs_in(BundleStore("new")) <= newest
    air_gap()
    if in_place:
        monkeypatch.setenv("ARTIFACT_LOADER_STORES", "new,old")
    else:
        assert "lacks" in sync("import", "new", code=1).err
        sync("verify", "-m", "newer.toml", *filters, code=1)
        sync("import", "old")
        sync("import", "new")
    sync("verify", "-m", "newer.toml", *filters)
    found = Registry("newer.toml")["fmha"].select("sm_90", causal=True)
    assert all(entry.is_local for entry in found) and all_read_right(found)


def test_a_failed_export_leaves_nothing(manifest, sync):
    for path in objects("store", "blocks"):
        flip(path)
    assert "corrupt" in sync("export", "-m", manifest, "out/b", code=1).err
    assert os.listdir("out") == []


def test_an_export_carries_no_secret(manifest, sync):
    manifest.write_text(manifest.read_text().replace('"]', '", "https://me:s3cret@k.example"]'))
    told = sync("export", "-m", manifest, "b", code=1).err
    assert "holds credentials" in told and "s3cret" not in told


def test_data_wheels_are_found_and_match_by_hash(manifest, server, sync, monkeypatch, tmp_path):
    wheels = sync("export", "-m", manifest, "w", "--format=wheels", "--json").data["files"]
    names = [Path(wheel).name.split("-")[0].removeprefix("manifest_kernels_") for wheel in wheels]
    assert sorted(names) == ["sm_100", "sm_103", "sm_80", "sm_90"]
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--disable-pip-version-check"]
    wheel = next(wheel for wheel in wheels if "sm_103" in wheel)
    subprocess.run([*pip, "--target=site", wheel], check=True, capture_output=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("ARTIFACT_LOADER_CACHE", str(tmp_path / "newer-cache"))
    server.requests.clear()
    assert all_read_right(Registry("newer.toml")["fmha"].select("sm_103", head_dim=64))
    assert server.count() == server.count("tables") == 1
    assert sync("pull", "-m", "newer.toml", "--arch=sm_103")
    assert server.count("blocks") == 2, "only the new head dim"
    monkeypatch.setenv("ARTIFACT_LOADER_CACHE", str(tmp_path / "empty-cache"))
    monkeypatch.setenv("ARTIFACT_LOADER_OFFLINE", "1")
    assert all_read_right(Registry(manifest)["fmha"].select("sm_103"))
    sync("verify", "-m", manifest, "--arch=sm_103")
    sync("verify", "-m", manifest, "--arch=sm_100", code=1)


@pytest.mark.parametrize(
    "words",
    ["--max-size=lots", "--max-size=0", "--format=folder --max-size=1GB", "--version=1"],
)
def test_wrong_usage(manifest, sync, words):
    sync("export", "-m", manifest, "b", *words.split(), code=2)
