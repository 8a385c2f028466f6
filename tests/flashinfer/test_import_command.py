import json

import pytest

from artifact_loader import IntegrityError, Registry, StoreUnavailable
from artifact_loader.cli.main import kernel_meta
from artifact_loader.manifest import read_manifest
from tests.support import foreign, server

REQUEST = {"arch": "sm_103", "data_type_q": "bf16", "head_dim_qk": 128}
CUBIN = f"{foreign.FMHA}/fmhaSm103aKernel_BF16H128Q8.cubin"


def test_a_wheel_resolves_and_reads_back(release, tmp_path, capsys):
    wheel = foreign.write_wheel(tmp_path / "a.whl", release.files)
    assert kernel_meta(["import", str(wheel), *release.target, "--json"]) == 0
    absent = [path for f in json.loads(capsys.readouterr().out)["families"] for path in f["absent"]]
    assert absent == [f"{foreign.CUTE_DSL}/gone.so"]
    registry = Registry(release.manifest)
    assert registry["fmha"].resolve(**REQUEST).read() == release.files[CUBIN]
    for data in release.files.values():
        assert registry.read(foreign.sha256(data)) == data


def test_a_refusal_leaves_no_store_and_no_manifest(release, capsys):
    (release.tree / CUBIN).write_bytes(foreign.LFS_POINTER)
    assert kernel_meta(["import", str(release.tree), *release.target]) == 1
    assert "it is a git LFS pointer" in capsys.readouterr().err
    assert not release.store.exists() and not release.manifest.exists()


def test_a_table_alone_resolves_but_says_that_it_has_no_binary(release):
    assert kernel_meta(["import", str(release.tree), "--table-only", *release.target]) == 0
    entry = Registry(release.manifest)["fmha"].resolve(**REQUEST)
    with pytest.raises(StoreUnavailable, match="published without its file"):
        entry.read()


def test_a_server_gives_the_pins_of_its_tree(published, mirror, tmp_path, cache_folder):
    mirror.fail("Q8.cubin", server.status(503), times=3)
    target = ["--store", str(tmp_path / "other"), "-m", str(tmp_path / "other.toml")]
    assert kernel_meta(["import", mirror.url, *published.pins, *target]) == 0
    assert read_manifest(tmp_path / "other.toml").pins == read_manifest(published.manifest).pins
    assert not any(path.endswith("/") for path in mirror.requests)
    assert mirror.count(CUBIN) <= 4
    assert not list(cache_folder.glob("v1/imports/*"))


def test_a_server_is_asked_only_for_what_is_imported(release, mirror):
    options = ["--family", "fmha", "--table-only", *release.pins, *release.target]
    assert kernel_meta(["import", mirror.url, *options]) == 0
    assert [path.rpartition("/")[2] for path in mirror.requests] == [
        "checksums.txt",
        "flashInferMetaInfo.h",
    ]


@pytest.mark.parametrize(
    ("word", "answer", "cause"),
    [
        ("trtllm-gen/checksums.txt", server.altered, "sha256 is"),
        ("trtllm-gen/checksums.txt", server.status(404), "/checksums.txt, which the source lacks"),
        (CUBIN, server.html_page, "it is an HTML page"),
        (CUBIN, server.status(401), "HTTP 401"),
    ],
)
def test_a_bad_server_changes_nothing(release, mirror, capsys, word, answer, cause):
    mirror.fail(word, answer)
    assert kernel_meta(["import", mirror.url, *release.pins, *release.target]) == 1
    assert cause in capsys.readouterr().err
    assert not release.manifest.exists()


def test_a_server_needs_pins_and_the_network(release, mirror, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        kernel_meta(["import", mirror.url, *release.target])
    monkeypatch.setenv("ARTIFACT_LOADER_OFFLINE", "1")
    assert kernel_meta(["import", mirror.url, *release.pins, *release.target]) == 1
    assert "ARTIFACT_LOADER_OFFLINE is set" in capsys.readouterr().err
    assert mirror.requests == []


def test_a_mirror_serves_in_place(release, mirror, tmp_path):
    assert kernel_meta(["import", mirror.url, "--in-place", *release.pins, *release.target]) == 0
    assert {path.parent.name for path in release.store.rglob("*") if path.is_file()} == {"tables"}
    mirror.requests.clear()
    fmha = Registry(release.manifest)["fmha"]
    assert fmha.resolve(**REQUEST).read() == fmha.resolve(**REQUEST).read() == release.files[CUBIN]
    assert mirror.requests == [f"/{CUBIN}"]
    mirror.fail(".cubin", server.altered)
    with pytest.raises(IntegrityError):
        fmha.resolve(**REQUEST | {"arch": "sm_100"}).read()

    packed = ["--store", str(tmp_path / "packed"), "-m", str(tmp_path / "packed.toml")]
    assert kernel_meta(["import", str(release.tree), *packed]) == 0
    assert read_manifest(tmp_path / "packed.toml").pins == read_manifest(release.manifest).pins


def test_a_folder_serves_in_place_offline(release, tmp_path, monkeypatch):
    site = foreign.write_tree(tmp_path / "my site/flashinfer_cubin/cubins", release.files)
    assert kernel_meta(["import", str(site.parent), "--in-place", *release.target]) == 0
    monkeypatch.setenv("ARTIFACT_LOADER_OFFLINE", "1")
    fmha = Registry(release.manifest)["fmha"]
    assert fmha.supports(**REQUEST).local
    assert fmha.resolve(**REQUEST).read() == release.files[CUBIN]


def test_only_a_flashinfer_folder_or_server_serves_in_place(release, tmp_path, capsys):
    wheel = foreign.write_wheel(tmp_path / "a.whl", release.files)
    other = foreign.write_tree(tmp_path / "other", foreign.tensorrt_llm_tree())
    for source in (wheel, other):
        assert kernel_meta(["import", str(source), "--in-place", *release.target]) == 1
        assert "is not a folder in FlashInfer's layout" in capsys.readouterr().err
