"""A store in a repository of an OCI registry: `oci://HOST/REPOSITORY`.

Each object is an artifact of one layer, tagged `KIND-HASH`, which keeps the registry's own garbage
collector off it. A block's name is its layer's digest too, so reading one takes one request.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode, urljoin

import requests
from requests.auth import AuthBase

from artifact_loader.parallel import map_in_threads
from artifact_loader.settings import Settings
from artifact_loader.transports.base import (
    Listed,
    Missing,
    NoConditionalWrites,
    Readable,
    Store,
    StoreFailure,
    Transient,
)
from artifact_loader.transports.docker_login import DOCKER_HUB, Login, saved_login
from artifact_loader.transports.http_client import (
    Bearer,
    Body,
    HttpClient,
    basic,
    check_status,
    same_origin,
)
from artifact_loader.transports.urls import parse_url, without_secrets
from kernel_meta import limits
from kernel_meta.errors import InputError

_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
_CONFIG_TYPE = "application/vnd.artifact-loader.config.v1+json"
_LAYER_TYPE = "application/vnd.artifact-loader.object.v1"
_CONFIG = b"{}"
_CREATED = "org.opencontainers.image.created"
_TITLE = "org.opencontainers.image.title"
_ACTIONS = {"GET": "pull", "POST": "pull,push", "PUT": "pull,push", "DELETE": "pull,push,delete"}
_REQUESTS_AT_ONCE = 16


class OciStore(Store):
    def __init__(self, url: str, settings: Settings) -> None:
        self.location = without_secrets(url)
        parts = parse_url(url)
        login, at, self._host = parts.netloc.rpartition("@")
        self._repository = parts.path.strip("/")
        if not re.fullmatch(r"[a-z0-9]+([._/-]+[a-z0-9]+)*", self._repository):
            raise InputError(f"{self.location}: write oci://HOST/REPOSITORY in lower case, no tag")
        self._host = DOCKER_HUB[0] if self._host in DOCKER_HUB else self._host
        scheme = "http" if parts.scheme == "oci+http" else "https"
        server = parts._replace(scheme=scheme, netloc=login + at + self._host)
        self._client = HttpClient(server.geturl(), settings)
        self._base = f"{scheme}://{self._host}/v2/{self._repository}/"
        self._settings = settings
        # Each set of actions has its own: some registries refuse a weak token with no challenge.
        self._authorizations: dict[str, AuthBase | None] = {}
        self._advice = "run `docker login`, or give credentials in ARTIFACT_LOADER_TOKENS or netrc"
        self._has_config = False

    @contextmanager
    def open(self, name: str) -> Iterator[Readable]:
        digest = _block_digest(name) or self._manifest(name)["layers"][0]["digest"]
        with self._send("GET", f"blobs/{digest}") as response:
            yield Body(self._client, response)

    def names(self, folder: str) -> list[str]:
        prefix, page = _tag(f"{folder}/"), "tags/list"
        tags: list[Any] = []
        with suppress(Missing):
            for _ in range(limits.REGISTRY_TAG_PAGES):
                with self._send("GET", page) as response:
                    listed = self._json(response).get("tags")
                tags += listed if isinstance(listed, list) else []
                if "next" not in response.links:
                    break
                page = urljoin(response.url, response.links["next"]["url"])
            else:
                raise StoreFailure("the list of tags does not end")
        found = (tag.removeprefix(prefix) for tag in map(str, tags) if tag.startswith(prefix))
        return [f"{folder}/{digest}" for digest in found]

    def listing(self, folder: str) -> list[Listed]:
        def describe(name: str) -> Listed | None:
            with suppress(Missing):
                manifest, created = self._manifest(name), None
                with suppress(LookupError, TypeError, ValueError):
                    created = datetime.fromisoformat(manifest["annotations"][_CREATED]).timestamp()
                return Listed(name, manifest["layers"][0].get("size", 0), created)
            return None

        return list(filter(None, map_in_threads(describe, self.names(folder), _REQUESTS_AT_ONCE)))

    def write(self, name: str, data: bytes) -> None:
        if not self._has_config:
            self._upload(_CONFIG)
            self._has_config = True
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST_TYPE,
            "config": {"mediaType": _CONFIG_TYPE, "digest": _digest(_CONFIG), "size": len(_CONFIG)},
            "layers": [{"mediaType": _LAYER_TYPE, "digest": self._upload(data), "size": len(data)}],
            "annotations": {_CREATED: datetime.now(UTC).isoformat(timespec="seconds")},
        }
        self._put_manifest(name, manifest)

    def update(self, name: str, change: Callable[[], bytes | None]) -> None:
        raise NoConditionalWrites("a registry has no conditional write")

    def delete(self, name: str) -> None:
        # Deleting a manifest takes all of its tags, so this tag first gets one of its own.
        with suppress(Missing):
            manifest = self._manifest(name)
            manifest["annotations"] = {**manifest.get("annotations", {}), _TITLE: name}
            path = f"manifests/{self._put_manifest(name, manifest)}"
            try:
                self._send("DELETE", path, 202).close()
            except Missing:  # Deletions that overlap can fail so, and leave the tag behind.
                raise Transient("HTTP 404 for a manifest that was just written") from None
            # A publisher would reuse a layer that can still be read, though no tag keeps it.
            # Registries that refuse this drop a layer together with its last manifest.
            if digest := _block_digest(name):
                with suppress(StoreFailure):
                    self._send("DELETE", f"blobs/{digest}", 202).close()

    def _manifest(self, name: str) -> dict[str, Any]:
        headers = {"Accept": _MANIFEST_TYPE}
        with self._send("GET", f"manifests/{_tag(name)}", headers=headers) as response:
            manifest = self._json(response)
        with suppress(LookupError, TypeError):
            if re.fullmatch("sha256:[0-9a-f]{64}", manifest["layers"][0]["digest"]):
                return manifest
        raise Missing(f"the tag {_tag(name)} is not one of our artifacts")

    def _put_manifest(self, name: str, manifest: dict[str, Any]) -> str:
        data, headers = json.dumps(manifest).encode(), {"Content-Type": _MANIFEST_TYPE}
        try:
            self._send("PUT", f"manifests/{_tag(name)}", 201, data=data, headers=headers).close()
        except StoreFailure as error:
            if str(error).startswith("HTTP 400"):  # A layer is unknown while a rival relinks it.
                raise Transient(str(error)) from None
            raise
        return _digest(data)

    def _upload(self, data: bytes) -> str:
        with self._send("POST", "blobs/uploads/", 202) as response:
            place = urljoin(response.url, response.headers.get("Location", ""))
        query, headers = {"digest": _digest(data)}, {"Content-Type": "application/octet-stream"}
        self._send("PUT", place, 201, params=query, data=data, headers=headers).close()
        return query["digest"]

    def _send(self, method: str, path: str, expected: int = 200, **parts: Any) -> requests.Response:
        """Logs in when challenged, which also renews a token that has expired."""
        url, actions = urljoin(self._base, path), _ACTIONS[method]
        is_own = same_origin(url, self._base)
        auth = self._authorizations.get(actions) if is_own else _Anonymous()
        response = self._client.send(method, url, auth=auth, **parts)
        if response.status_code == 401 and is_own and same_origin(response.url, self._base):
            response.close()
            challenge = response.headers.get("WWW-Authenticate", "")
            auth = self._authorizations[actions] = self._log_in(challenge, actions)
            response = self._client.send(method, url, auth=auth, **parts)
        return self._checked(response, expected)

    def _checked(self, response: requests.Response, expected: int = 200) -> requests.Response:
        if response.status_code != expected:
            # Only the code is shown, since the message may repeat what we sent.
            code = ""
            with response, suppress(StoreFailure, LookupError, TypeError):
                code = re.findall(r"^[A-Z_]{1,40}\Z", self._json(response)["errors"][0]["code"])[0]
            if response.status_code == 405 and response.request.method == "DELETE":
                raise StoreFailure("HTTP 405: the registry is set to allow no deleting")
            check_status(response, expected, self._advice, code)
        return response

    def _log_in(self, challenge: str, actions: str) -> AuthBase | None:
        given, saved = self._client.credentials, Login()
        try:
            saved = saved if given else saved_login(self._host, self._settings)
        except StoreFailure as error:  # A public repository can still be read.
            self._advice = f"Docker's saved login is unusable: {error}"
        if saved.registry_token:
            return Bearer(saved.registry_token)
        auth = given or (basic(saved.user, saved.password) if saved.user else None)
        scheme, _, fields = challenge.partition(" ")
        if scheme.lower() != "bearer":
            return auth
        asked = dict(re.findall(r'(\w+)="([^"]*)"', fields))
        realm = asked.get("realm") or ""
        if not realm.startswith(("https://", self._base.partition(":")[0] + "://")):
            raise StoreFailure("the registry's token service is not behind HTTPS")
        if isinstance(given, Bearer) and not same_origin(realm, self._base):
            auth = _Anonymous()  # A password is for the token service, but a token is not.
        form = {
            "service": asked.get("service"),
            "scope": f"repository:{self._repository}:{actions}",
        }
        if saved.identity_token:
            form |= {"grant_type": "refresh_token", "client_id": "artifact-loader"}
            data = urlencode({**form, "refresh_token": saved.identity_token}).encode()
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            # A redirect would carry the token in the body along.
            response = self._client.send(
                "POST", realm, False, auth=_Anonymous(), data=data, headers=headers
            )
        else:
            response = self._client.send("GET", realm, params=form, auth=auth)
        with self._checked(response):
            answer = self._json(response)
        return Bearer(str(answer.get("token") or answer.get("access_token") or ""))

    def _json(self, response: requests.Response) -> dict[str, Any]:
        body, data = Body(self._client, response), bytearray()
        while len(data) < limits.REGISTRY_JSON_BYTES and (chunk := body.read(1 << 16)):
            data += chunk
        try:
            return dict(json.loads(data))
        except (ValueError, TypeError, RecursionError):
            raise StoreFailure("the answer is not a registry's JSON") from None


connect = OciStore


class _Anonymous(AuthBase):
    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        return request


def _tag(name: str) -> str:
    return "-".join(name.split("/")[1:])


def _block_digest(name: str) -> str:
    kind, _, sha256 = _tag(name).partition("-")
    return f"sha256:{sha256}" if kind == "blocks" else ""


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
