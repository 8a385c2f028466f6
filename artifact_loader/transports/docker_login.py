"""Finds what `docker login` saved for a registry, in the order in which Docker looks."""

from __future__ import annotations

import base64
import json
import os
import subprocess
from typing import Any, NamedTuple

from artifact_loader.settings import Settings
from artifact_loader.transports.base import StoreFailure
from kernel_meta.errors import InputError
from kernel_meta.userfiles import read_text

DOCKER_HUB = ("registry-1.docker.io", "index.docker.io", "docker.io")
"""The first name serves the API."""
_DOCKER_HUB_KEY = "https://index.docker.io/v1/"


class Login(NamedTuple):
    user: str = ""
    password: str = ""
    identity_token: str = ""
    """The token service exchanges it for a token."""
    registry_token: str = ""
    """The registry takes it as it is."""

    def __repr__(self) -> str:
        return "Login(...)"


def saved_login(host: str, settings: Settings) -> Login:
    """The login is empty if none is saved."""
    key = _DOCKER_HUB_KEY if host in DOCKER_HUB else host
    source = "DOCKER_AUTH_CONFIG"
    try:
        if any(login := _listed(json.loads(settings.docker_auth or "{}"), key)):
            return login
        source = os.path.join(os.path.expanduser(settings.docker_config), "config.json")
        text = read_text(source) if os.path.exists(source) else ""
        config = json.loads(text.strip() or "{}")
        helper = (config.get("credHelpers") or {}).get(key, config.get("credsStore"))
        if not helper:
            return _listed(config, key)
        source = f"docker-credential-{helper}"
        return _from_helper(source, key, settings.timeout_seconds)
    except InputError as error:
        raise StoreFailure(str(error)) from None
    except OSError as error:
        raise StoreFailure(f"cannot run {source}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise StoreFailure(f"{source} timed out") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise StoreFailure(f"{source} does not give a login in Docker's JSON form") from None


def _listed(config: Any, key: str) -> Login:
    """Older clients saved a login under a whole URL."""
    auths = config.get("auths") or {}
    alike = (auths[name] for name in auths if _host_of(name) == _host_of(key))
    entry: Any = auths.get(key) or next(alike, {})
    user, password = entry.get("username", ""), entry.get("password", "")
    if entry.get("auth"):
        user, password = base64.b64decode(entry["auth"]).decode().split(":", 1)
    tokens = entry.get("identitytoken", ""), entry.get("registrytoken", "")
    return Login(*map(str, (user, password.strip("\0"), *tokens)))


def _host_of(key: str) -> str:
    host = key.rpartition("://")[2].partition("/")[0].lower()
    return DOCKER_HUB[0] if host in DOCKER_HUB else host


def _from_helper(program: str, key: str, timeout_seconds: float) -> Login:
    done = subprocess.run(
        [program, "get"], input=key, capture_output=True, text=True, timeout=timeout_seconds
    )
    if done.returncode and "credentials not found" in done.stdout:
        return Login()
    if done.returncode:  # Its output is not shown, since that may hold a secret.
        raise StoreFailure(f"`{program} get` failed with status {done.returncode}")
    answer = json.loads(done.stdout)
    user, secret = str(answer["Username"]), str(answer["Secret"])
    return Login(identity_token=secret) if user == "<token>" else Login(user, secret)
