"""Which chips share code, and the forms in which Clang bundles AMD code."""

import struct
import zlib

import pytest
import zstandard

from kernel_meta.arch import parse_device, runs_on
from kernel_meta.binaries import inspect_kernel, read_images
from kernel_meta.errors import BinaryError
from tests.binaries.test_inspection import offload_bundle
from tests.support.elf import code_object
from tests.support.fuzz import mutations

CHIPS = [80, 86, 87, 89, 90, 100, 101, 103, 107, 110, 120]


@pytest.mark.parametrize(
    ("target", "chips"),
    [
        ("sm_80", [80, 86, 89]),
        ("sm_87", [87]),
        ("sm_100", [100, 103, 107]),
        ("sm_100f", [100, 103, 107]),
        ("sm_101", [101, 110]),
        ("sm_107a", [107]),
        ("compute_100f", [100, 103, 107]),
        ("compute_86", CHIPS[1:]),
    ],
)
def test_tegra_chips_run_no_desktop_code(target, chips):
    assert [chip for chip in CHIPS if runs_on(target, parse_device(chip))] == chips


def test_sm_107_has_its_oversized_shared_memory():
    assert parse_device("sm_107").shared_limit_bytes == 334848


def packed(bundle, version, method, size=None):
    body = [zlib.compress, zstandard.compress][method](bundle)
    size = len(bundle) if size is None else size
    sizes = {
        1: struct.pack("<I", size & 0xFFFFFFFF),
        2: struct.pack("<II", len(body) + 24, size & 0xFFFFFFFF),
        3: struct.pack("<QQ", len(body) + 32, size),
    }
    return b"CCOB" + struct.pack("<HH", version, method) + sizes[version] + bytes(8) + body


@pytest.mark.parametrize("method", [0, 1])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_compressed_bundle_is_read(version, method):
    data = packed(offload_bundle(code_object("k")), version, method)
    assert inspect_kernel(data, "k", "gfx942", "k.co").kernel.params == (8, 4)
    with pytest.raises(BinaryError, match="truncated"):
        read_images(data[:-30], "k.co")
    for damaged in mutations(data, 200):
        try:
            assert all(image.target for image in read_images(damaged, "k.co"))
        except BinaryError as error:
            assert "k.co" in str(error)


def test_a_bundle_that_claims_to_be_huge_is_refused_unread():
    with pytest.raises(BinaryError, match="over the limit"):
        read_images(packed(b"", 3, 1, size=1 << 40), "k.co")


def test_a_member_for_an_unknown_chip_spoils_no_other():
    unknown = bytearray(code_object("k", params=(4,)))
    unknown[48] = 0xFE
    data = offload_bundle(bytes(unknown), code_object("k"))
    assert inspect_kernel(data, "k", "gfx942", "k.co").kernel.params == (8, 4)
    with pytest.raises(BinaryError, match=r"built for gfx\?\(0xfe\), gfx942, not for gfx950"):
        inspect_kernel(data, "k", "gfx950", "k.co")
