import itertools
import socket
import ssl
import time

import pytest
import trustme

from artifact_loader.settings import read_settings
from artifact_loader.transports import open_store
from artifact_loader.transports.base import Unreachable
from tests.support.server import read_block, serve

HEAD = b"HTTP/1.1 200 OK\r\n"
EMPTY_DEFLATE_BLOCK = b"\0\0\0\xff\xff"
ENDLESS = {
    "header": (HEAD + b"X-Pad: ", b"a"),
    "continue": (b"", b"HTTP/1.1 100 Continue\r\n\r\n" * 99),
    "chunk size": (HEAD + b"Transfer-Encoding: chunked\r\n\r\n1;", b"a"),
    "body after a quick start": (
        HEAD + b"Content-Length: 9999999\r\n\r\n" + bytes(1 << 20),
        b"a",
    ),
    "gzip of nothing": (
        HEAD + b"Content-Encoding: gzip\r\n\r\n\x1f\x8b\x08" + bytes(7),
        EMPTY_DEFLATE_BLOCK * 99,
    ),
}


def dripping(start, again, finished):
    def drip(handler, body):
        handler.close_connection = True
        handler.wfile.write(start)
        for _ in range(100):
            handler.wfile.write(again)
            time.sleep(0.1)
        finished.append(True)

    return drip


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setenv("ARTIFACT_LOADER_TIMEOUT", "0.5")


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        *itertools.product(["{}"], ENDLESS),
        ("s3://b", "header"),
        ("s3://b", "body after a quick start"),
    ],
)
def test_an_answer_that_makes_no_progress_times_out(server, url, kind):
    finished = []
    server.fail("", dripping(*ENDLESS[kind], finished))
    with pytest.raises(Unreachable):
        read_block(url.format(server.url))
    assert not finished


@pytest.mark.parametrize("url", ["oci+{}/k", "s3://b"])
def test_a_listing_that_drips_times_out(server, url):
    server.fail("", dripping(HEAD + b"Content-Length: 9999\r\n\r\n", b" ", []))
    with pytest.raises(Unreachable):
        open_store(url.format(server.url), read_settings()).names("v1/blocks")


def receiving(server, stops_at):
    """Takes uploads at about 1 MB a second, as a registry or as S3."""
    taken = []

    def receive(handler, body):
        handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        left = int(handler.headers.get("Content-Length", 0))
        while left and (chunk := handler.rfile.read(min(left, 1 << 15))):
            left -= len(chunk)
            taken.append(len(chunk))
            time.sleep(5 if sum(taken) >= stops_at else 0.03)
        status = 202 if handler.command == "POST" else 201
        handler.answer(status, b"", {"Location": "/upload", "ETag": '"1"'})

    server.fail("", receive)
    return taken


@pytest.mark.parametrize("url", ["oci+{}/k", "s3://b"])
def test_an_upload_that_makes_progress_may_take_long(server, url):
    taken = receiving(server, stops_at=1 << 30)
    open_store(url.format(server.url), read_settings()).write("v1/blocks/1", bytes(3 << 20))
    assert sum(taken) >= 3 << 20


def test_so_may_one_over_tls(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with serve(tmp_path, tls=context) as server:
        taken = receiving(server, stops_at=1 << 30)
        url = server.url.replace("https", "oci") + "/k"
        open_store(url, read_settings()).write("v1/blocks/1", bytes(3 << 20))
    assert sum(taken) >= 3 << 20


@pytest.mark.parametrize("url", ["oci+{}/k", "s3://b"])
@pytest.mark.parametrize("size", [1 << 12, 1 << 22])
def test_an_upload_that_stalls_times_out(server, url, size):
    receiving(server, stops_at=1 << 12)
    with pytest.raises(Unreachable, match="timed out"):
        open_store(url.format(server.url), read_settings()).write("v1/blocks/1", bytes(size))
