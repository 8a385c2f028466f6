"""A store behind any HTTP(S) server. Credentials go to its origin alone, and into no message."""

from __future__ import annotations

import email.utils
import http.client
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import SplitResult, quote, unquote_to_bytes

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import AuthBase, HTTPBasicAuth

from artifact_loader.settings import Settings
from artifact_loader.transports.base import (
    CONNECT_SECONDS,
    Readable,
    Store,
    StoreFailure,
    Transient,
    Unreachable,
    status_failure,
)
from artifact_loader.transports.timeouts import Pace, PacedConnection
from artifact_loader.transports.urls import parse_url, without_secrets
from kernel_meta import limits
from kernel_meta.errors import InputError

LOGIN_ADVICE = "give credentials in ARTIFACT_LOADER_TOKENS or netrc"
_FIRST_ANSWER_SECONDS = 5.0
_CONNECTIONS = 64
_WORTH_RESUMING_BYTES = 1 << 20
_ERRORS = (OSError, ValueError, urllib3.exceptions.HTTPError)


class HttpStore(Store):
    def __init__(self, url: str, settings: Settings) -> None:
        self.location = without_secrets(url)
        self._client = HttpClient(url, settings)

    @contextmanager
    def open(self, name: str) -> Iterator[Readable]:
        with self._client.send("GET", f"{self.location.rstrip('/')}/{quote(name)}") as response:
            check_status(response)
            yield Body(self._client, response)


connect = HttpStore


class HttpClient:
    def __init__(self, url: str, settings: Settings) -> None:
        parts, base = parse_url(url), without_secrets(url)
        if parts.query or parts.fragment:
            raise InputError(f"{base}: a store's URL can have no query")
        self._was_tried = False
        self.timeout_seconds = settings.timeout_seconds
        self._session = session = _Session()
        session.headers.update({"Accept-Encoding": "identity", "User-Agent": "artifact-loader"})
        session.max_redirects = limits.REDIRECTS
        session.hooks["response"].append(_drop_redirect_body)
        for prefix in ("http://", "https://"):
            session.mount(prefix, _Adapter())
        self.credentials = session.auth = _credentials(parts, base, settings)
        found = session.merge_environment_settings(base, {}, True, settings.ca_file, None)
        self._options: Any = {"stream": True, "verify": found["verify"], "proxies": {}}

    def send(self, method: str, url: str, follow: bool = True, **parts: Any) -> requests.Response:
        """Returns once the head has arrived. `parts` are as `requests.Request` takes them."""
        # A store that has never answered may be dead, and the next mirror should not wait long.
        limit = self.timeout_seconds
        wait = limit if self._was_tried else min(_FIRST_ANSWER_SECONDS, limit)
        timeout = min(CONNECT_SECONDS, limit), wait
        handled = sys.exception()
        try:
            prepared = self._session.prepare_request(requests.Request(method, url, **parts))
            return self._session.send(
                prepared, timeout=timeout, allow_redirects=follow, **self._options
            )
        except _ERRORS as error:
            raise _failure(error, handled) from None
        finally:
            self._was_tried = True

    def rest_of(self, response: requests.Response, offset: int) -> requests.Response | None:
        """Asks for the same object from `offset` on, if the server has ranges."""
        if "Content-Encoding" in response.headers:
            return None
        request = response.request.copy()
        request.headers["Range"] = f"bytes={offset}-"
        if "ETag" in response.headers:
            request.headers["If-Range"] = response.headers["ETag"]
        with suppress(*_ERRORS):
            rest = self._session.send(request, timeout=self.timeout_seconds, **self._options)
            if rest.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                return rest
            rest.close()
        return None


class _Session(requests.Session):
    def rebuild_proxies(self, *_: Any) -> dict[str, str]:
        """The adapter chooses the proxy, so a redirect inherits neither it nor its login."""
        return {}


class _Adapter(HTTPAdapter):
    """Chooses the proxy for each request, and gives its connections our timeouts."""

    def __init__(self) -> None:
        super().__init__(pool_maxsize=_CONNECTIONS)
        # The choice is kept for each origin, since it takes a scan of the environment.
        self._proxies: dict[object, dict[str, str]] = {}

    def send(self, request: Any, *args: Any, **options: Any) -> requests.Response:
        origin = _origin(request.url)
        if origin not in self._proxies:
            self._proxies[origin] = _proxies_for(request.url)
        options["proxies"] = self._proxies[origin]
        return super().send(request, *args, **options)

    def get_connection_with_tls_context(self, *args: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **options)
        if not issubclass(pool.ConnectionCls, PacedConnection):
            pool.ConnectionCls = type("Connection", (PacedConnection, type(pool).ConnectionCls), {})
        return pool


def _proxies_for(url: str) -> dict[str, str]:
    proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
    if not proxy:
        return {}
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    try:
        parse_url(proxy)
    except InputError as error:
        raise StoreFailure(f"the proxy cannot be used: {error}") from None
    return {"all": proxy}


