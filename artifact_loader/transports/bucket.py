"""A store in an S3, GCS or Azure bucket. Endpoint and credentials are each cloud's usual ones."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

from artifact_loader.extras import needing
from artifact_loader.settings import Settings
from artifact_loader.transports.base import (
    CONNECT_SECONDS,
    Listed,
    Missing,
    NoConditionalWrites,
    Readable,
    Store,
    StoreFailure,
    Transient,
    Unreachable,
    status_failure,
)
from artifact_loader.transports.timeouts import Pace, while_progressing
from artifact_loader.transports.urls import parse_url, without_secrets, without_secrets_in
from kernel_meta.errors import InputError

with needing("buckets", "a store in a bucket"):
    import obstore
    from obstore import exceptions

T = TypeVar("T")

# obstore needs a limit for a whole request, though only a lack of progress should end one.
_MAX_REQUEST = timedelta(days=1)
# obstore renews credentials five minutes early, and botocore's own last at least ten more.
_CREDENTIALS_LIFETIME = timedelta(minutes=9)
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
        self._timeout_seconds = settings.timeout_seconds
        parts = parse_url(url)
        # In Azure's URLs, a name before the @ is the container.
        if parts.query or parts.password or (parts.username and parts.scheme != "az"):
            raise InputError(f"{self.location}: give credentials in the cloud's usual variables")
        # Retries are the caller's, so that they follow one rule for every kind of store.
        options: Any = {"retry_config": {"max_retries": 0}}
        if parts.scheme == "s3" and settings.aws_profile:
            options |= _profile_options(settings.aws_profile)
        client: Any = {
            "allow_http": True,  # Only an endpoint that the user set can be plain HTTP.
            "connect_timeout": timedelta(seconds=min(CONNECT_SECONDS, settings.timeout_seconds)),
            "timeout": _MAX_REQUEST,
        }
        try:
            if settings.ca_file:
                client["root_certificate"] = Path(settings.ca_file).read_bytes()
            # The read timeout also runs while a request is sent, so uploads go without it.
            self._uploader = obstore.store.from_url(url, client_options=client, **options)
            client["read_timeout"] = timedelta(seconds=settings.timeout_seconds)
            self._bucket = obstore.store.from_url(url, client_options=client, **options)
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise InputError(f"cannot open {self.location}: {_first_line(error)}") from None

    @contextmanager
    def open(self, name: str) -> Iterator[Readable]:
        answer = self._ask(lambda: obstore.get(self._bucket, name))
        yield _Body(iter(answer.stream(min_chunk_size=1)), Pace(self._timeout_seconds))

    def names(self, folder: str) -> list[str]:
        return [found.name for found in self.listing(folder)]

    def listing(self, folder: str) -> list[Listed]:
        with suppress(Missing):
            return [
                Listed(found["path"], found["size"], found["last_modified"].timestamp())
                for found in self._ask(obstore.list(self._bucket, folder).collect)
            ]
        return []

    def write(self, name: str, data: bytes, condition: Any = None) -> None:
        self._ask(lambda: obstore.put(self._uploader, name, data, mode=condition))

    def delete(self, name: str) -> None:
        with suppress(Missing):
            self._ask(lambda: obstore.delete(self._bucket, name))

    def update(self, name: str, change: Callable[[], bytes | None]) -> None:
        condition: Any = "create"
        with suppress(Missing):
            found = self._ask(lambda: obstore.head(self._bucket, name))
            marks = {"e_tag": found["e_tag"], "version": found["version"]}
            condition = {key: mark for key, mark in marks.items() if mark}
        if not condition:
            raise NoConditionalWrites("the server gives its objects no ETag")
        if data := change():
            self.write(name, data, condition)

    def _ask(self, request: Callable[[], T]) -> T:
        with _as_store_failure():
            return while_progressing(request, self._timeout_seconds)


connect = BucketStore


class _Body:
    def __init__(self, chunks: Iterator[Any], pace: Pace) -> None:
        self._chunks = chunks
        self._pace = pace
        self._left = b""

    def read(self, size: int) -> bytes:
        with _as_store_failure():
            self._left = self._left or self._pace.read(lambda: bytes(next(self._chunks, b"")))
        data, self._left = self._left[:size], self._left[size:]
        return data


def _profile_options(profile: str) -> dict[str, Any]:
    """obstore reads no AWS profile, so botocore supplies its credentials, region and endpoint."""
    with needing("buckets", "AWS_PROFILE"):
        import botocore.exceptions
        import botocore.session
        from botocore.configprovider import ConfiguredEndpointProvider

    @contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
            # What a credential process printed may hold a secret.
            hidden = isinstance(error, botocore.exceptions.CredentialRetrievalError)
            cause = "its source of credentials failed" if hidden else _first_line(error)
            raise StoreFailure(f"AWS profile {profile}: {cause}") from None

    def credentials() -> dict[str, Any]:
        with explained():
            keys = source.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _CREDENTIALS_LIFETIME,
        }

    with explained():
        # As with AWS's own tools, variables in the environment come before the profile.
        session = botocore.session.Session()
        session.get_component("config_store").set_config_variable("profile", profile)
        endpoints = ConfiguredEndpointProvider(
            session.full_config, session.get_scoped_config(), "s3"
        )
        found = {"endpoint": endpoints.provide(), "region": session.get_config_variable("region")}
        source = session.get_credentials()
    if source is None:
        raise StoreFailure(f"AWS profile {profile} has no credentials")
    credentials()
    # botocore does not know these two variables, which obstore reads.
    config = {k: v for k, v in found.items() if v and not os.environ.get(f"AWS_{k.upper()}")}
    return {"config": config, "credential_provider": credentials}


@contextmanager
def _as_store_failure() -> Iterator[None]:
    """obstore's texts hold URLs, which may be signed, so only the status or cause is kept."""
    try:
        yield
    except (FileNotFoundError, exceptions.NotFoundError) as error:
        raise Missing(f"no such {'bucket' if 'NoSuchBucket' in str(error) else 'object'}") from None
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
        raise Transient("another writer changed it first") from None
    except (exceptions.BaseError, NotImplementedError, OSError) as error:
        text = str(error)
        status = re.search(r"status code: (\d{3})", text)
        if isinstance(error, NotImplementedError) or (status and status[1] == "501"):
            raise NoConditionalWrites("the server does not implement this request") from None
        if status:
            code = re.search(r"<Code>(\w{1,40})</Code>", text)
            advice = "give credentials in the cloud's usual variables"
            raise status_failure(int(status[1]), advice, code[1] if code else "") from None
        if "certificate" in text.lower():
            raise StoreFailure("TLS failed; name a private CA in REQUESTS_CA_BUNDLE") from None
        if re.search("TimedOut|timed out", text):
            raise Unreachable("timed out") from None
        if re.search(r"\bConnect\b", text):
            causes = re.findall(
                r'message: "([\w ]+)"|\b(Tunnel\w+|ProxyAuthRequired|dns error)', text
            )
            cause = f": {''.join(causes[-1])}" if causes else ""
            raise Unreachable(f"cannot connect to it or its source of credentials{cause}") from None
        raise Transient(_first_line(error)) from None


def _first_line(error: Exception) -> str:
    return without_secrets_in(str(error).partition("\n")[0])
