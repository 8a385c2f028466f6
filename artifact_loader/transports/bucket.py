"""A store in an S3, GCS or Azure bucket. Endpoint and credentials are each cloud's usual ones."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from artifact_loader.extras import needing
from artifact_loader.settings import Settings
from artifact_loader.transports import without_secrets
from artifact_loader.transports.base import (
    CONNECT_SECONDS,
    Missing,
    Readable,
    Store,
    StoreFailure,
    Transient,
    Unreachable,
    status_failure,
)
from kernel_meta.errors import InputError

with needing("buckets", "a store in a bucket"):
    import obstore
    from obstore import exceptions

_CHUNK_BYTES = 1 << 16
_LONGEST_REQUEST = timedelta(hours=1)
# obstore's threads start with the first request, and a fork would wait on them for ever.
_first_user: dict[str, int] = {}


class BucketStore(Store):
    def __init__(self, url: str, settings: Settings) -> None:
        if _first_user.setdefault("process", os.getpid()) != os.getpid():
            raise StoreFailure(
                "a bucket cannot be used in a fork of a process that used one; start workers "
                "with `spawn`, run `artifact-sync pull` first, or read the bucket over HTTPS"
            )
        self.location = without_secrets(url)
        options: Any = {
            "allow_http": True,  # Only an endpoint that the user set can be plain HTTP.
            "connect_timeout": timedelta(seconds=min(CONNECT_SECONDS, settings.timeout_seconds)),
            "read_timeout": timedelta(seconds=settings.timeout_seconds),
            "timeout": _LONGEST_REQUEST,
        }
        try:
            if settings.ca_file:
                options["root_certificate"] = Path(settings.ca_file).read_bytes()
            # Retries are the caller's, so that they follow one rule for every kind of store.
            self._bucket = obstore.store.from_url(
                url, client_options=options, retry_config={"max_retries": 0}
            )
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise InputError(f"cannot open {self.location}: {_first_line(error)}") from None

    @contextmanager
    def open(self, name: str) -> Iterator[Readable]:
        with _as_store_failure():
            chunks = iter(obstore.get(self._bucket, name).stream(_CHUNK_BYTES))
        yield _Body(chunks)

    def names(self, folder: str) -> list[str]:
        with suppress(Missing), _as_store_failure():
            return [found["path"] for found in obstore.list(self._bucket, folder).collect()]
        return []

    def write(self, name: str, data: bytes) -> None:
        with _as_store_failure():
            obstore.put(self._bucket, name, data)

    def update(self, name: str, change: Callable[[], bytes | None]) -> None:
        condition: Any = "create"
        with suppress(Missing), _as_store_failure():
            found = obstore.head(self._bucket, name)
            marks = {"e_tag": found["e_tag"], "version": found["version"]}
            condition = {key: mark for key, mark in marks.items() if mark} or "overwrite"
        if (data := change()) is None:
            return
        try:
            with _as_store_failure():
                obstore.put(self._bucket, name, data, mode=condition)
        except _NoConditions:
            self.write(name, data)


connect = BucketStore


class _NoConditions(StoreFailure):
    """Some servers that speak S3 have no conditional writes."""


class _Body:
    def __init__(self, chunks: Iterator[Any]) -> None:
        self._chunks = chunks
        self._left = b""

    def read(self, size: int) -> bytes:
        with _as_store_failure():
            self._left = self._left or bytes(next(self._chunks, b""))
        data, self._left = self._left[:size], self._left[size:]
        return data


@contextmanager
def _as_store_failure() -> Iterator[None]:
    """obstore's texts hold URLs, which may be signed, so only the status or cause is kept."""
    try:
        yield
    except (FileNotFoundError, exceptions.NotFoundError):
        raise Missing("no such object or bucket") from None
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
        raise Transient("another writer changed it first") from None
    except (exceptions.BaseError, NotImplementedError, OSError) as error:
        text = str(error)
        status = re.search(r"status code: (\d{3})", text)
        if isinstance(error, NotImplementedError) or (status and status[1] == "501"):
            raise _NoConditions("the server does not implement this request") from None
        if status:
            raise status_failure(int(status[1]), "the cloud's usual variables") from None
        if "certificate" in text.lower():
            raise StoreFailure("TLS failed; name a private CA in REQUESTS_CA_BUNDLE") from None
        if re.search("TimedOut|timed out", text):
            raise Unreachable("timed out") from None
        if re.search(r"\bConnect\b", text):
            raise Unreachable("cannot connect to it, or to the source of credentials") from None
        raise Transient(_first_line(error)) from None


def _first_line(error: Exception) -> str:
    return re.sub(r"\w+://\S+", lambda url: without_secrets(url[0]), str(error).partition("\n")[0])
