import io
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from artifact_loader import ArtifactError, IntegrityError, Registry, StoreUnavailable
from artifact_loader.manifest import read_manifest
from artifact_loader.manifest.writer import write_pins
from artifact_loader.publish.publisher import publish
from artifact_loader.publish.similarity import group_similar, sketch
from artifact_loader.store.blocks import (
    pack_block,
    pack_frame,
    read_blob,
    read_blobs,
    read_frame,
    read_members,
)
from artifact_loader.store.index import BlockRef, Index, read_index
from artifact_loader.transports.base import Store
from artifact_loader.transports.folder import FolderStore
from kernel_meta.model import Blob, Contents, Draft
from tests.support.tables import grid_rows, image_of, make_draft, sha256


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_pin_ignores_order_and_packing(tmp_path):
    (first,) = publish([make_draft(grid_rows())], tmp_path / "a", effort="fast")
    (second,) = publish([make_draft(grid_rows()[::-1])], tmp_path / "b", effort="max")
    assert first.pin == second.pin


def test_publishing_again_writes_nothing(tmp_path):
    publish([make_draft(grid_rows())], tmp_path / "store", tmp_path / "m.toml")
    before = snapshot(tmp_path)
    (again,) = publish([make_draft(grid_rows())], tmp_path / "store", tmp_path / "m.toml")
    assert (again.new_bytes, snapshot(tmp_path)) == (0, before)


@pytest.mark.parametrize("kind", ["tables", "indexes", "blocks"])
def test_publishing_again_mends_a_store(tmp_path, kind):
    publish([make_draft(grid_rows())], tmp_path)
    path = next((tmp_path / "v1" / kind).iterdir())
    intact = path.read_bytes()
    path.write_bytes(intact[:-3] + b"bad")
    publish([make_draft(grid_rows())], tmp_path)
    assert path.read_bytes() == intact


def test_no_block_mixes_architectures(tmp_path):
    rows = grid_rows()
    publish([make_draft(rows)], tmp_path)
    arch_of = {row.sha256: row.arch for row in rows}
    blocks = [io.BytesIO(path.read_bytes()) for path in (tmp_path / "v1/blocks").iterdir()]
    archs = [sorted({arch_of[blob.sha256] for blob in read_members(block)}) for block in blocks]
    assert sorted(archs) == [["sm_80"], ["sm_90a"]]


@pytest.mark.parametrize("failing", ["blocks", "indexes", "tables"])
def test_the_pin_is_written_last(tmp_path, monkeypatch, failing):
    write = FolderStore.write

    def flaky(store, name, data):
        if failing in name:
            raise StoreUnavailable("full")
        write(store, name, data)

    monkeypatch.setattr(FolderStore, "write", flaky)
    monkeypatch.setattr(FolderStore, "update", Store.update)
    with pytest.raises(StoreUnavailable):
        publish([make_draft(grid_rows())], tmp_path, tmp_path / "m.toml")
    assert not (tmp_path / "m.toml").exists() and not (tmp_path / "v1/tables").exists()


def test_a_source_file_with_another_hash_is_named(tmp_path):
    contents = Contents("f", [], [], [Blob("a" * 64, 5)], {"dir/k.cubin": "a" * 64})
    with pytest.raises(IntegrityError, match=r"dir/k\.cubin of f is corrupt"):
        publish([Draft(contents, lambda digest: b"hello")], tmp_path)


def test_blobs_of_every_size_come_back(tmp_path):
    rng = random.Random(0)
    blobs = {sha256(data): data for data in map(rng.randbytes, (0, 1, 9, 3 << 20, 5 << 20))}
    contents = Contents("f", [], [], [Blob(digest, len(data)) for digest, data in blobs.items()])
    publish([Draft(contents, blobs.__getitem__)], tmp_path, tmp_path / "m.toml")
    registry = Registry(tmp_path / "m.toml")
    assert {digest: registry.read(digest) for digest in blobs} == blobs


