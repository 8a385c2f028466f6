"""A set of manifests and a delta that names its base. Every later release must open these files."""

import hashlib
from pathlib import Path

from artifact_loader import Registry
from artifact_loader.cli.main import artifact_sync

HERE = Path(__file__).parent


def test_a_signed_set_reads_back_from_a_delta_and_its_base(monkeypatch):
    monkeypatch.setenv("ARTIFACT_LOADER_TRUSTED_KEYS", str(HERE / "signer.pub"))
    assert artifact_sync(["import", str(HERE / "delta.zip")]) == 1
    assert artifact_sync(["import", str(HERE / "base.zip"), str(HERE / "delta.zip")]) == 0
    for name in ("set.toml", "delta.zip"):
        registry = Registry(HERE / name)
        assert {name: len(family) for name, family in registry.items()} == {"fmha": 8, "moe": 4}
        for entry in (entry for family in registry.values() for entry in family):
            assert hashlib.sha256(entry.read()).hexdigest() == entry.sha256
