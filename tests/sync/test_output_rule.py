"""No command destroys what it did not make, and each may replace what it did."""

import os
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from artifact_loader import files
from artifact_loader.manifest import read_manifest
from artifact_loader.manifest.writer import PinMoved, write_pins
from artifact_loader.publish.publisher import publish
from tests.support.syncing import HEADER, release, snapshot

A, B = "a" * 64, "b" * 64


def plant(path, kind):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(zipfile.ZipInfo("manifest.toml"), "mine")
    else:
        text = Path("manifest.toml").read_text() + "# my notes\n"
        path.write_text(text if kind == "manifest" else "mine\n")
    return path


@pytest.mark.parametrize("kind", ["text", "zip", "manifest"])
@pytest.mark.parametrize(
    ("words", "output"),
    [
        ("export -m manifest.toml out/b", "out/b"),
        ("export -m manifest.toml out/b --max-size=9kB", "out/b.0002"),
        ("export -m manifest.toml out/", "out/manifest.toml"),
        ("export -m manifest.toml out/", "out/manifest.toml.sig"),
        ("export -m manifest.toml out --format=tree", "out/include/meta.h"),
        ("export -m manifest.toml out/s --format=cyclonedx", "out/s"),
        (
            "export -m manifest.toml out --format=wheels --name=w --version=1 --arch=sm_80",
            "out/w_sm_80-1-py3-none-any.whl",
        ),
        ("import b --save-manifest=out/m", "out/m"),
        ("import b --save-manifest=out/m", "out/m.sig"),
        ("sign -m newer.toml --key=key", "newer.toml.sig"),
    ],
)
def test_a_strangers_file_stays(manifest, sync, words, output, kind):
    sync("keygen", "key")
    sync("sign", "-m", manifest, "--key=key")
    sync("export", "-m", manifest, "b")
    path = plant(output, kind)
    before = snapshot(".")
    assert f"{output} exists and is not" in sync(*words.split(), code=1).err
    assert snapshot(".") == before
    path.write_bytes(b"")
    for _ in range(2):
        sync(*words.split())
    assert path.read_bytes()


def test_a_strangers_parts_and_their_list_stay(manifest, sync):
    subprocess.run("echo mine > b.0001 && sha256sum b.0001 > b", shell=True, check=True)
    sync("export", "-m", manifest, "b", code=1)
    sync("export", "-m", manifest, "c", "--max-size=9kB")
    sync("export", "-m", manifest, max(Path().glob("c.*")), code=1)
    assert Path("b.0001").read_text() == "mine\n"
    sync("import", "c")


def test_a_manifest_at_the_root_of_its_store_is_no_export(manifest, sync):
    publish(release(), "site", "site/manifest.toml")
    before = Path("site/manifest.toml").read_text()
    sync("export", "-m", "site/manifest.toml", "site")
    assert "is not a copy of a manifest" in sync("export", "-m", "newer.toml", "site", code=1).err
    assert Path("site/manifest.toml").read_text() == before


@pytest.mark.parametrize("same_cache", [True, False])
def test_the_next_release_replaces_a_saved_manifest(manifest, sync, air_gap, same_cache):
    manifest.write_text(manifest.read_text() + "# of this release alone\n" * same_cache)
    sync("export", "-m", manifest, "old")
    sync("export", "-m", "newer.toml", "new")
    sync("import", "old", "--save-manifest=far.toml")
    if not same_cache:
        air_gap()
    sync("import", "new", "--save-manifest=far.toml")
    assert Path("far.toml").read_text() == Path("newer.toml").read_text()


def test_an_original_is_not_replaced_by_its_next_release(manifest, sync):
    sync("export", "-m", "newer.toml", "new")
    assert "is not a copy" in sync("import", "new", "--save-manifest", manifest, code=1).err


