"""Tables and indexes are stored as one zstd frame that states its size."""

from __future__ import annotations

import zstandard

from artifact_loader.store.verify import corrupt
from artifact_loader.transports.base import Readable


def pack_frame(data: bytes, level: int = 9) -> bytes:
    parameters = zstandard.ZstdCompressionParameters.from_level(
        level, source_size=len(data), window_log=24, write_checksum=1
    )
    return zstandard.ZstdCompressor(compression_params=parameters).compress(data)


def read_frame(source: Readable, limit_bytes: int) -> bytes:
    packed = bytearray()
    while len(packed) <= limit_bytes and (chunk := source.read(1 << 20)):
        packed += chunk
    try:
        if not 0 <= zstandard.frame_content_size(packed) <= limit_bytes:
            raise zstandard.ZstdError(f"it does not unpack within {limit_bytes} bytes")
        return zstandard.ZstdDecompressor().decompress(packed, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise corrupt(bytes(packed[:1024]), str(error)) from None
