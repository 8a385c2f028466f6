"""Files that hold code for several targets: NVIDIA fatbins and Clang offload bundles."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator

from kernel_meta import limits
from kernel_meta.binaries.elf import require_length
from kernel_meta.errors import BinaryError

FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
PACKED_BUNDLE_MAGIC = b"CCOB"

_FATBIN = struct.Struct("<6xHQ")
# The member header is undocumented; these fields come from the output of `fatbinary`.
_MEMBER = struct.Struct("<H2xIQI20xQ8xQ")
_KIND_PTX, _KIND_CUBIN = 1, 2
_FLAG_LZ4, _FLAG_ZSTD = 0x2000, 0x8000
_BUNDLE_ENTRY = struct.Struct("<QQQ")
# For each version of a compressed bundle, this reads the method and the unpacked size.
_PACKED_BUNDLES = {b"\1\0": "<6xHI8x", b"\2\0": "<6xH4xI8x", b"\3\0": "<6xH8xQ8x"}
_BUNDLE_METHODS = {0: "zlib", 1: "zstd"}


def fatbin_members(data: bytes) -> Iterator[bytes]:
    """Yields each cubin and PTX module, unpacked."""
    require_length(data, _FATBIN.size)
    at, size = _FATBIN.unpack_from(data)
    end, unpacked_total = at + size, 0
    require_length(data, end)
    while at < end:
        kind, header_size, size, packed_size, flags, unpacked_size = _MEMBER.unpack_from(data, at)
        start, at = at + header_size, at + header_size + size
        if header_size < _MEMBER.size or at > end:
            raise BinaryError("a member runs past the end of the fatbin")
        if kind not in (_KIND_PTX, _KIND_CUBIN):
            continue
        if flags & (_FLAG_LZ4 | _FLAG_ZSTD):
            unpacked_total += unpacked_size
            _check_unpacked_size(unpacked_total)
            method = "zstd" if flags & _FLAG_ZSTD else "lz4"
            yield _unpack(data[start : start + packed_size], method, unpacked_size)
        else:
            yield data[start:at]


def bundle_members(data: bytes) -> Iterator[bytes]:
    """Yields each code object."""
    if data.startswith(PACKED_BUNDLE_MAGIC):
        data = _unpack_bundle(data)
    (count,) = struct.unpack_from("<Q", data, len(BUNDLE_MAGIC))
    at, total = len(BUNDLE_MAGIC) + 8, 0
    for _ in range(count):
        require_length(data, at + _BUNDLE_ENTRY.size)
        start, size, name_size = _BUNDLE_ENTRY.unpack_from(data, at)
        at, total = at + _BUNDLE_ENTRY.size + name_size, total + size
        if size and not data.startswith(b"host-", at - name_size):
            require_length(data, max(start + size, total))
            yield data[start : start + size]


def _unpack_bundle(data: bytes) -> bytes:
    header = _PACKED_BUNDLES.get(data[4:6])
    method, size = struct.unpack_from(header, data) if header else (None, 0)
    if header is None or method not in _BUNDLE_METHODS:
        raise BinaryError("it is a bundle that is compressed in a way that we do not know")
    _check_unpacked_size(size)
    unpacked = _unpack(data[struct.calcsize(header) :], _BUNDLE_METHODS[method], size)
    require_length(unpacked, size)
    return unpacked


def _check_unpacked_size(size: int) -> None:
    if size > limits.BLOB_BYTES:
        raise BinaryError(f"it unpacks to over the limit of {limits.BLOB_BYTES} bytes")


def _unpack(packed: bytes, method: str, size: int) -> bytes:
    import lz4.block
    import zstandard

    try:
        if method == "zstd":
            return zstandard.ZstdDecompressor().stream_reader(packed).read(size)
        if method == "zlib":
            return zlib.decompressobj().decompress(packed, max(size, 1))  # Zero means no limit.
        return bytes(lz4.block.decompress(packed, uncompressed_size=size))
    except (
        zstandard.ZstdError,
        zlib.error,
        lz4.block.LZ4BlockError,
        OverflowError,
        ValueError,
    ) as error:
        raise BinaryError(f"a compressed member is damaged ({error})") from None
