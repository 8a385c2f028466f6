"""`check --deep` and `bump`, on a small FlashInfer release."""

import shutil
from pathlib import Path

import pytest

from artifact_loader import Registry
from artifact_loader.cli.main import artifact_sync
from artifact_loader.manifest import read_manifest
from artifact_loader.manifest.writer import write_pins
from artifact_loader.publish.publisher import publish
from kernel_meta.importers.flashinfer.pins import read_pins
from kernel_meta.importers.sources import import_families
from tests.support import foreign
from tests.support.server import serve

REQUIREMENTS = """\
[[require]]
family = "fmha"
arch = ["sm_100", "sm_103"]
data_type_q = "bf16"
head_dim_qk = [64, 128]
tile_size_q = 8
"""
NEW_FOLDER = f"{'9f' * 20}/fmha/trtllm-gen"
MORE = (*foreign.FMHA_VARIANTS, ("FP16", 128, 8, "100f"))


def release(name, files):
    tree = foreign.write_tree(Path(f"{name}-tree"), files)
    publish(import_families(tree), "store", f"{name}.toml")


@pytest.fixture(autouse=True)
def pinned(command):
    Path("requirements.toml").write_text(REQUIREMENTS)
    release("m", foreign.flashinfer_release())


def deep(command, *words, manifest="m.toml"):
    return command("check", "-m", manifest, "requirements.toml", *words or ["--deep"])


def test_check_and_its_outputs(command):
    assert deep(command) == (0, "passed: 4 cells in 1 requirement, 3 blobs proved\n")
    Path("requirements.toml").write_text(REQUIREMENTS.replace("bf16", "int8"))
    code, text = deep(command, "--github", "--junit", "out/junit.xml")
    assert (code, text.split(",title")[0]) == (1, "::error file=requirements.toml,line=1")
    assert 'failures="1"' in Path("out/junit.xml").read_text()
    Path("requirements.toml").write_text(REQUIREMENTS.replace("fmha", "fhma"))
    code, data = deep(command, "--json")
    assert (code, data["error"]) == (1, "InputError")
    assert "requirements.toml:1: m.toml pins no family 'fhma'" in data["message"]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"x" * 99)])
def test_a_warm_cache_does_not_vouch_for_a_store(command, cache_folder, damage):
    for entry in Registry("m.toml")["fmha"]:
        entry.read()
    for block in Path("store/v1/blocks").iterdir():
        damage(block)
    code, text = deep(command)
    assert (code, "fmhaSm103aKernel_BF16H128Q8" in text) == (1, True)
    assert deep(command, "--store", cache_folder)[0] == 0


def test_the_shipped_bundle_is_what_is_proved(command, monkeypatch, tmp_path):
    assert artifact_sync(["export", "-m", "m.toml", "sm_103.zip", "--arch", "sm_103"]) == 0
    assert artifact_sync(["export", "-m", "m.toml", "sm_100.zip", "--arch", "sm_100"]) == 0
    shutil.rmtree("store")
    monkeypatch.setenv("ARTIFACT_LOADER_CACHE", str(tmp_path / "empty"))
    assert deep(command, "--store", "sm_103.zip")[0] == 0
    assert deep(command, manifest="sm_103.zip")[0] == 0
    code, text = deep(command, "--store", "sm_100.zip")
    assert (code, "1 object missing or corrupt" in text) == (1, True)


def test_a_store_behind_http(command):
    with serve("store") as server:
        assert deep(command, "--store", server.url)[0] == 0
        assert server.count("blocks") == 2


@pytest.mark.parametrize(
    ("lie", "message"),
    [
        ({"symbol": "other"}, "has no kernel 'other'"),
        ({"params": (1232,)}, "takes parameters of [1280] bytes, but its entry states [1232]"),
        ({"threads": 1024}, "takes 512 threads, not 1024"),
        ({"arch": "sm_100f"}, "is built for sm_103a, not for sm_100f"),
    ],
)
def test_a_table_that_misstates_a_binary(command, lie, message):
    (draft,) = import_families("m-tree", families=["fmha"])
    (row,) = (row for row in draft.contents.rows if row.arch == "sm_103a")
    arch = lie.get("arch", row.arch)
    kernel = row.kernels[0]._replace(**{k: v for k, v in lie.items() if k != "arch"})
    row = row._replace(arch=arch, kernels=(kernel,), values={**row.values, "2_cta_mma": True})
    contents = draft.contents._replace(rows=[*draft.contents.rows, row])
    (done,) = publish([draft._replace(contents=contents)], "store", "lie.toml")
    for code, text in (
        deep(command, manifest="lie.toml"),
        command("bump", "-m", "m.toml", "--pin", f"fmha={done.pin}"),
    ):
        assert (code, message in text) == (1, True), text


