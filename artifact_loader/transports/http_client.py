"""Requests to one server. Credentials go to its origin alone, and into no message."""

from __future__ import annotations

import email.utils
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import AuthBase, HTTPBasicAuth

from artifact_loader.settings import Settings
from artifact_loader.transports import without_secrets
from artifact_loader.transports.base import (
    CONNECT_SECONDS,
    Readable,
    StoreFailure,
    Transient,
    Unreachable,
    status_failure,
)
from kernel_meta.errors import InputError

_FIRST_ANSWER_SECONDS = 5.0
_CONNECTIONS = 64
_SLOWEST_BYTES_PER_SECOND = 1024
_WORTH_RESUMING_BYTES = 1 << 20
_ERRORS = (OSError, ValueError, urllib3.exceptions.HTTPError)


class HttpClient:
    def __init__(self, url: str, settings: Settings) -> None:
        parts = _split(url)
        base = without_secrets(url)
        self._was_tried = False
        self._timeout_seconds = settings.timeout_seconds
        self._session = session = requests.Session()
        session.headers.update({"Accept-Encoding": "identity", "User-Agent": "artifact-loader"})
        session.max_redirects = 10
        session.hooks["response"].append(_drop_redirect_body)
        session.mount(f"{parts.scheme}://", HTTPAdapter(pool_maxsize=_CONNECTIONS))
        self.credentials = session.auth = _credentials(parts, base, settings)
        # Once, rather than a scan of the environment for every block.
        self._options: Any = session.merge_environment_settings(
            base, {}, stream=True, verify=settings.ca_file, cert=None
        )

    def send(self, method: str, url: str, **parts: Any) -> requests.Response:
        """The head of the answer. `parts` are as `requests.Request` takes them."""
        # A store that has never answered may be dead, and the next mirror should not wait long.
        patience = self._timeout_seconds if self._was_tried else _FIRST_ANSWER_SECONDS
        timeout = min(CONNECT_SECONDS, self._timeout_seconds), min(patience, self._timeout_seconds)
        try:
            prepared = self._session.prepare_request(requests.Request(method, url, **parts))
            return self._session.send(prepared, timeout=timeout, **self._options)
        except _ERRORS as error:
            raise _failure(error) from None
        finally:
            self._was_tried = True

    def body(self, response: requests.Response) -> Readable:
        return _Body(response, self._timeout_seconds, self._rest_of)

    def _rest_of(self, response: requests.Response, offset: int) -> requests.Response | None:
        """The same object from `offset` on, if the server has ranges."""
        if "Content-Encoding" in response.headers:
            return None
        request = response.request.copy()
        request.headers["Range"] = f"bytes={offset}-"
        if "ETag" in response.headers:
            request.headers["If-Range"] = response.headers["ETag"]
        with suppress(*_ERRORS):
            timeout = self._timeout_seconds
            rest = self._session.send(request, timeout=timeout, **self._options)
            if rest.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                return rest
            rest.close()
        return None


class _Body:
    """A large one that is cut goes on from where it was, for as long as it makes headway."""

    def __init__(
        self,
        response: requests.Response,
        grace_seconds: float,
        rest_of: Callable[[requests.Response, int], requests.Response | None],
    ) -> None:
        self._response = response
        self._rest_of = rest_of
        self._offset = self._resumed_at = 0
        self._deadline = time.monotonic() + grace_seconds

    def read(self, size: int) -> bytes:
        try:
            data = self._read(size)
        except urllib3.exceptions.ReadTimeoutError:
            raise Unreachable("stalled in the middle of the body") from None
        except urllib3.exceptions.HTTPError:
            raise Transient("the body was cut short") from None
        self._deadline += len(data) / _SLOWEST_BYTES_PER_SECOND
        if data and time.monotonic() > self._deadline:
            raise Unreachable(f"sent less than {_SLOWEST_BYTES_PER_SECOND} bytes a second")
        return data

    def _read(self, size: int) -> bytes:
        while True:
            try:
                data: bytes = self._response.raw.read1(size, decode_content=True)
            except urllib3.exceptions.ProtocolError:
                made_headway = self._offset - self._resumed_at >= _WORTH_RESUMING_BYTES
                rest = self._rest_of(self._response, self._offset) if made_headway else None
                if rest is None:
                    raise
                self._response, self._resumed_at = rest, self._offset
            else:
                self._offset += len(data)
                return data


class Authorization(AuthBase):
    def __init__(self, header: str) -> None:
        self._header = header

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = self._header
        return request


def _split(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0 and not (parts.query or parts.fragment):
            return parts
    raise InputError(f"{without_secrets(url)}: a store's URL needs a host, and can have no query")


def _origin(parts: SplitResult) -> tuple[str, str | None, int]:
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _credentials(parts: SplitResult, base: str, settings: Settings) -> AuthBase | None:
    """requests removes the header again when a redirect leaves the origin."""
    for origin, token in settings.tokens.items():
        if _origin(_split(origin)) == _origin(parts):
            return Authorization(f"Bearer {token}")
    if parts.username is not None:
        return HTTPBasicAuth(
            unquote(parts.username).encode(), unquote(parts.password or "").encode()
        )
    login = requests.utils.get_netrc_auth(base)
    return HTTPBasicAuth(*login) if login else None


def _drop_redirect_body(response: requests.Response, **_: object) -> None:
    """requests would read it whole, with no limit."""
    if response.is_redirect:
        response.raw.close()


def check_status(response: requests.Response, expected: int = 200) -> None:
    if response.status_code != expected:
        pause = _retry_after(response.headers.get("Retry-After", "0"))
        raise status_failure(response.status_code, "ARTIFACT_LOADER_TOKENS or netrc", pause)


def _retry_after(header: str) -> float:
    with suppress(ValueError, OverflowError):
        if header.strip().isdecimal():
            return float(header)
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


def _failure(error: BaseException) -> StoreFailure:
    # Only the root cause is shown. The outer texts hold URLs, and a redirect's may be signed.
    cause = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    reason = getattr(cause, "strerror", None) or type(cause).__name__
    if isinstance(error, requests.exceptions.SSLError):
        return StoreFailure(f"TLS failed: {reason}; name a private CA in REQUESTS_CA_BUNDLE")
    if isinstance(error, requests.exceptions.ProxyError):
        return Unreachable(f"the proxy failed: {reason}")
    if isinstance(error, requests.Timeout):
        return Unreachable("timed out")
    if isinstance(cause, ConnectionResetError | BrokenPipeError):
        return Transient("the connection was dropped")
    if isinstance(error, requests.ConnectionError):
        return Unreachable(reason)
    if type(error) is OSError:  # requests found no CA file, and says which.
        return StoreFailure(str(error))
    return StoreFailure(reason)
