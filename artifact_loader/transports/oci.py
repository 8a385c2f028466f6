"""A store in a repository of an OCI registry: `oci://HOST/REPOSITORY`.

Each object is an artifact of one layer, tagged `KIND-HASH`, which keeps the registry's own garbage
collector off it. A block's name is its layer's digest too, so reading one takes one request.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urljoin

import requests
from requests.auth import AuthBase

from artifact_loader.extras import needing
from artifact_loader.settings import Settings
from artifact_loader.transports import without_secrets
from artifact_loader.transports.base import Missing, Readable, Store, StoreFailure, Transient
from artifact_loader.transports.http_client import Authorization, HttpClient, check_status
from kernel_meta.errors import InputError

_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
_CONFIG_TYPE = "application/vnd.artifact-loader.config.v1+json"
_LAYER_TYPE = "application/vnd.artifact-loader.object.v1"
_CONFIG = b"{}"
_JSON_BYTES = 16 << 20
_MOST_TAG_PAGES = 10_000


class OciStore(Store):
    def __init__(self, url: str, settings: Settings) -> None:
        self.location = without_secrets(url)
        scheme, _, rest = url.partition("://")
        scheme = "http" if scheme.lower() == "oci+http" else "https"
        self._client = HttpClient(f"{scheme}://{rest}", settings)
        self._host, _, repository = self.location.partition("://")[2].rstrip("/").partition("/")
        if not re.fullmatch(r"[a-z0-9]+([._/-]+[a-z0-9]+)*", repository):
            raise InputError(f"{self.location}: write oci://HOST/REPOSITORY in lower case, no tag")
        self._base = f"{scheme}://{self._host}/v2/{repository}/"
        self._repository = repository
        # By what each allows: some registries refuse a token for reading with 403, not a challenge.
        self._logins: dict[str, AuthBase | None] = {}
        self._has_config = False

    @contextmanager
    def open(self, name: str) -> Iterator[Readable]:
        tag = _tag(name)
        if tag.startswith("blocks-"):
            digest = f"sha256:{tag.removeprefix('blocks-')}"
        else:
            digest = self._layer_of(tag)
        with self._send("GET", f"blobs/{digest}") as response:
            check_status(response)
            yield self._client.body(response)

    def names(self, folder: str) -> list[str]:
        prefix, page = f"{folder.rpartition('/')[2]}-", "tags/list"
        tags: list[Any] = []
        for _ in range(_MOST_TAG_PAGES):
            with self._send("GET", page) as response:
                if response.status_code == 404:
                    break
                listed = self._json(response).get("tags")
                tags += listed if isinstance(listed, list) else []
            if "next" not in response.links:
                break
            page = urljoin(response.url, response.links["next"]["url"])
        found = (tag.removeprefix(prefix) for tag in map(str, tags) if tag.startswith(prefix))
        return [f"{folder}/{digest}" for digest in found]

    def write(self, name: str, data: bytes) -> None:
        if not self._has_config:
            self._upload(_CONFIG)
            self._has_config = True
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST_TYPE,
            "config": {"mediaType": _CONFIG_TYPE, "digest": _digest(_CONFIG), "size": len(_CONFIG)},
            "layers": [{"mediaType": _LAYER_TYPE, "digest": self._upload(data), "size": len(data)}],
        }
        path, headers = f"manifests/{_tag(name)}", {"Content-Type": _MANIFEST_TYPE}
        with self._send("PUT", path, data=json.dumps(manifest), headers=headers) as response:
            if response.status_code == 400:  # A layer is unknown while a rival rewrites its link.
                raise Transient("HTTP 400")
            check_status(response, 201)

    def _layer_of(self, tag: str) -> str:
        with self._send("GET", f"manifests/{tag}", headers={"Accept": _MANIFEST_TYPE}) as response:
            manifest = self._json(response)
        try:
            return str(re.findall(r"^sha256:[0-9a-f]{64}\Z", manifest["layers"][0]["digest"])[0])
        except (LookupError, TypeError):
            raise Missing(f"the tag {tag} is not one of our artifacts") from None

    def _upload(self, data: bytes) -> str:
        with self._send("POST", "blobs/uploads/") as response:
            check_status(response, 202)
            place = urljoin(response.url, response.headers.get("Location", ""))
        query, headers = {"digest": _digest(data)}, {"Content-Type": "application/octet-stream"}
        with self._send("PUT", place, params=query, data=data, headers=headers) as response:
            check_status(response, 201)
        return query["digest"]

    def _send(self, method: str, path: str, **parts: Any) -> requests.Response:
        """Logs in when challenged, which also renews a token that has expired."""
        url = urljoin(self._base, path)
        if not self._is_own(url):
            return self._client.send(method, url, auth=_anonymous, **parts)
        actions = "pull" if method == "GET" else "pull,push"
        response = self._client.send(method, url, auth=self._logins.get(actions), **parts)
        if response.status_code != 401 or not self._is_own(response.url):
            return response
        response.close()
        challenge = response.headers.get("WWW-Authenticate", "")
        login = self._logins[actions] = self._log_in(challenge, actions)
        return self._client.send(method, url, auth=login, **parts)

    def _log_in(self, challenge: str, actions: str) -> Any:
        login: Any = self._client.credentials or _docker_login(self._host)
        scheme, _, fields = challenge.partition(" ")
        if scheme.lower() != "bearer":
            return login
        asked = dict(re.findall(r'(\w+)="([^"]*)"', fields))
        realm = asked.get("realm", "")
        if not realm.startswith(("https://", self._base.partition(":")[0] + "://")):
            raise StoreFailure("the registry's token service is not behind HTTPS")
        query = {
            "service": asked.get("service"),
            "scope": f"repository:{self._repository}:{actions}",
        }
        if isinstance(self._client.credentials, Authorization) and not self._is_own(realm):
            login = _anonymous  # A password is for the token service, but a token is not.
        with self._client.send("GET", realm, params=query, auth=login) as response:
            answer = self._json(response)
        token = str(answer.get("token") or answer.get("access_token") or "")
        if not re.fullmatch(r"[!-~]+", token):
            raise StoreFailure("the registry's token service gave no token")
        return Authorization(f"Bearer {token}")

    def _is_own(self, url: str) -> bool:
        return url.lower().startswith(self._base.lower().partition("/v2/")[0] + "/")

    def _json(self, response: requests.Response) -> dict[str, Any]:
        check_status(response)
        body, data = self._client.body(response), bytearray()
        while len(data) < _JSON_BYTES and (chunk := body.read(1 << 16)):
            data += chunk
        try:
            return dict(json.loads(data))
        except (ValueError, TypeError, RecursionError):
            raise StoreFailure("the answer is not a registry's JSON") from None


connect = OciStore


def _anonymous(request: requests.PreparedRequest) -> requests.PreparedRequest:
    return request


def _docker_login(host: str) -> AuthBase | None:
    """What `docker login` or `oras login` saved, also through a credential helper."""
    with needing("oci", f"logging in to {host}"):
        from oras.auth import get_auth_backend
        from oras.container import Container

    backend = get_auth_backend("basic")
    try:
        backend.load_configs(Container("any", registry=host))
        return Authorization(backend.get_auth_header()["Authorization"])
    except AttributeError:  # How oras says that nothing is saved for this host.
        return None
    except (OSError, LookupError, ValueError) as error:
        raise StoreFailure(f"cannot read Docker's credentials: {type(error).__name__}") from None


def _tag(name: str) -> str:
    return "-".join(name.split("/")[1:])


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
