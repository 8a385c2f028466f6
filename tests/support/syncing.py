"""A small release of two families, and ways to look at the files that hold it."""

import io
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from artifact_loader import Registry
from artifact_loader.store.blocks import read_members
from kernel_meta.columns import Column
from kernel_meta.model import Blob, Kernel, Row
from tests.support.tables import grid_rows, image_of, make_draft, sha256

SCRIPT = Path(sys.executable).with_name("artifact-sync")
ARCHS = ("sm_80", "sm_90a", "sm_100a", "sm_100f", "sm_103a")
HEADER, LIBRARY = b"// a header\n" * 9, b"a host library for sm_103a"


def release(head_dims=(64, 128)):
    """fmha has a header and a library that no entry names; gemm has other columns."""
    fmha = make_draft(grid_rows(ARCHS, head_dims))
    extra = {sha256(HEADER): HEADER, sha256(LIBRARY): LIBRARY}
    blobs = [Blob(sha256(HEADER), len(HEADER)), Blob(sha256(LIBRARY), len(LIBRARY), "sm_103a")]
    contents = fmha.contents._replace(
        blobs=[*fmha.contents.blobs, *blobs],
        files={"include/meta.h": sha256(HEADER), "host.so": sha256(LIBRARY)},
    )
    rows = [
        Row(arch, {"n": n}, (Kernel(f"gemm_{arch}_{n}", sha256(image_of(f"gemm_{arch}_{n}"))),))
        for arch in ("sm_80", "sm_90a")
        for n in (1, 2, 3)
    ]
    return [
        fmha._replace(
            contents=contents, read=lambda digest: extra.get(digest) or fmha.read(digest)
        ),
        make_draft(rows, "gemm", [Column("n", "int")]),
    ]


def entries(manifest):
    return [entry for family in Registry(manifest).values() for entry in family]


def all_read_right(found):
    assert found
    return all(entry.read() == image_of(entry.symbol) for entry in found)


def blobs_in(store):
    """By the blocks' own lists, whatever any index says."""
    found = set()
    for name in store.names("v1/blocks"):
        with store.open(name) as source:
            found |= {blob.sha256 for blob in read_members(io.BytesIO(source.read(1 << 24)))}
    return found


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


def objects(folder, kind):
    return sorted(Path(folder, "v1", kind).glob("[0-9a-f]" * 64))


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


@contextmanager
def service(*words, **variables):
    """The URL of `artifact-sync serve`."""
    command = [SCRIPT, "serve", "--port=0", *map(str, words)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()
    assert process.returncode == 0
