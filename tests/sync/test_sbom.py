import json
from pathlib import Path

import pytest

from artifact_loader import Registry
from artifact_loader.publish.publisher import publish
from artifact_loader.transports.bundle import BundleStore
from tests.support.syncing import blobs_in, release

PROVENANCE = {
    "package": "FlashInfer_Cubin",
    "version": "0.6.13+cu130",
    "repository": "git@example.com:a team/kernels.git",
    "commit": "c0ffee",
    "license": 'See the file "LICENSE"',
    "compilers": ["nvcc 12.9", "nvcc 13.0"],
}


@pytest.fixture
def sbom(sync):
    from cyclonedx.schema import SchemaVersion
    from cyclonedx.validation.json import JsonStrictValidator

    def write(*words):
        sync("export", *words, "sbom.json", "--format=cyclonedx")
        text = Path("sbom.json").read_text()
        assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
        return json.loads(text)

    return write


def hashes(document):
    return {one["hashes"][0]["content"] for f in document["components"] for one in f["components"]}


def test_a_manifest_lists_every_family_and_blob_with_its_source(sbom):
    fmha, gemm = release()
    fmha = fmha._replace(contents=fmha.contents._replace(about={"provenance": PROVENANCE}))
    publish([fmha, gemm], "store", "m.toml")
    document, registry = sbom("-m", "m.toml"), Registry("m.toml")
    assert hashes(document) == {h for family in registry.values() for h in family.table.digests}
    first, second = document["components"]
    assert first["purl"] == "pkg:pypi/flashinfer-cubin@0.6.13%2Bcu130"
    assert first["licenses"][0]["license"]["name"] == PROVENANCE["license"]
    assert first["externalReferences"][0]["url"] == "ssh://example.com/a%20team/kernels.git"
    assert [one["value"] for one in first["properties"]] == ["c0ffee", "nvcc 12.9", "nvcc 13.0"]
    assert "include/meta.h" in [one["name"] for one in first["components"]]
    assert (second["name"], second["version"]) == ("gemm", registry["gemm"].pin)
    assert sbom("-m", "m.toml") == document


def test_a_bundle_lists_just_what_it_holds(manifest, sync, sbom, air_gap):
    sync("export", "-m", manifest, "-m", "newer.toml", "b", "--family=fmha", "--arch=sm_90")
    air_gap()
    document = sbom("-m", "b")
    assert hashes(document) == blobs_in(BundleStore("b"))
    assert len({family["bom-ref"] for family in document["components"]}) == 2