def test_near_copies_share_a_block():
    rng = random.Random(0)
    bases = [rng.randbytes(20000) for _ in range(5)]
    blobs = [bases[at % 5] + rng.randbytes(800) for at in range(20)]
    groups = group_similar(list(map(sketch, blobs)), [1 << 20] * 20)
    assert sorted(sorted(group) for group in groups) == [list(range(n, 20, 5)) for n in range(5)]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.binary(max_size=40), st.integers(0, 3 << 20)), max_size=30))
def test_grouping_loses_nothing_and_keeps_blocks_small(blobs):
    sizes = [size for _, size in blobs]
    groups = group_similar([sketch(data) for data, _ in blobs], sizes)
    assert sorted(at for group in groups for at in group) == list(range(len(blobs)))
    assert all(sum(sizes[at] for at in group) <= 4 << 20 for group in groups)


def test_damaged_blocks_and_indexes_give_right_bytes_or_our_errors():
    rng = random.Random(2)
    blobs = {sha256(image_of(name)): image_of(name) for name in "abc"}
    last = Blob(list(blobs)[-1], len(image_of("c")))
    index = read_frame(io.BytesIO(Index("f", [BlockRef("a" * 64, 5, (0, 1))]).encode()), 999)

    def damaged(data):
        at = rng.randrange(min(len(data), rng.choice([140, 9999])))
        return data[:at] + rng.choice([b"", b"[", b"-", rng.randbytes(1)]) + data[at + 1 :]

    block, refused = pack_block(blobs, 3), 0
    for _ in range(1000):
        for holds in (
            lambda: read_blob(io.BytesIO(damaged(block)), last) == image_of("c"),
            lambda: all(sha256(d) == b.sha256 for b, d in read_blobs(io.BytesIO(damaged(block)))),
            lambda: len(read_index(io.BytesIO(pack_frame(damaged(index)))).blocks_for(0)) <= 1,
        ):
            try:
                assert holds()
            except ArtifactError:
                refused += 1
    assert refused > 1500


def test_a_bomb_is_refused_before_it_is_unpacked():
    with pytest.raises(IntegrityError, match="within 1000 bytes"):
        read_frame(io.BytesIO(pack_frame(bytes(1 << 20))), 1000)


def test_only_the_pin_changes_in_a_manifest(tmp_path):
    text = '\ufeff# ours\r\nstores = [ "x" ]  # near\r\n\r\n[families]\r\na = "{}"  # why\r\n'
    path = tmp_path / "m.toml"
    path.write_bytes(text.format("0" * 64).encode())
    assert write_pins(path, {"a": "1" * 64}, "other")
    assert path.read_bytes().decode() == text.format("1" * 64)
    assert not write_pins(path, {"a": "1" * 64}, "other")


def test_no_secret_is_written_to_a_manifest(tmp_path):
    write_pins(tmp_path / "m.toml", {}, "https://me:s3cret@kernels.example/store")
    assert read_manifest(tmp_path / "m.toml").stores == ("https://kernels.example/store",)


def test_publishers_at_once_keep_each_others_pins(tmp_path):
    program = f"""
import sys
from artifact_loader.manifest.writer import write_pins
for n in range(10):
    write_pins({str(tmp_path / "m.toml")!r}, {{f"{{sys.argv[1]}}{{n}}": "0" * 64}})"""
    writers = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(read_manifest(tmp_path / "m.toml").pins) == 30


def test_blobs_of_different_groups_share_no_block(tmp_path):
    publish([make_draft(grid_rows())], tmp_path, group=lambda sha256: str(sha256 < "8"))
    for path in (tmp_path / "v1/blocks").iterdir():
        members = read_members(io.BytesIO(path.read_bytes()))
        assert len({member.sha256 < "8" for member in members}) == 1


def test_an_index_is_not_read_once_for_each_family(tmp_path, monkeypatch):
    names, real_open = [], FolderStore.open
    monkeypatch.setattr(FolderStore, "open", lambda s, n: names.append(n) or real_open(s, n))
    for head_dim in (64, 128):
        rows = grid_rows(head_dims=(head_dim,))
        publish([make_draft(rows, f"f{n}") for n in range(20)], tmp_path)
    assert sum("indexes" in name for name in names) <= 2 * 20 * 5
