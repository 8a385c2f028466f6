import copy
import pickle
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from artifact_loader import ArtifactError, InputError, Registry
from artifact_loader.settings import read_settings
from artifact_loader.transports import locate, without_secrets
from artifact_loader.transports.urls import parse_url
from tests.support import server as faults
from tests.support.server import read_block, serve

SECRETS = st.lists(st.sampled_from([*"/?#@:[]%\\ ,+=&", "QQ", "77", "é"]), max_size=6).map("".join)


@given(
    st.sampled_from(["https://", "oci://", "s3://", "flashinfer+https://", "ftp://"]),
    st.sampled_from(["QQ:", "QQ", ":"]),
    SECRETS,
    st.sampled_from(["host.example", "host.example:81", "localhost"]),
)
def test_no_part_of_a_login_is_shown_however_it_is_spelt(scheme, user, secret, host):
    url = f"{scheme}{user}{secret}QQ@{host}/store"
    try:
        shown = without_secrets(url) + parse_url(url).hostname
    except InputError as error:
        shown = str(error)
    assert "qq" not in shown.lower() and "77" not in shown


@pytest.mark.parametrize(
    "text",
    [
        "me:s3cret@host/store",
        "https:/me:s3cret@host/store",
        "https//s3cret@host/store",
        "https://me:s3cret/store",
        "//me:s3cret@host/store",
        "s3:/me:s3cret@host/store",
        "https://first.last:123/s3cret@127.0.0.1/store",
        "https://first.last:123/s3cret@[::1]:8/store",
        "https://host/store?sig=a@s3cret",
        "https://host/store#s3cret",
    ],
)
def test_a_mistyped_url_shows_no_secret(text):
    assert "s3cret" not in without_secrets(text)
    with suppress(InputError):
        assert "://" in locate(text), "it must not become a folder"


@pytest.mark.parametrize(
    "location", ["https://cdn/gh/org/repo@v1.2/store", "s3://b/k@2", "stores/k@2", "k@2", "./a:b@c"]
)
def test_an_at_sign_in_a_path_is_no_login(location):
    assert without_secrets(location) == location


def test_an_at_sign_in_a_path_names_no_other_host(server, monkeypatch):
    monkeypatch.setenv("ARTIFACT_LOADER_TOKENS", f"{server.url}=s3cret")
    server.fail("", faults.instead(b"block"))
    with serve(server.folder) as other:
        path = f"/repo@{other.url.removeprefix('http://')}/store"
        assert read_block(server.url + path) == b"block"
    assert server.requests == [f"{path}/v1/blocks/0"] and not other.requests


def test_a_bucket_takes_no_login_in_its_url(server):
    with pytest.raises(ArtifactError, match="usual variables") as caught:
        read_block("s3://key:s3cret@bucket/prefix")
    assert "s3cret" not in str(caught.value) and not server.requests


def test_no_repr_or_pickle_holds_a_secret(server, tmp_path, monkeypatch):
    url = server.url.replace("//", "//me:s3,cret@")
    (tmp_path / "m.toml").write_text(f'stores = ["{url}"]')
    monkeypatch.setenv("ARTIFACT_LOADER_STORES", f"{url},{server.url}")
    monkeypatch.setenv("ARTIFACT_LOADER_TOKENS", f"{server.url}=s3cret")
    registry = Registry(tmp_path / "m.toml")
    for value in (registry, registry.manifest, registry.settings):
        assert not re.search("s3,?cret", f"{value!r} {pickle.dumps(value)}")
    assert copy.deepcopy(registry.settings) == read_settings()
    assert read_settings().stores == (url, server.url)
