import base64
import json
import os
from urllib.parse import parse_qs

import pytest

from artifact_loader import StoreUnavailable
from artifact_loader.settings import read_settings
from artifact_loader.transports.docker_login import Login, saved_login
from tests.support.server import read_block

HOST = "registry.example:5000"
HELPERS = {
    "echo": """echo "{\\"Username\\": \\"$1\\", \\"Secret\\": \\"$(cat)\\"}\"""",
    "token": """echo '{"Username": "<token>", "Secret": "refresh"}'""",
    "empty": "echo credentials not found in native keychain; exit 1",
    "broken": "echo s3cret; exit 3",
}


def auth(login):
    return {"auth": base64.b64encode(login.encode()).decode()}


@pytest.fixture
def save(server, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, script in HELPERS.items():
        (tmp_path / f"docker-credential-{name}").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / f"docker-credential-{name}").chmod(0o755)
    return lambda config: (tmp_path / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"auths": {HOST: auth("me:a:b")}}, Login("me", "a:b")),
        ({"auths": {f"https://{HOST}/v2/": auth("me:pw")}}, Login("me", "pw")),
        ({"auths": {HOST: {"username": "me", "password": "pw"}}}, Login("me", "pw")),
        ({"auths": {"registry.example": auth("me:pw"), HOST: {}}}, Login()),
        ({"auths": {HOST: auth("old:pw")}, "credsStore": "echo"}, Login("get", HOST)),
        ({"auths": {HOST: auth("old:pw")}, "credsStore": "empty"}, Login()),
        ({"credsStore": "echo", "credHelpers": {HOST: "token"}}, Login(identity_token="refresh")),
        ({"credHelpers": {"other.example": "broken"}}, Login()),
    ],
)
def test_the_login_is_the_one_that_docker_would_use(save, config, expected):
    save(config)
    assert tuple(saved_login(HOST, read_settings())) == tuple(expected)


def test_docker_hubs_key_and_the_variable_that_comes_first(save, monkeypatch):
    save({"credsStore": "echo"})
    hub = "registry-1.docker.io"
    assert saved_login(hub, read_settings()).password == "https://index.docker.io/v1/"
    monkeypatch.setenv("DOCKER_AUTH_CONFIG", json.dumps({"auths": {"docker.io": auth("ci:pw")}}))
    assert [saved_login(host, read_settings()).user for host in (hub, HOST)] == ["ci", "get"]


def as_registry(server, grants):
    def answer(handler, body):
        if handler.path.startswith("/token"):
            form = handler.rfile.read(int(handler.headers.get("Content-Length", 0))).decode()
            handler.answer(200 if grants(parse_qs(form)) else 401, b'{"access_token": "t"}')
        elif handler.headers.get("Authorization") == "Bearer t":
            handler.answer(200, b"block")
        else:
            handler.answer(401, b"", {"WWW-Authenticate": f'Bearer realm="{server.url}/token"'})

    server.fail("", answer)
    return f"oci+{server.url}/k"


def test_an_identity_token_is_exchanged(server, save):
    save({"credsStore": "token"})
    url = as_registry(server, lambda form: form.get("refresh_token") == ["refresh"])
    assert read_block(url) == b"block"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "docker login"),
        ({"credsStore": "broken"}, "failed with status 3"),
        ({"credsStore": "absent"}, "cannot run docker-credential-absent"),
        (["s3cret"], "Docker's JSON form"),
    ],
)
def test_only_a_private_registry_needs_a_usable_login(server, save, config, cause):
    save(config)
    assert read_block(as_registry(server, lambda form: True)) == b"block"
    with pytest.raises(StoreUnavailable, match=f"HTTP 401.*{cause}") as caught:
        read_block(as_registry(server, lambda form: False))
    assert "s3cret" not in str(caught.value)
