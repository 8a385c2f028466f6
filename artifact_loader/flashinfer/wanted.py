"""A file in FlashInfer's layout, whose lists give a hash but no size."""

from __future__ import annotations

from functools import partial
from itertools import islice

from artifact_loader.store.downloads import Wanted
from artifact_loader.store.verify import verified
from artifact_loader.transports.base import Readable
from kernel_meta import limits

# The largest real file is a header of 9 MB.
FILE_BYTES = 64 * limits.MIB


def wanted_file(path: str, sha256: str) -> Wanted[bytes]:
    def accept(source: Readable) -> bytes:
        # In pieces, since one read of the limit would map and unmap all of it for each file.
        pieces = iter(partial(source.read, limits.MIB), b"")
        return verified(b"".join(islice(pieces, FILE_BYTES // limits.MIB)), sha256)

    return Wanted(path, FILE_BYTES, accept)
