"""`kernel-meta import` and `bump`, over one release after another."""

import os
import struct
from pathlib import Path

import pytest

from artifact_loader import Registry
from artifact_loader.cli.main import kernel_meta
from artifact_loader.manifest import read_manifest
from tests.review.actions import git
from tests.support import elf, foreign, real_servers
from tests.support.elf import code_object, cubin
from tests.support.server import serve


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command on m.toml in an empty folder, and gives all that it printed."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("FLASHINFER_", "PIP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "index").as_uri())
    Path("needs.toml").write_text(
        '[[require]]\nfamily = "fmha"\narch = "sm_100"\nhead_dim_qk = 64\ndata_type_q = "bf16"'
    )

    def run(command, *words, code=0, manifest="m.toml"):
        assert kernel_meta([command, "--store=store", "-m", manifest, *map(str, words)]) == code
        return "".join(capsys.readouterr())

    return run


def tree(name, files):
    return foreign.write_tree(Path(name), files)


def wheel(version, files, name="flashinfer-cubin"):
    return foreign.write_package(Path("index"), name, version, files)


def pins(manifest="m.toml"):
    return read_manifest(manifest).pins


def about(family):
    return Registry("m.toml")[family].table.about


def with_second_table(header):
    array = header[header.index("static const") : header.rindex("}")]
    return header + array.replace("FmhaKernelMetaInfos", "FmhaKernelMetaInfosVx")


def test_a_package_is_recorded_however_it_is_given(run):
    files = foreign.flashinfer_release()
    run("import", wheel("1.0", files))
    expected = {"package": "flashinfer-cubin", "version": "1.0", "license": "Apache-2.0"}
    assert about("fmha")["provenance"].items() >= expected.items()
    Path("artifacts.py").write_text(foreign.artifacts_py(files))
    run("import", wheel("1.0", files), "--artifacts=artifacts.py", manifest="pinned.toml")
    assert pins("pinned.toml") == pins()
    site = tree("site", foreign.package_files("flashinfer-cubin", "1.0", files))
    for number, source in enumerate([site, site / "flashinfer_cubin/cubins"]):
        run("import", source, manifest=f"{number}.toml")
        assert pins(f"{number}.toml") == pins()
        tree("site", foreign.package_files("other", "2", {"a.py": b""}, "other/"))


def test_the_compilers_are_read_from_the_binaries(run):
    files = {f"{at}.cubin": cubin("k", arch="sm_80", toolkit=at) for at in (126, 124)}
    run("import", tree("fi", foreign.listed(foreign.DEEP_GEMM, files)))
    assert about("deep_gemm")["provenance"] == {"compilers": ["CUDA 12.4", "CUDA 12.6"]}


def checkout(name, files, remote):
    folder = tree(name, files | {"LICENSE": b"Copyright Someone\n\nMIT License\n\nPermission"})
    git(folder, "init", "--quiet")
    git(folder, "remote", "add", "origin", remote)
    return commit(folder)


def commit(folder):
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message=kernels")
    return folder


def test_a_checkout_is_recorded_without_its_login(run):
    first = checkout("a", foreign.aiter_tree(), "https://me:s3cret@git.example/org/aiter.git")
    assert "s3cret" not in run("import", first / "hsa")
    assert about("attn_fwd")["provenance"] == {
        "repository": "https://git.example/org/aiter",
        "commit": git(first, "rev-parse", "HEAD"),
        "license": "MIT License",
    }
    git(".", "clone", "--quiet", first, "b")
    git("b", "remote", "set-url", "origin", "git@git.example:org/aiter")
    run("import", "b", manifest="b.toml")
    assert pins("b.toml") == pins()

    Path("b/hsa/gfx950/attn/c.co").write_bytes(code_object("_Z1c", "gfx950", salt="edited"))
    git("b", "config", "core.fsmonitor", "touch ran")
    assert "no commit is recorded" in run("import", "b", "--provenance=version=1.2")
    assert about("attn_fwd")["provenance"].keys() == {"repository", "license", "version"}
    assert not Path("b/ran").exists()


def test_a_copy_in_another_project_does_not_take_its_commit(run):
    files = {f"vendor/{path}": data for path, data in foreign.aiter_tree().items()}
    run("import", checkout("mine", files, "https://git.example/me/mine") / "vendor")
    assert "provenance" not in about("attn_fwd")