def test_requirements_are_found_beside_the_manifest(command):
    assert "4 cells" in command("check", "-m", "m.toml")[1]
    for name in ("m.requirements.toml", "m.fmha.requirements.toml", "other.requirements.toml"):
        Path(name).write_text(REQUIREMENTS)
    assert "8 cells" in command("check", "-m", "m.toml")[1]
    Path("requirements.toml").unlink()
    assert command("check", "-m", Path("m.toml").rename("lone.toml"))[0] == 2


def test_a_table_alone_proves_nothing(command):
    publish(import_families("m-tree", table_only=True), "store", "alone.toml")
    assert command("check", "-m", "alone.toml", "requirements.toml")[0] == 0
    assert deep(command, manifest="alone.toml")[0] == 1


BUMP = ["bump", "-m", "m.toml", "--to", "new.toml", "--title-file", "title", "--body-file", "body"]


def test_bump_rewrites_only_the_pin(command):
    release("new", foreign.fmha_folder(MORE, NEW_FOLDER))
    old, new = (read_manifest(name).pins["fmha"] for name in ("m.toml", "new.toml"))
    text = Path("m.toml").read_text().replace(f'fmha = "{old}"', f'# Why.\nfmha   = "{old}"  # So.')
    Path("m.toml").write_bytes(before := f"\ufeff# Top.\n{text}".replace("\n", "\r\n").encode())

    assert command(*BUMP, "--dry-run")[0] == 0
    assert (Path("m.toml").read_bytes(), Path("title").exists()) == (before, False)
    code, data = command(*BUMP, "--json")
    assert (code, data["changed"], data["check"]["cells"]) == (0, True, 4)
    assert Path("m.toml").read_bytes() == before.replace(old.encode(), new.encode())
    assert Path("title").read_text() == "Update fmha: 1 added\n"
    assert "| `fmha` | 1 | 0 | 0 | 0 | 0 |" in Path("body").read_text()

    Path("title").unlink()
    modified = Path("m.toml").stat().st_mtime_ns
    assert command(*BUMP) == (0, "m.toml has these pins already\n")
    assert (Path("m.toml").stat().st_mtime_ns, Path("title").exists()) == (modified, False)


@pytest.mark.parametrize("fault", ["hole", "breaking", "block", "table", "unwritable", "artifacts"])
def test_a_failed_bump_leaves_everything_as_it_was(command, fault):
    held = set(Path("store").rglob("*"))
    variants = {"hole": MORE[2:], "breaking": MORE[:4]}.get(fault, MORE)
    release("new", foreign.fmha_folder(variants, NEW_FOLDER))
    assert len(Registry("new.toml")["fmha"]) == len(variants)  # The cache now has the table.
    for path in set(Path("store").glob(f"v1/{fault}s/*")) - held:
        path.unlink()
    source = "x = 1" if fault == "artifacts" else foreign.artifacts_py(foreign.flashinfer_release())
    Path("artifacts.py").write_text(source)
    body = ["--body-file", "m.toml/body"] if fault == "unwritable" else []
    before = {path: path.read_bytes() for path in Path().glob("*") if path.is_file()}
    strict = ["--fail-on-breaking"] * (fault == "breaking")
    assert command(*BUMP, "--artifacts", "artifacts.py", *body, *strict)[0] == 1
    assert {path: path.read_bytes() for path in Path().glob("*") if path.is_file()} == before


@pytest.mark.parametrize("layout", ["# a\r\n[families]\n'x'='%s' # z\r\n", "families = {x = '%s'}"])
def test_odd_layouts_stay(layout):
    Path("odd.toml").write_bytes((layout % ("A" * 64)).encode())
    assert write_pins("odd.toml", {"x": "b" * 64})
    assert Path("odd.toml").read_bytes() == (layout % ("b" * 64)).encode()


def test_bump_moves_the_pins_of_an_artifacts_py(command):
    moved_libraries = foreign.CUTE_DSL.replace("e5", "77")
    files = foreign.fmha_folder(MORE, NEW_FOLDER) | foreign.listed(moved_libraries, {"a.so": b"a"})
    release("new", files)
    source = "\ufeff# é\n" + foreign.artifacts_py(foreign.flashinfer_release())
    Path("artifacts.py").write_bytes(before := source.replace("\n", "\r\n").encode())
    code, text = command(*BUMP, "--artifacts", "artifacts.py")
    assert code == 0, text
    old_hash = read_pins(before, "")[0].sha256
    new_hash = foreign.sha256(files[f"{NEW_FOLDER}/checksums.txt"])
    expected = before.replace(foreign.FMHA.encode(), NEW_FOLDER.encode())
    assert Path("artifacts.py").read_bytes() == expected.replace(
        old_hash.encode(), new_hash.encode()
    )
    assert (
        "DSL_FMHA was not moved: its path also serves fmha_cute_dsl_aarch64"
        in Path("body").read_text()
    )