@pytest.mark.parametrize("name", ["key", "key.pub"])
def test_neither_half_of_a_key_is_replaced(sync, name):
    Path(name).write_text("trusted")
    assert "never overwritten" in sync("keygen", "key", code=1).err
    assert os.listdir() == [name] and Path(name).read_text() == "trusted"


def tree_of(paths):
    draft = release()[0]
    header = draft.contents.files["include/meta.h"]
    library = draft.contents.files["host.so"]
    files = dict(zip(paths, (header, library), strict=True))
    return draft._replace(contents=draft.contents._replace(files=files))


def test_the_next_release_replaces_our_files_in_a_tree(sync):
    publish([tree_of("ab")], "store", "old.toml")
    publish([tree_of("ba")], "store", "new.toml")
    for path in ("old.toml", "new.toml"):
        sync("export", "-m", path, "tree", "--format=tree")
    assert sorted(os.listdir("tree")) == ["a", "b"] and Path("tree/b").read_bytes() == HEADER
    both = ("-m", "old.toml", "-m", "new.toml")
    assert "differ at" in sync("export", *both, "both", "--format=tree", code=1).err


def test_a_table_cannot_lead_an_export_out_of_its_folder(sync, monkeypatch):
    publish([tree_of("ab")], "store", "m.toml")
    paths = {"../up": tree_of("ab").contents.files["a"]}
    monkeypatch.setattr("kernel_meta.table.Table.files", paths)
    assert (
        "not a plain relative" in sync("export", "-m", "m.toml", "t", "--format=tree", code=1).err
    )
    assert not os.path.exists("up")


def test_a_tree_that_cannot_be_written_is_an_error(manifest, sync):
    plant("tree/include", "text")
    assert "include/meta.h" in sync("export", "-m", manifest, "tree", "--format=tree", code=1).err


def test_publishers_keep_each_others_pins_when_locks_lie(tmp_path):
    program = """
import fcntl, sys
fcntl.flock = fcntl.lockf = lambda *_: None
from artifact_loader.manifest.writer import write_pins
for n in range(15):
    write_pins("m.toml", {f"{sys.argv[1]}{n}": "0" * 64})"""
    writers = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "abcd"]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(read_manifest("m.toml").pins) == 60 and os.listdir() == ["m.toml"]


def test_an_editor_that_stalls_is_passed_and_starts_again(monkeypatch):
    monkeypatch.setattr(files, "_EDIT_PATIENCE_SECONDS", 0.01)
    write_pins("m.toml", {})

    def stall():
        before = Path("m.toml").read_bytes()
        if A.encode() not in before:
            write_pins("m.toml", {"a": A})
        return before + f'b = "{B}"'.encode()

    assert files.edit("m.toml", stall)
    assert read_manifest("m.toml").pins == {"a": A, "b": B}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_pins_are_added_and_removed_whatever_ends_a_line(end):
    Path("m.toml").write_bytes(f'# ours{end}[families]{end}a = "{A}"{end}'.encode())
    assert write_pins("m.toml", {"a": None, "b": B, "c": None}, expected={"a": A, "b": None})
    assert Path("m.toml").read_bytes().decode() == f'# ours{end}[families]{end}b = "{B}"{end}'
    with pytest.raises(PinMoved):
        write_pins("m.toml", {"b": A}, expected={"b": None})


@pytest.mark.parametrize(("mode", "bits"), [(0o2770, stat.S_IRWXG), (0o2750, 0), (0o770, 0)])
def test_only_a_setgid_cache_is_opened_to_its_group(
    manifest, server, sync, cache_folder, mode, bits
):
    cache_folder.mkdir()
    cache_folder.chmod(mode)
    umask = os.umask(0o077)
    try:
        sync("pull", "-m", manifest)
    finally:
        os.umask(umask)
    for path in cache_folder.rglob("*"):
        assert path.stat().st_mode & 0o057 == bits & (0o050 if path.is_dir() else 0o040), path
        assert not path.is_dir() or path.stat().st_mode & stat.S_IRWXG == bits
