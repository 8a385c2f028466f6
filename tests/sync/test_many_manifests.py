"""Naming several manifests, and carrying them in one export."""

import copy
import os
import pickle
from pathlib import Path

import pytest

from artifact_loader import InputError, IntegrityError, Registry
from artifact_loader.cli.main import artifact_sync, kernel_meta
from artifact_loader.manifest import read_manifest, read_manifests
from artifact_loader.publish.publisher import publish
from tests.support.syncing import all_read_right, entries
from tests.support.tables import grid_rows, make_draft

BOTH = ("-m", "manifest.toml", "-m", "amd/manifest.toml")


@pytest.fixture(autouse=True)
def second_library(manifest):
    publish([make_draft(grid_rows(["gfx942"], [64]), "moe")], "amd/store", "amd/manifest.toml")


@pytest.mark.parametrize("form", ["bundle", "folder"])
def test_one_export_carries_two_libraries(sync, air_gap, form):
    sync("export", *BOTH, "all", "--format", form, "--arch=sm_90,gfx942")
    air_gap()
    registry = Registry("all")
    assert list(registry) == ["fmha", "gemm", "moe"]
    assert all_read_right([*registry["moe"], *registry["gemm"].select("sm_90")])
    assert all_read_right(list(pickle.loads(pickle.dumps(registry))["moe"]))


def test_a_device_must_match_in_one_of_them(sync):
    assert "sm_120 runs none" in sync("export", *BOTH, "b", "--arch=gfx942,sm_120", code=1).err
    families = sync("export", *BOTH, "b", "--family=moe", "--json").data["families"]
    assert [family["family"] for family in families] == ["moe"]


def test_two_releases_travel_together_and_are_saved_apart(manifest, sync, air_gap):
    sync("export", *BOTH, "-m", "newer.toml", "all.zip")
    with pytest.raises(InputError, match=r"two releases of fmha, in manifest.toml and newer.toml"):
        Registry("all.zip")
    air_gap()
    sync("import", "all.zip", "--save-manifest=far/")
    assert sorted(os.listdir("far")) == ["manifest-2.toml", "manifest.toml", "newer.toml"]
    assert Path("far/newer.toml").read_text() == Path("newer.toml").read_text()
    assert all(all_read_right(entries(path)) for path in Path("far").iterdir())
    sync("import", "all.zip", "--save-manifest=set.toml")
    assert all(all_read_right(entries(one)) for one in read_manifests("set.toml"))


def test_each_one_needs_its_own_signature(sync, monkeypatch):
    key = sync("keygen", "key").out.strip()
    sync("sign", "-m", "manifest.toml", "--key=key")
    sync("export", *BOTH, "half")
    sync("sign", *BOTH, "--key=key")
    sync("export", *BOTH, "whole")
    monkeypatch.setenv("ARTIFACT_LOADER_TRUSTED_KEYS", key)
    assert "not signed" in sync("import", "half", code=1).err
    with pytest.raises(IntegrityError, match="not signed"):
        Registry("half")
    sync("import", "whole", "--save-manifest=far.toml")
    assert len(Registry("whole")) == len(Registry("far.toml")) == 3
    with pytest.raises(IntegrityError, match="was altered"):
        Registry(read_manifest("far.toml")._replace(pins=read_manifest("newer.toml").pins))


def test_a_name_in_a_set_cannot_leave_the_folder(sync):
    sync("export", *BOTH, "folder/")
    text = Path("folder/manifest.toml").read_text()
    Path("set.toml").write_text(text.replace('"manifest-2.toml"', '"../../.bashrc"'))
    sync("pull", "-m", "manifest.toml")
    sync("pull", "-m", "amd/manifest.toml")
    sync("export", "-m", "set.toml", "b")
    sync("import", "b", "--save-manifest=far/")
    assert sorted(os.listdir("far")) == ["_bashrc.toml", "manifest.toml"]


def test_later_exports_add_to_a_folder_and_a_release_replaces_the_last(sync):
    for path in ("manifest.toml", "amd/manifest.toml", "newer.toml", "newer.toml"):
        sync("export", "-m", path, "site/")
    pins = [one.pins for one in read_manifests("site")]
    assert pins == [read_manifest(path).pins for path in ("amd/manifest.toml", "newer.toml")]
    assert all_read_right(entries("site"))


def test_the_variable_is_the_default(sync, monkeypatch, capsys):
    assert "ARTIFACT_LOADER_MANIFESTS" in sync("export", "b", code=2).err
    monkeypatch.setenv("ARTIFACT_LOADER_MANIFESTS", "manifest.toml, amd/manifest.toml")
    sync("export", "b")
    monkeypatch.setenv("ARTIFACT_LOADER_MANIFESTS", "b")
    assert kernel_meta(["query", "moe"]) == 0
    sync("export", "-m", "newer.toml", "c")
    assert [len(read_manifests(path)) for path in "bc"] == [2, 1]


@pytest.mark.parametrize(
    "command",
    ["query", "report", "header", "check", "bump", "publish f --store=s", "import f --store=s"],
)
def test_a_command_that_takes_one_drops_none(command, monkeypatch, capsys):
    monkeypatch.setenv("ARTIFACT_LOADER_MANIFESTS", "manifest.toml,newer.toml")
    for words in (BOTH, ()):
        with pytest.raises(SystemExit, match="2"):
            kernel_meta([*command.split(), *words])
        assert "names 2 manifests" in capsys.readouterr().err


def test_installed_libraries_declare_theirs_and_are_not_imported(sync, monkeypatch, tmp_path):
    assert "no installed library" in sync("export", "--installed", "b", code=1).err
    Path("amd/__init__.py").write_text("raise SystemExit('imported')")
    Path("amd-1.0.dist-info").mkdir()
    Path("amd-1.0.dist-info/METADATA").write_text("Name: amd\nVersion: 1.0\n")
    points = Path("amd-1.0.dist-info/entry_points.txt")
    points.write_text("[artifact_loader.manifests]\namd = amd:manifest.toml\n")
    monkeypatch.syspath_prepend(tmp_path)
    sync("export", "--installed", "-m", "manifest.toml", "b")
    assert list(Registry("b")) == ["fmha", "gemm", "moe"]
    points.write_text("[artifact_loader.manifests]\namd = amd:absent.toml\n")
    assert "'amd:absent.toml'" in sync("export", "--installed", "b", code=1).err


def test_credentials_stay_out_of_reprs_pickles_and_errors(manifest, sync):
    url = "https://me:s3cret@k.example"
    manifest.write_text(manifest.read_text().replace('"]', f'", "{url}"]'))
    found = read_manifest(manifest)
    pickled = pickle.dumps(found)
    assert "s3cret" not in repr(found) and b"s3cret" not in pickled
    assert pickle.loads(pickled) == copy.deepcopy(found) == found
    manifest.unlink()
    assert pickle.loads(pickled).pins == found.pins
    for words, code in ([["-m", url, "b"], 1], [["b", url], 2], [[f"--format={url}", "b"], 2]):
        assert "s3cret" not in sync("export", *words, code=code).err
    assert "s3cret" not in sync("import", url, code=1).err


@pytest.mark.parametrize("main", [kernel_meta, artifact_sync])
def test_version(main, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.split()[1][0].isdigit()
