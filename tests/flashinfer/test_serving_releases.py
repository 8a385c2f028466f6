"""One `serve` through a rolling upgrade, and in front of stores that hold only a subset."""

import re
import shutil

import pytest
import requests

from artifact_loader.cli.main import artifact_sync, kernel_meta
from tests.support import foreign
from tests.support import server as faults
from tests.support.foreign import CUTE_DSL, FMHA
from tests.support.syncing import service

NEXT_FMHA = FMHA.replace("a1", "f6")
ONLY_SM_100 = {f"{FMHA}/fmhaSm100aKernel_INT8H64Q8.cubin", f"{CUTE_DSL}/here.so"}


def crawl(url, folder=""):
    found = {}
    for link in re.findall(r'href="(.*?)"', requests.get(f"{url}/{folder}").text):
        if link.endswith("/"):
            found |= crawl(url, folder + link)
        else:
            found[folder + link] = requests.get(f"{url}/{folder}{link}").content
    return found


@pytest.fixture
def upgrade(published, tmp_path):
    """The next release has other attention kernels, the same GEMMs, and a store of its own."""
    files = foreign.fmha_folder(folder=NEXT_FMHA, salt="next") | foreign.gemm_folder()
    target = ["--store", str(tmp_path / "next-store"), "-m", str(tmp_path / "next.toml")]
    assert kernel_meta(["import", str(foreign.write_tree(tmp_path / "next", files)), *target]) == 0
    return files


def test_two_releases_side_by_side(published, upgrade, tmp_path, capfd):
    with service("-m", published.manifest, "-m", tmp_path / "next.toml") as url:
        assert crawl(url) == published.files | upgrade
        assert "miss" not in capfd.readouterr().err
        assert requests.get(f"{url}/{FMHA}/no%0Asuch.cubin").status_code == 404
    assert f"miss: '/{FMHA}/no\\nsuch.cubin' for 127.0.0.1\n" in capfd.readouterr().err


def test_a_release_that_cannot_be_had_hides_no_other(published, upgrade, tmp_path):
    shutil.move(tmp_path / "next-store", tmp_path / "away")
    with service("-m", tmp_path / "next.toml", "-m", published.manifest) as url:
        assert crawl(url) == published.files
        assert requests.get(f"{url}/{NEXT_FMHA}/checksums.txt").status_code == 502
        shutil.move(tmp_path / "away", tmp_path / "next-store")
        assert requests.get(f"{url}/{NEXT_FMHA}/checksums.txt").status_code == 200
        assert crawl(url) == published.files | upgrade


@pytest.mark.parametrize("source", ["bundle", "folder", "server"])
def test_only_what_a_subset_has_is_listed(published, tmp_path, source):
    command, subset = "export" if source == "bundle" else "mirror", tmp_path / "subset"
    assert (
        artifact_sync([command, "-m", str(published.manifest), str(subset), "--arch=sm_103"]) == 0
    )
    with faults.serve(subset) as server:
        store = server.url if source == "server" else subset
        with service(
            store, "-m", published.manifest, ARTIFACT_LOADER_CACHE=tmp_path / "own"
        ) as url:
            assert crawl(url) == {p: d for p, d in published.files.items() if p not in ONLY_SM_100}
            assert {requests.get(f"{url}/{path}").status_code for path in ONLY_SM_100} == {404}


def test_a_listing_is_not_cut_short_by_an_upstream_that_fails(published):
    with (
        faults.serve(published.store) as server,
        service(server.url, "-m", published.manifest) as url,
    ):
        server.fail("indexes", faults.status(401))
        assert requests.get(f"{url}/{FMHA}/").status_code == 502


def test_a_local_release_waits_for_no_other_ones_table(published, upgrade, tmp_path):
    with faults.serve(tmp_path / "next-store") as server:
        manifest = tmp_path / "next.toml"
        manifest.write_text(manifest.read_text().replace("next-store", server.url))
        with service("-m", manifest, "-m", published.manifest) as url:
            assert requests.get(f"{url}/{FMHA}/checksums.txt").status_code == 200
    assert server.requests == []
