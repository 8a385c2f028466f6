import hashlib
import struct
import subprocess
import sys

import lz4.block
import pytest
import zstandard
from cuda.bindings import nvrtc

from kernel_meta.binaries import describe_impostor, inspect_kernel, read_images
from kernel_meta.errors import BinaryError
from tests.support.elf import code_object, cubin, elf, record
from tests.support.foreign import LFS_POINTER
from tests.support.fuzz import mutations

SOURCE = b"""
struct Large { char bytes[5000]; };
extern "C" __global__ void __launch_bounds__(128) staged(float* out, int at, short, double) {
  __shared__ float tile[64];
  tile[threadIdx.x] = out[at];
  __syncthreads();
  out[0] = tile[at];
}
extern "C" __global__ void large(char* out, Large in) { out[0] = in.bytes[out[1]]; }
#if __CUDA_ARCH__ >= 900
extern "C" __global__ void __cluster_dims__(2, 1, 1) paired() {}
#endif
"""


def compiled(arch):
    _, program = nvrtc.nvrtcCreateProgram(SOURCE, b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={arch}".encode()])
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    kind = "PTX" if arch.startswith("compute") else "CUBIN"
    data = bytes(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
    return data


def fatbin(*members, pack=None):
    flag, compress = {
        None: (0, bytes),
        "zstd": (0x8000, zstandard.compress),
        "lz4": (0x2000, lambda data: lz4.block.compress(data, store_size=False)),
    }[pack]
    body = b""
    for data in members:
        packed, kind = compress(data), 2 if data.startswith(b"\x7fELF") else 1
        padded = packed + bytes(-len(packed) % 8)
        fields = (kind, 64, len(padded), len(packed), flag, len(data))
        body += struct.pack("<H2xIQI20xQ8xQ", *fields) + padded
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def offload_bundle(*members):
    head, body = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(members) + 1), b""
    for data in (b"", *members):
        head += struct.pack("<QQQ", 256 + len(body), len(data), 3) + b"hip"
        body += data
    return head.ljust(256, b"\0") + body


@pytest.fixture(scope="module")
def hopper():
    return compiled("sm_90a")


@pytest.fixture(scope="module")
def ptx():
    return compiled("compute_90")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_90a", "sm_100f", "sm_103a", "sm_120"])
def test_reads_what_the_compiler_built(arch):
    data = compiled(arch)
    kernel, min_driver = inspect_kernel(data, "staged", arch, "k.cubin")
    assert [str(image.target) for image in read_images(data, "k.cubin")] == [arch]
    assert (kernel.params, kernel.threads, kernel.static_shared_bytes) == ((8, 4, 2, 8), 128, 256)
    assert kernel.registers > 0
    assert kernel.sha256 == hashlib.sha256(data).hexdigest()
    assert min_driver == nvrtc.nvrtcVersion()[1] * 1000
    assert inspect_kernel(data, "large", arch, "k.cubin").kernel.params == (8, 5000)


def test_ptx_agrees_with_its_cubin(hopper, ptx):
    for symbol in ("staged", "large", "paired"):
        built = inspect_kernel(hopper, symbol, "sm_90a", "k").kernel
        text = inspect_kernel(ptx, symbol, "compute_90", "k").kernel
        assert (text.params, text.threads, text.cluster) == (
            built.params,
            built.threads,
            built.cluster,
        )
    assert (text.kind, text.cluster) == ("ptx", (2, 1, 1))


@pytest.mark.parametrize(
    ("version", "driver"),
    [("7.8", 11080), ("8.0", 12000), ("8.5", 12050), ("8.7", 12080), ("9.0", 13000)],
)
def test_ptx_needs_the_driver_of_its_version(version, driver):
    text = (
        f"// .entry no()\r\n.version {version}\r\n.target sm_80\r\n.visible .entry k() {{ ret; }}"
    )
    assert inspect_kernel(text.encode(), None, "sm_80", "k.ptx").min_driver == driver


@pytest.mark.parametrize("toolkit", [126, 129, 130])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_90a", "sm_100f", "sm_100a", "sm_120"])
def test_each_header_dialect(arch, toolkit):
    (image,) = read_images(cubin("k", arch=arch, toolkit=toolkit), "k")
    assert (str(image.target), image.min_driver) == (arch, toolkit // 10 * 1000)


@pytest.mark.parametrize("pack", [None, "zstd", "lz4"])
def test_fatbin_is_read_for_the_declared_target(hopper, ptx, pack):
    data = fatbin(ptx, cubin("staged", arch="sm_80", params=(4,)), hopper, pack=pack)
    assert inspect_kernel(data, None, "sm_80", "k").kernel.params == (4,)
    kernel = inspect_kernel(data, "staged", "sm_90a", "k").kernel
    assert (kernel.kind, kernel.static_shared_bytes) == ("fatbin", 256)
    assert inspect_kernel(data, "staged", "compute_90", "k").kernel.registers == 0
    with pytest.raises(BinaryError, match="built for compute_90, sm_80, sm_90a, not for sm_120"):
        inspect_kernel(data, "staged", "sm_120", "k")


@pytest.mark.parametrize("wrap", [bytes, offload_bundle])
def test_amd_code_object(wrap):
    kernel, min_driver = inspect_kernel(wrap(code_object("k")), None, "gfx942-mi308", "k.co")
    assert kernel[2:] == ("hsaco", (8, 4), 256, 0, 4096, 40, ())
    assert min_driver == 0


@pytest.mark.parametrize(
    ("built", "declared"),
    [
        ("sm_90a", "sm_90"),
        ("sm_90", "sm_90a"),
        ("sm_90", "compute_90"),
        ("sm_100a", "sm_100f"),
        ("sm_100f", "sm_103f"),
        ("sm_80", "gfx942"),
    ],
)
def test_wrong_architecture(built, declared):
    with pytest.raises(BinaryError, match=f"k.cubin is built for {built}, not for {declared}$"):
        inspect_kernel(cubin("k", arch=built), "k", declared, "k.cubin")


def test_missing_symbol_lists_those_present(hopper):
    with pytest.raises(BinaryError, match=r"it has large, paired, staged; did you mean 'staged'"):
        inspect_kernel(hopper, "stage", "sm_90a", "k")
    with pytest.raises(BinaryError, match=r"has 3 kernels .* name the symbol"):
        inspect_kernel(hopper, None, "sm_90a", "k")


def test_every_truncation_is_refused(hopper, ptx):
    for data in (hopper, code_object("k"), fatbin(hopper), offload_bundle(code_object("k"))):
        for length in (*range(32, len(data), 37), len(data) - 1):
            with pytest.raises(BinaryError, match="truncated"):
                read_images(data[:length], "k")
    with pytest.raises(BinaryError, match="truncated"):
        read_images(ptx[: ptx.rindex(b"}")], "k")


def test_a_section_past_the_end_is_truncation_though_the_section_table_is_whole():
    with pytest.raises(BinaryError, match="truncated"):
        read_images(elf(190, 8, 0x5A00, [(".text.k", 1, 1 << 20, 0)]), "k")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (LFS_POINTER, "is a git LFS pointer.*git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "is an HTML page"),
        (b"", "is empty"),
        (b"PK\3\4 a zip", "not a cubin, fatbin, PTX or AMD code object; it starts with b'PK"),
        (elf(62, 0, 0, []), "machine 62, which is not a GPU"),
    ],
)
def test_junk_is_named(data, cause):
    with pytest.raises(BinaryError, match=f"k.cubin.*{cause}"):
        inspect_kernel(data, None, "sm_90", "k.cubin")


def test_impostors_are_told_cheaply(hopper):
    assert describe_impostor(hopper) is None
    code = "import kernel_meta.binaries, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"msgpack", "zstandard", "lz4", "numpy", "dataclasses"} & set(modules)


def test_a_member_that_claims_to_be_huge_is_refused_unread():
    data = bytearray(fatbin(cubin("k"), pack="zstd"))
    struct.pack_into("<Q", data, 16 + 56, 1 << 40)
    with pytest.raises(BinaryError, match="over the limit"):
        read_images(bytes(data), "k")


def test_one_section_cannot_be_read_without_end():
    symbols = bytes(24) + struct.pack("<IBB18x", 1, 0x12, 0x10) * 1000
    sections = [(".strtab", 3, b"\0k\0", 0), (".symtab", 2, symbols, 2)]
    sections.append((".nv.info.k", 0x70000000, record(0x99, b"") * 10000, 0))
    with pytest.raises(BinaryError, match="overlap"):
        read_images(elf(190, 8, 0x5A00, sections), "k")


def test_damaged_binaries_give_only_binary_errors(hopper, ptx):
    small = cubin("staged", arch="sm_90a")
    samples = [hopper, ptx, small, cubin("staged", arch="sm_90a", toolkit=130)]
    samples += [code_object("staged"), offload_bundle(code_object("staged"))]
    samples += [fatbin(small, ptx, pack=pack) for pack in (None, "zstd", "lz4")]
    refused = 0
    for sample in samples:
        for data in mutations(sample, 1000):
            try:
                for image in read_images(data, "k"):
                    assert all(isinstance(name, str) for name in image.kernels)
                inspect_kernel(data, "staged", "sm_90a", "k")
            except BinaryError:
                refused += 1
    assert refused > 1000
