"""Files that hold code for several targets: NVIDIA fatbins and Clang offload bundles."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from kernel_meta import limits
from kernel_meta.binaries.elf import require_length
from kernel_meta.errors import BinaryError

FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"

_FATBIN = struct.Struct("<6xHQ")
# The member header is undocumented; these fields come from the output of `fatbinary`.
_MEMBER = struct.Struct("<H2xIQI20xQ8xQ")
_KIND_PTX, _KIND_CUBIN = 1, 2
_FLAG_LZ4, _FLAG_ZSTD = 0x2000, 0x8000
_BUNDLE_ENTRY = struct.Struct("<QQQ")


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
            if unpacked_total > limits.BLOB_BYTES:
                raise BinaryError(f"it unpacks to over the limit of {limits.BLOB_BYTES} bytes")
            yield _unpack(data[start : start + packed_size], flags, unpacked_size)
        else:
            yield data[start:at]


def bundle_members(data: bytes) -> Iterator[bytes]:
    """Yields each code object. The host's entry is empty."""
    (count,) = struct.unpack_from("<Q", data, len(BUNDLE_MAGIC))
    at, total = len(BUNDLE_MAGIC) + 8, 0
    for _ in range(count):
        require_length(data, at + _BUNDLE_ENTRY.size)
        start, size, name_size = _BUNDLE_ENTRY.unpack_from(data, at)
        at, total = at + _BUNDLE_ENTRY.size + name_size, total + size
        if size:
            require_length(data, max(start + size, total))
            yield data[start : start + size]


def _unpack(packed: bytes, flags: int, size: int) -> bytes:
    import lz4.block
    import zstandard

    try:
        if flags & _FLAG_ZSTD:
            return zstandard.ZstdDecompressor().stream_reader(packed).read(size)
        return bytes(lz4.block.decompress(packed, uncompressed_size=size))
    except (zstandard.ZstdError, lz4.block.LZ4BlockError, OverflowError, ValueError) as error:
        raise BinaryError(f"a compressed member is damaged ({error})") from None
