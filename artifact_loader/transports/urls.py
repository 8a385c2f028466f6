"""Locations as users write them: telling URLs from paths, and keeping credentials out of sight."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from kernel_meta.errors import InputError

if TYPE_CHECKING:
    from urllib.parse import SplitResult

# A warm start meets only URLs of this form, and so need not import the parser.
_NOTHING_TO_HIDE = r"[\w+]+://[\w.-]+(:\d+)?(/[^@?#]*)?"
_LOGIN_WITHOUT_SCHEME = r"((https?|oci|oci\+http):?/+[^/]*|(//|[\w+]+:/)?[^/:@]+:[^/]*)@"
_SURELY_A_HOST = r"(localhost|[\w.-]+\.[a-zA-Z]{2,}|[\w.-]+:\d+|\d+(\.\d+){3}|\[.*\](:\d+)?)[/?]"


def is_url(location: str) -> bool:
    return "://" in location


def locate(location: str, base_folder: str = "") -> str:
    """Returns a URL as it is, or an absolute path."""
    location = location.strip()
    if location.lower().startswith("file://"):
        from urllib.parse import unquote

        return unquote(parse_url(location).path)
    if is_url(location):
        return location
    if without_secrets(location) != location:
        raise InputError(
            f"{without_secrets(location)} has a login but no scheme; start a URL with https://, "
            "or a folder with ./"
        )
    path = os.path.expanduser(location)
    if path.partition("/")[0] == "~":
        raise InputError(f"{location}: this user has no home folder; give the full path")
    return os.path.abspath(os.path.join(base_folder, path))


def parse_url(url: str) -> SplitResult:
    if parts := _parsed(url):
        return parts
    raise InputError(
        f"the URL for {without_secrets(url)} is not valid; it needs a host and a numeric port, "
        "if any, and a / ? # or @ in its password, or an @ in its path, must be percent-encoded"
    )


def without_secrets(location: str) -> str:
    """Returns the location without its user, password and query. Any text is accepted."""
    if not is_url(location):
        return location.rpartition("@")[2] if _has_login(location) else location
    if re.fullmatch(_NOTHING_TO_HIDE, location):
        return location
    scheme, _, rest = location.partition("://")
    if parts := _parsed(location):
        return f"{scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    # Where the login ends is unknown, so only what can be no part of it is shown.
    login, _, rest = rest.rpartition("@")
    host = "..." if re.search(r"[?#]\w+=", login) else re.split("[:?#]", rest)[0]
    return f"{scheme.rpartition('@')[2]}://{host}"


def without_secrets_in(message: str) -> str:
    """Cleans another program's message, in which URLs stand among other words."""
    return re.sub(r"\w+://\S+", lambda url: without_secrets(url[0]), message)


def _has_login(text: str) -> bool:
    return "@" in text and bool(re.match(_LOGIN_WITHOUT_SCHEME, text, re.IGNORECASE))


def _parsed(url: str) -> SplitResult | None:
    from urllib.parse import urlsplit

    with suppress(ValueError):
        parts = urlsplit(url)
        has_host = parts.hostname or parts.scheme.endswith("file")
        if parts.scheme and has_host and parts.port != 0 and not _is_login_cut_short(parts):
            return parts
    return None


def _is_login_cut_short(parts: SplitResult) -> bool:
    """Says whether the "host" is the start of a login that holds a bare /, ? or #."""
    _, at, after = f"{parts.path}?{parts.query}#{parts.fragment}".rpartition("@")
    host = parts.hostname or "localhost"
    if not at or re.fullmatch(r"localhost|[\d.]{7,}|.*:.*", host):
        return False
    has_login_or_port = bool(re.search("[:@]", parts.netloc))
    host_follows = bool(re.match(_SURELY_A_HOST, after))
    if "." in host:
        return has_login_or_port and host_follows
    return has_login_or_port or host_follows
