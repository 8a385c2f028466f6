import os

import pytest

from tests.support.real_servers import bucket_variables
from tests.support.server import serve


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It holds the object v1/blocks/0, and is also the only cloud that a client can find."""
    (tmp_path / "v1/blocks").mkdir(parents=True)
    (tmp_path / "v1/blocks/0").write_bytes(b"block")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith(("AWS_", "DOCKER_"))]:
        monkeypatch.delenv(name)
    with serve(tmp_path) as store:
        for name, value in bucket_variables(store.url).items():
            monkeypatch.setenv(name, value)
        yield store