@pytest.mark.parametrize("how", ["import", "bump"])
@pytest.mark.parametrize("source", [wheel, tree])
def test_what_upstream_removed_is_unpinned(run, how, source):
    older = foreign.fmha_folder(edit=with_second_table)
    run("import", source("1.0", older | foreign.gemm_folder()))
    run("import", source("1.0", older | foreign.gemm_folder()), "--prefix=kept_")
    run("import", tree("aiter", foreign.aiter_tree()))
    before = set(pins())
    newer = source("2.0", foreign.fmha_folder(folder=foreign.FMHA.replace("a1", "f6")))
    if how == "import":
        told = run("import", newer)
    else:
        run("import", newer, manifest="new.toml")
        told = run("bump", "--to=new.toml", "needs.toml")
    # A folder does not say that it is a whole release.
    assert before - set(pins()) == {"fmha_vx", *["gemm"] * (source is wheel)}
    assert "fmha_vx is removed, since its source no longer has it" in told
    assert "kept_fmha_vx, kept_gemm; if upstream dropped one" in told and "attn_fwd" not in told
    run("bump", "--remove=kept_fmha_vx", "needs.toml")
    assert "kept_fmha_vx" not in pins()


def test_importing_a_part_removes_nothing(run):
    files = foreign.fmha_folder(edit=with_second_table) | foreign.gemm_folder()
    run("import", wheel("1.0", files))
    run("import", wheel("2.0", files), "--family=fmha", manifest="part.toml")
    run("bump", "--to=part.toml", "needs.toml")
    site = tree("site", foreign.package_files("flashinfer-cubin", "3.0", files))
    run("import", site / "flashinfer_cubin/cubins" / foreign.GEMM)
    assert set(pins()) == {"fmha", "fmha_vx", "gemm"}

    aiter = checkout("aiter", foreign.aiter_tree(), "https://git.example/org/aiter")
    run("import", aiter)
    run("import", aiter / "hsa/gfx942")
    assert "norm" in pins()
    run("import", aiter)
    (aiter / "hsa/gfx950/norm/in_no_table.co").unlink()
    assert "norm is removed" in run("import", commit(aiter))


@pytest.mark.parametrize("release", ["installed", "1.0", "latest", "wheel"])
def test_what_a_flashinfer_pins_comes_from_its_repository(run, monkeypatch, release):
    files = foreign.flashinfer_release() | foreign.deep_gemm_folder(with_map=True)
    with real_servers.nginx(tree("cubins", files).resolve()) as repository:
        package = "flashinfer-python", "1.0", foreign.flashinfer_python(files, repository.url)
        path = foreign.write_package(Path("index"), *package, "flashinfer/")
        Path("index/flashinfer-python/index.html").write_text(f'<a href="{path.name}">w</a>')
        monkeypatch.syspath_prepend(tree("site", foreign.package_files(*package, "flashinfer/")))
        told = run("import", "--flashinfer", path if release == "wheel" else release)
    assert "kernel_map.json" not in told and "will need" in told and "gone.so" in told
    assert about("deep_gemm")["provenance"]["version"] == "1.0"
    assert f"{foreign.DEEP_GEMM}/kernel_map.json" in Registry("m.toml")["deep_gemm"].table.files


def test_the_cubins_may_come_from_another_package_index(run):
    files = foreign.flashinfer_release()
    wheel("1.0", files), wheel("2.0", foreign.fmha_folder())
    with serve("none") as unused, real_servers.nginx(Path("index").resolve()) as index:
        package = foreign.flashinfer_python(files, unused.url)
        pinning = foreign.write_package(
            Path("."), "flashinfer-python", "1.0", package, "flashinfer/"
        )
        url = index.url.replace("//", "//name:s3cret@")
        told = run("import", "--flashinfer", pinning, "--index-url", url)
        assert f"FlashInfer will need {foreign.DEEP_GEMM}/kernel_map.json" in told
        assert (about("gemm")["provenance"]["version"], unused.requests) == ("1.0", [])
        run("import", "flashinfer-cubin", "--index-url", url)
        assert about("fmha")["provenance"]["version"] == "2.0"
        told = run("import", "flashinfer-cubin==3", "--index-url", url, code=1)
    assert "pip cannot download" in told and "s3cret" not in told and "name:" not in told


def test_an_import_says_what_it_saw_and_skipped(run):
    extra = {"cpp/moe/a.cubin": b"", "cpp/moe/b.cubin": b"", "cpp/moe/moe.cu": b""}
    source = tree("trt", foreign.tensorrt_llm_tree() | extra)
    (source / "cpp/linked").symlink_to("moe")
    told = run("import", source)
    assert "found 1 family in tensorrt-llm's format" in told
    assert "saw 10 files, and skipped 3 that no family holds" in told
    assert "cpp/moe/a.cubin looks like a kernel or a table, as do 1 more" in told
    assert "cpp/linked is a link to a folder" in told
    told = run("import", tree("aiter", foreign.aiter_tree()), "--family=norm")
    assert "skipped, as not chosen: attn_fwd" in told


