import itertools
import json
import os
import shutil
import socket
from types import SimpleNamespace

import pytest

from artifact_loader.cli.main import artifact_sync
from artifact_loader.publish.publisher import publish
from tests.support import real_servers
from tests.support.real_servers import bucket_variables, free_ports
from tests.support.syncing import release

_NAMES = map("kernels/s{}".format, itertools.count())


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    """Short pauses, and no cloud or saved login that a client could turn to."""
    monkeypatch.setattr("artifact_loader.store.mirrors._FIRST_PAUSE_SECONDS", 1e-4)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("AWS_", "ORAS_", "DOCKER_"))]:
        monkeypatch.delenv(name)
    for name, value in bucket_variables(f"http://127.0.0.1:{free_ports(1)[0]}").items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    publish(release(), folder / "store", folder / "manifest.toml")
    publish(release((64, 128, 256)), folder / "store", folder / "newer.toml")
    return folder


@pytest.fixture
def manifest(published, tmp_path):
    """Beside it are `store` and the next release, `newer.toml`."""
    shutil.copytree(published, tmp_path, dirs_exist_ok=True)
    return tmp_path / "manifest.toml"


@pytest.fixture
def sync(capsys):
    def run(*words, code=0):
        capsys.readouterr()
        try:
            exit_code = artifact_sync(list(map(str, words)))
        except SystemExit as stop:
            exit_code = stop.code
        out, err = capsys.readouterr()
        assert exit_code == code, out + err
        data = json.loads(out) if "--json" in words else None
        return SimpleNamespace(out=out, err=err, data=data)

    return run


@pytest.fixture
def air_gap(manifest, monkeypatch):
    """Call it to lose the store, the network and the cache."""

    def cross(cache="far-cache"):
        shutil.rmtree(manifest.parent / "store", ignore_errors=True)
        monkeypatch.delenv("ARTIFACT_LOADER_STORES", raising=False)
        monkeypatch.setenv("ARTIFACT_LOADER_CACHE", str(manifest.parent / cache))
        monkeypatch.setattr(socket, "socket", None)
        return manifest.parent / cache

    return cross


@pytest.fixture(scope="session")
def seaweedfs():
    with real_servers.seaweedfs() as server:
        yield server


@pytest.fixture(scope="session")
def docker_registry():
    with real_servers.docker_registry() as server:
        yield server


@pytest.fixture(params=["folder", "bucket", "registry"])
def store(request, tmp_path, monkeypatch):
    if request.param == "registry":
        return f"oci+http://{request.getfixturevalue('docker_registry').host}/{next(_NAMES)}"
    if request.param == "bucket":
        for name, value in request.getfixturevalue("seaweedfs").variables.items():
            monkeypatch.setenv(name, value)
        return f"s3://{next(_NAMES)}"
    return str(tmp_path / "elsewhere")
