import pytest

from artifact_loader import Registry
from artifact_loader.publish.publisher import publish
from tests.support.tables import grid_rows, make_draft


@pytest.fixture
def manifest(tmp_path):
    publish([make_draft(grid_rows())], tmp_path / "store", tmp_path / "manifest.toml")
    return tmp_path / "manifest.toml"


@pytest.fixture
def entry(manifest):
    """Opens the registry anew, as another process would."""

    def resolve(**request):
        request = {"arch": "sm_90", "dtype": "bf16", "head_dim": 128, **request}
        return Registry(manifest)["fmha"].resolve(**request)

    return resolve


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("artifact_loader.store.mirrors._FIRST_PAUSE_SECONDS", 1e-5)