class Body:
    """A large body that is cut is resumed from where it was, for as long as it makes progress."""

    def __init__(self, client: HttpClient, response: requests.Response) -> None:
        self._client, self._response = client, response
        self._offset = self._resumed_at = 0
        self._pace = Pace(client.timeout_seconds)

    def read(self, size: int) -> bytes:
        try:
            return self._pace.read(lambda: self._read(size))
        except urllib3.exceptions.ReadTimeoutError:
            raise self._pace.failure() from None
        except urllib3.exceptions.HTTPError:
            raise Transient("the body was cut short") from None

    def _read(self, size: int) -> bytes:
        while True:
            try:
                data: bytes = self._response.raw.read1(size, decode_content=True)
            except urllib3.exceptions.ProtocolError:
                made_progress = self._offset - self._resumed_at >= _WORTH_RESUMING_BYTES
                rest = self._client.rest_of(self._response, self._offset) if made_progress else None
                if rest is None:
                    raise
                self._response, self._resumed_at = rest, self._offset
            else:
                self._offset += len(data)
                return data


class Bearer(AuthBase):
    def __init__(self, token: str) -> None:
        if not re.fullmatch("[!-~]+", token):
            raise StoreFailure("the login gave no usable token")
        self._header = f"Bearer {token}"

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = self._header
        return request


def basic(user: str, password: str) -> AuthBase:
    return HTTPBasicAuth(user.encode(), password.encode())


def same_origin(one: str, other: str) -> bool:
    with suppress(ValueError):
        return _origin(one) == _origin(other)
    return False


def _origin(url: str) -> tuple[str | None, str | None, int]:
    """It is parsed by the library that will connect, so that the two cannot disagree."""
    parts = urllib3.util.parse_url(url)
    return parts.scheme, parts.host, parts.port or (443 if parts.scheme == "https" else 80)


def _credentials(parts: SplitResult, base: str, settings: Settings) -> AuthBase | None:
    """requests removes the header again when a redirect leaves the origin."""
    for origin, token in settings.tokens.items():
        if same_origin(origin, base):
            return Bearer(token)
    if parts.username is not None:
        return HTTPBasicAuth(*map(unquote_to_bytes, (parts.username, parts.password or "")))
    login = requests.utils.get_netrc_auth(base)
    return basic(*login) if login else None


def _drop_redirect_body(response: requests.Response, **_: object) -> None:
    """requests would read it whole, with no limit."""
    if response.is_redirect:
        response.raw.close()


def check_status(
    response: requests.Response, expected: int = 200, advice: str = LOGIN_ADVICE, code: str = ""
) -> None:
    if response.status_code != expected:
        pause = _retry_after(response.headers.get("Retry-After", "0"))
        raise status_failure(response.status_code, advice, code, pause)


def _retry_after(header: str) -> float:
    with suppress(ValueError, OverflowError):
        if header.strip().isdecimal():
            return float(header)
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


def _failure(error: BaseException, handled: BaseException | None) -> StoreFailure:
    """Only the root cause is shown, since the outer texts hold URLs that may be signed.

    `handled` is an exception that the caller was already handling, and so is no cause.
    """
    cause = error
    while (inner := cause.__cause__ or cause.__context__) and inner is not handled:
        cause = inner
    reason = getattr(cause, "strerror", None) or type(cause).__name__
    if refusal := re.match(r"Tunnel connection failed: (\d+)", str(cause)):
        answer = status_failure(int(refusal[1]), "give a login in the proxy's URL")
        kind = Unreachable if isinstance(answer, Transient) else StoreFailure
        return kind(f"the proxy refused the connection: {answer}")
    if "SOCKS support" in str(cause):
        return StoreFailure("a SOCKS proxy needs the package PySocks; install it, or set NO_PROXY")
    if isinstance(cause, urllib3.exceptions.ProxySchemeUnknown):
        return StoreFailure("the proxy's URL must start with http://, https:// or socks5://")
    if isinstance(cause, requests.TooManyRedirects):
        return StoreFailure("it redirects without end")
    if type(cause) is http.client.BadStatusLine:
        reason = "the answer is not HTTP"
    if isinstance(error, requests.exceptions.SSLError):
        return StoreFailure(f"TLS failed: {reason}; name a private CA in REQUESTS_CA_BUNDLE")
    if isinstance(error, requests.exceptions.ProxyError):
        return Unreachable(f"the proxy failed: {reason}")
    if isinstance(error, requests.Timeout) or isinstance(cause, TimeoutError):
        return Unreachable("timed out")
    if isinstance(cause, ConnectionResetError | BrokenPipeError):
        return Transient("the connection was dropped")
    if isinstance(error, requests.ConnectionError):
        return Unreachable(reason)
    if type(error) is OSError:  # requests found no CA file, and says which.
        return StoreFailure(str(error))
    return StoreFailure(reason)
