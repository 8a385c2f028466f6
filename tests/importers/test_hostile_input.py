import io
import os
import zipfile

import pytest
import zstandard

from kernel_meta import limits
from kernel_meta.errors import ArtifactError, InputError
from kernel_meta.importers.flashinfer.pins import read_pins
from tests.support import foreign
from tests.support.fuzz import mutations

WORDS = [
    *(bytes([mark]) for mark in b'{}",;#\n\\()=-*/:0'),
    *b"/* */ // #if #else #endif {} .. struct nullptr true 99999999999999999999 \xc3\xa9".split(),
]
TRT_HEADER = "cpp/fmha/cubin/kernelMetaInfo.h"
TRT_ARCHIVE = "cpp/fmha/cubin/FmhaSm100fKernel_BF16H64Q8.cubin.tar.zst"


def without_checksums(files):
    return {path: data for path, data in files.items() if "checksums" not in path}


@pytest.mark.parametrize(
    ("files", "ending"),
    [
        (foreign.fmha_folder(), "checksums.txt"),
        (without_checksums(foreign.fmha_folder()), "MetaInfo.h"),
        (without_checksums(foreign.gemm_folder()), "MetaInfo.h"),
        (without_checksums(foreign.gemm_folder()), "Enums.h"),
        (foreign.deep_gemm_folder(with_map=True), "kernel_map.json"),
        (foreign.tensorrt_llm_tree(), "kernelMetaInfo.h"),
        (foreign.tensorrt_llm_tree(), "H64Q8.cubin.tar.zst"),
        (foreign.aiter_tree(), "attn_fwd.csv"),
        (foreign.aiter_tree(), "fwd_a.co"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_gives_a_table_or_a_typed_error(imported, tmp_path, files, ending):
    path = next(path for path in files if path.endswith(ending))
    folder, refused = foreign.write_tree(tmp_path / "tree", files), 0
    is_binary = ending.endswith((".zst", ".co"))
    for data in mutations(files[path], 200, () if is_binary else WORDS):
        (folder / path).write_bytes(data)
        try:
            for table in imported(folder).values():
                table.contents()
        except ArtifactError:
            refused += 1
    assert refused


def test_a_damaged_tar_gives_the_same_pin_or_a_typed_error(imported, tmp_path):
    files = foreign.tensorrt_llm_tree(foreign.FMHA_VARIANTS[:1])
    folder = foreign.write_tree(tmp_path / "tree", files)
    pins = imported(folder).pins
    for data in mutations(zstandard.decompress(files[TRT_ARCHIVE])[:2048], 200):
        (folder / TRT_ARCHIVE).write_bytes(zstandard.compress(data))
        try:
            assert imported(folder).pins == pins
        except ArtifactError:
            continue


def test_a_damaged_wheel_gives_a_typed_error(imported, tmp_path):
    wheel = foreign.write_wheel(tmp_path / "a.whl", foreign.fmha_folder(foreign.FMHA_VARIANTS[:1]))
    refused = 0
    for data in mutations(wheel.read_bytes(), 400):
        wheel.write_bytes(data)
        try:
            imported(wheel)
        except ArtifactError:
            refused += 1
    assert refused > 100


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_damaged_pins_give_a_typed_error():
    source, refused = foreign.artifacts_py(foreign.flashinfer_release()).encode(), 0
    for data in mutations(source, 500, WORDS):
        try:
            read_pins(data, "artifacts.py")
        except InputError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("name", ["../up.cubin", "/root.cubin", "a/../../up.cubin"])
def test_a_wheel_with_an_escaping_path(imported, tmp_path, name):
    wheel = foreign.write_wheel(tmp_path / "a.whl", foreign.fmha_folder() | {name: b"x"}, below="")
    with pytest.raises(InputError, match="not a plain relative path"):
        imported(wheel)


def test_a_link_cannot_bring_in_another_file(imported, tmp_path):
    folder = foreign.write_tree(tmp_path / "tree", foreign.fmha_folder())
    (tmp_path / "private").write_text("not for publishing")
    (folder / foreign.FMHA / "notes.txt").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match=r"notes\.txt is a link that leaves the tree"):
        imported(folder)


def test_a_pipe_is_not_waited_on(imported, tmp_path):
    folder = foreign.write_tree(tmp_path / "tree", foreign.fmha_folder())
    os.mkfifo(folder / foreign.FMHA / "pipe.cubin")
    with pytest.raises(InputError, match="not a regular file"):
        imported(folder)


def test_zip_bomb(imported, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("a/checksums.txt", bytes(80 << 20))
    with pytest.raises(InputError, match="over the limit of 100 times its size"):
        imported(tmp_path / "a.whl")


def test_zstd_bomb(imported):
    packed = io.BytesIO()
    with zstandard.ZstdCompressor().stream_writer(packed, closefd=False) as writer:
        for _ in range(2 * limits.PACKED_CUBIN_BYTES >> 20):
            writer.write(bytes(1 << 20))
    with pytest.raises(InputError, match="unpacks to over the limit"):
        imported(foreign.tensorrt_llm_tree() | {TRT_ARCHIVE: packed.getvalue()})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{" * 100_000, "nest over the limit of 8"),
        ("\n#if A" * 100_000, "nests #if over the limit of 8"),
        ("{" + "x" * 100_000 + "}", "over 4096 characters"),
        ("{1}," * 2000, "over the limit of 1000 rows"),
        ("{" + "1," * 6000 + "}", "over the limit of 5000 cells"),
    ],
    ids=["nesting", "conditionals", "value", "rows", "values"],
)
def test_limits_of_a_header(imported, monkeypatch, body, cause):
    monkeypatch.setattr("kernel_meta.limits.ENTRIES", 1000)
    monkeypatch.setattr(limits, "TABLE_CELLS", 5000)
    with pytest.raises(InputError, match=cause):
        imported({"kernelMetaInfo.h": f"Row rows[] = {{{body}}};".encode()})


def test_limits_of_a_tree(imported, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_TEXT_BYTES", 100)
    with pytest.raises(InputError, match="over the limit of 100 bytes"):
        imported(foreign.tensorrt_llm_tree())
    monkeypatch.setattr(limits, "TREE_FILES", 3)
    with pytest.raises(InputError, match="over the limit of 3 files"):
        imported(foreign.aiter_tree())


@pytest.mark.parametrize(
    ("files", "at", "cause"),
    [
        ({"notes.txt": b"x"}, "", "has nothing to import"),
        ({"a.whl": b"x"}, "a.whl", "not a whole wheel"),
        ({"a.h": b"int x;"}, "a.h", "has no table of kernels"),
        ({"a.h": "int x;".encode("utf-16")}, "a.h", "not UTF-8"),
        ({"a": b""}, "b", "there is no file or folder"),
    ],
)
def test_the_wrong_source(imported, files, at, cause):
    with pytest.raises(InputError, match=cause):
        imported(files, at)
