import importlib.util

import pytest

from artifact_loader import StoreUnavailable
from tests.support import server as faults
from tests.support.server import read_block, serve


@pytest.fixture
def proxy(server, monkeypatch):
    with serve(server.folder) as proxy:
        monkeypatch.setenv("all_proxy", proxy.url.replace("//", "//me:s3cret@"))
        yield proxy


def test_a_redirect_to_an_exempt_host_leaves_the_proxy(server, proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost")
    direct = server.url.replace("127.0.0.1", "localhost")
    proxy.fail("", faults.status(302, Location=f"{direct}/v1/blocks/0"))
    assert read_block(server.url) == b"block"
    assert proxy.count() == server.count() == 1
    assert "Proxy-Authorization" in proxy.headers[0].keys() - server.headers[0].keys()


def test_a_token_service_has_its_own_proxy(server, proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    realm = server.url.replace("127.0.0.1", "localhost") + "/token"
    answers = [
        faults.instead(b"block"),
        faults.status(401, WWW_Authenticate=f'Bearer realm="{realm}"'),
    ]
    server.fault = lambda path: answers.pop()
    proxy.fail("", faults.instead(b'{"token": "t"}'))
    assert read_block(f"oci+{server.url}/k") == b"block"
    assert proxy.count() == proxy.count(realm) == 1


@pytest.mark.parametrize("scheme", ["http:", "https:"])
@pytest.mark.parametrize("status", [403, 407, 502])
def test_a_proxys_answer_is_reported(server, proxy, scheme, status):
    proxy.fail("", faults.status(status))
    with pytest.raises(StoreUnavailable, match=f"HTTP {status}"):
        read_block(server.url.replace("http:", scheme))


@pytest.mark.parametrize("form", ["socks5://me:s3cret@", "ftp://me:s3cret@", "http://me:s3cret/x@"])
def test_a_proxy_that_cannot_be_used_is_named(server, monkeypatch, form):
    if form.startswith("socks") and importlib.util.find_spec("socks"):
        pytest.skip("PySocks is installed")
    monkeypatch.setenv("all_proxy", server.url.replace("http://", form))
    with pytest.raises(StoreUnavailable, match="proxy") as caught:
        read_block(server.url)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "body", "cause"),
    [
        ("oci+{}/k", b'{"errors": [{"code": "DENIED", "message": "s3cret"}]}', "403 DENIED"),
        ("s3://b/p", b"<Error><Code>ExpiredToken</Code>s3cret</Error>", "403 ExpiredToken"),
    ],
)
def test_a_servers_name_for_an_error_is_kept(server, url, body, cause):
    server.fail("", lambda handler, _: handler.answer(403, body))
    with pytest.raises(StoreUnavailable, match=f"{cause}$"):
        read_block(url.format(server.url))
