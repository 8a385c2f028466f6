import re

import pytest
import requests

from artifact_loader.cli.main import artifact_sync, kernel_meta
from artifact_loader.flashinfer.layout import Layout
from kernel_meta.errors import InputError
from kernel_meta.model import Blob, Contents
from kernel_meta.table import Table
from kernel_meta.table_writer import encode_table
from tests.support import foreign
from tests.support.foreign import CUTE_DSL, FMHA, read_tree

CUBIN = f"{FMHA}/fmhaSm100fKernel_BF16H64Q8.cubin"


def table_of(path, digest="1" * 64, name="files"):
    about = {"format": "flashinfer"}
    return encode_table(Contents(name, [], [], [Blob(digest, 1)], {path: digest}, about=about))


def export(published, folder, *filters):
    words = ["export", "-m", str(published.manifest), str(folder), "--format", "flashinfer"]
    assert artifact_sync([*words, *filters]) == 0
    return read_tree(folder)


def test_the_listings_lead_to_every_file(published, served):
    found, folders = {}, [""]
    while folders:
        folder = folders.pop()
        for link in re.findall(r'href="(.*?)"', requests.get(served + folder).text):
            if link.endswith("/"):
                folders.append(folder + link)
            else:
                found[folder + link] = requests.get(served + folder + link).content
    assert found == published.files
    assert requests.get(served + CUBIN.replace("gen/", "gen//")).content == found[CUBIN]
    assert requests.get(f"{served}{CUTE_DSL}/gone.so").status_code == 404


def test_a_name_stays_text_in_a_listing():
    page = Layout([Table(table_of('<i>/"><script>.cubin'))]).listing("/<i>/")
    assert b"<script>" not in page and b"<i>" not in page
    assert b'href="%22%3E%3Cscript%3E.cubin"' in page


def test_two_families_cannot_claim_one_path():
    with pytest.raises(InputError, match="files and other hold different files at a/b"):
        Layout([Table(table_of("a/b")), Table(table_of("a/b", "2" * 64, "other"))])


def test_export_rebuilds_the_tree_and_mends_it(published, tmp_path):
    folder = foreign.write_tree(tmp_path / "cubins", {"older/release.cubin": b"not ours"})
    whole = published.files | {"older/release.cubin": b"not ours"}
    assert export(published, folder) == whole
    (folder / CUBIN).write_bytes(b"damaged")
    before = (folder / FMHA / "checksums.txt").stat().st_ino
    assert export(published, folder) == whole
    assert (folder / FMHA / "checksums.txt").stat().st_ino == before


def test_an_export_for_one_architecture(published, tmp_path):
    left_out = published.files.keys() - export(published, tmp_path / "a", "--arch", "sm_103").keys()
    assert left_out == {f"{FMHA}/fmhaSm100aKernel_INT8H64Q8.cubin", f"{CUTE_DSL}/here.so"}


def test_an_export_by_column_keeps_the_lists_and_headers(published, tmp_path):
    files = export(published, tmp_path / "a", "--family", "fmha", "--where", "data_type_q=fp16")
    assert sorted(path.rpartition("/")[2] for path in files) == [
        "checksums.txt",
        "flashInferMetaInfo.h",
        "fmhaSm100fKernel_FP16H64Q8.cubin",
    ]


def test_a_mirror_in_place_can_be_pulled_and_exported(release, mirror, tmp_path, monkeypatch):
    assert kernel_meta(["import", mirror.url, "--in-place", *release.pins, *release.target]) == 0
    assert artifact_sync(["pull", "-m", str(release.manifest)]) == 0
    monkeypatch.setenv("ARTIFACT_LOADER_OFFLINE", "1")
    assert export(release, tmp_path / "cubins") == release.files
