"""A loopback store that records its requests and can be told to misbehave."""

import random
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote, urlsplit

from artifact_loader.loopback import LoopbackServer
from artifact_loader.settings import read_settings
from artifact_loader.transports import open_store


class FaultyStore:
    """`fault(path)` gives None for an honest answer, or one of the answers below."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.url = ""
        self.requests = []
        self.headers = []
        self.fault = lambda path: None

    def count(self, word=""):
        return sum(word in path for path in self.requests)

    def fail(self, word, answer, times=10**9):
        left = iter(range(times))
        self.fault = lambda path: answer if word in path and next(left, -1) >= 0 else None


def status(code, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda handler, body: handler.answer(code, b"no", headers)


def instead(other):
    return lambda handler, body: handler.answer(200, other)


html_page = instead(b"<!DOCTYPE html><html><body>Please sign in</body></html>")


def altered(handler, body):
    middle = len(body) // 2
    handler.answer(200, body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :])


def cut(handler, body):
    handler.answer(200, body[: len(body) // 2], length=len(body))
    handler.close_connection = True


def dropped(handler, body):
    handler.close_connection = True


def slow(seconds):
    def answer(handler, body):
        handler.answer(200, body[: len(body) // 2], length=len(body))
        time.sleep(seconds)
        handler.wfile.write(body[len(body) // 2 :])

    return answer


def endless(code=200, pause=0, chunk=b"x" * 65536, **headers):
    def answer(handler, body):
        handler.answer(code, b"", headers, length=1 << 40)
        handler.close_connection = True
        for _ in range(20000):
            handler.wfile.write(chunk)
            time.sleep(pause)

    return answer


@contextmanager
def serve(folder, tls=None):
    store = FaultyStore(folder)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            store.requests.append(self.path)
            store.headers.append(dict(self.headers))
            file = store.folder / unquote(urlsplit(self.path).path).lstrip("/")
            body = file.read_bytes() if file.is_file() else None
            if fault := store.fault(self.path):
                fault(self, body or b"??")
            else:
                self.answer(404 if body is None else 200, body or b"")

        do_CONNECT = do_POST = do_PUT = do_GET

        def answer(self, code, body, headers=None, length=None):
            self.send_response(code)
            for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def handle(self):
            with suppress(OSError):  # Clients hang up on purpose.
                super().handle()

        def log_message(self, *args):
            pass

    server = LoopbackServer(Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with server.running() as address:
        store.url = f"{'https' if tls else 'http'}://{address}"
        yield store


def flaky(seed, share=0.2):
    """For `store.fault`: a share of all answers are refusals or are cut short."""
    rng, answers = random.Random(seed), [*map(status, (403, 429, 503)), cut]
    return lambda path: rng.choice(answers) if rng.random() < share else None


def read_block(url):
    """One try at the object v1/blocks/0."""
    with open_store(url, read_settings()).open("v1/blocks/0") as source:
        return b"".join(iter(lambda: source.read(1 << 16), b""))