XQA_STRUCT = """struct XQAKernelMetaInfo {
    Data_type mDataType; Data_type mKVDataType; unsigned int mMTileSize; bool mPagedKVCache;
    unsigned int mSM; const unsigned long long* mCubin; unsigned int mCubinSize;
    char const* mFuncName;
}"""
XQA_ROWS = """ sXqaKernelMetaInfo[] = {
{DATA_TYPE_FP16, DATA_TYPE_INT8, 8, true, kSM_80, xqa_sm_80_cubin, xqa_sm_80_cubin_len, "mha"},
{DATA_TYPE_FP16, DATA_TYPE_INT8, 8, true, kSM_90, xqa_sm_90_cubin, xqa_sm_90_cubin_len, "mha"},
{DATA_TYPE_BF16, DATA_TYPE_INT8, 8, true, kSM_90, nullptr, 0, "mha"},
};"""


@pytest.mark.parametrize("named", ["", "xqa/xqa_kernel_cubin.h"])
@pytest.mark.parametrize("is_split", [False, True])
def test_the_xqa_table_comes_with_its_cubins(run, named, is_split):
    images = {arch: cubin("mha", arch=arch) + b"odd" for arch in ("sm_80", "sm_90")}
    padded = images["sm_80"] + bytes(-len(images["sm_80"]) % 8)
    words = ",\n".join(f"0x{word:016x}ULL" for (word,) in struct.iter_unpack("<Q", padded))
    source = f"unsigned long long a[] = {{\n{words}\n}};\nunsigned a_len = {len(images['sm_80'])};"
    files = {
        "xqa/xqa_kernel_cubin.h": (XQA_STRUCT + (";" if is_split else XQA_ROWS)).encode(),
        "xqa/xqa_sm_80.cubin.cpp": source.encode(),
        "xqa/xqa_sm_90.cubin.tar.zst": foreign.tar_zst({"a.cubin": images["sm_90"]}),
    }
    if is_split:
        files["xqa/xqa_kernel_cubin.cpp"] = f"XQAKernelMetaInfo const{XQA_ROWS}".encode()
    run("import", tree("trt", files | foreign.tensorrt_llm_tree()) / named)
    request = {"data_type": "fp16", "kv_data_type": "int8", "paged_kv_cache": True}
    for arch, image in images.items():
        assert Registry("m.toml")["xqa"].resolve(arch=arch, **request).read() == image
    if is_split:
        Path("trt/xqa/xqa_kernel_cubin.cpp").write_bytes(foreign.LFS_POINTER)
        assert "xqa_kernel_cubin.h is skipped" in run("import", "trt", "--table-only")


@pytest.mark.parametrize(
    ("row", "pattern", "record"),
    [
        ("fp16,64,_Z1x,x.co", "attn_fwd.csv:4", "fp16,64,_Z1x,x.co in gfx942/attn"),
        ("fp16,64,32,_Z1y,x.co", "gfx942/attn/attn_fwd.csv:4", "_Z1y in gfx942/attn/x.co"),
        ("fp16,64,32,_Z1y,x.co", "_Z1y", "_Z1y in gfx942/attn/x.co"),
        ("fp16,64,32,_Z1y,x.co", "x.co", "_Z1y in gfx942/attn/x.co"),
    ],
)
def test_a_bad_row_can_be_excluded_on_the_record(run, row, pattern, record):
    files = foreign.aiter_tree(foreign.AITER_TABLE + row)
    source = tree("aiter", files | {"hsa/gfx942/attn/x.co": code_object("_Z1x")})
    told = run("import", source, code=1)
    assert "attn_fwd.csv:4" in told and "--exclude" in told
    assert "matches no" in run("import", source, "--exclude", pattern, "--exclude=typo", code=1)
    assert f"excluded from attn_fwd: {record}" in run("import", source, "--exclude", pattern)
    assert about("attn_fwd")["excluded"] == [record] and len(Registry("m.toml")["attn_fwd"]) == 4


def test_a_gfx1250_kernel_keeps_its_cluster(run, monkeypatch):
    monkeypatch.setitem(elf._AMD_CHIPS, "gfx1250", 0x49)
    table = b"cluster_x,cluster_y,knl_name,co_name\n4,2,a,a.co\n0,1,b,b.co\n"
    files = {f"hsa/gfx1250/gemm/{name}.co": code_object(name, "gfx1250") for name in "ab"}
    run("import", tree("aiter", files | {"hsa/gfx1250/gemm/gemm.csv": table}))
    family = Registry("m.toml")["gemm"]
    assert {k.symbol: k.cluster for row in family.table.rows for k in row.kernels} == {
        "a": (4, 2, 1),
        "b": (),
    }
