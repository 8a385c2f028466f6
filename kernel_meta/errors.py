"""Every error that the project raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any


class ArtifactError(Exception):
    """The base of all our errors."""


class InputError(ArtifactError):
    """A file or setting that someone wrote is wrong, or is past a limit."""


class FormatError(ArtifactError):
    """Stored data is malformed, or is in a newer format than this release reads."""


class BinaryError(InputError):
    """A kernel binary is damaged or is not what was declared."""


class BuildError(ArtifactError):
    """A compiler refused a variant."""


class RequestError(ArtifactError):
    """A request is wrong whatever the table holds: an unknown column or a value of another type."""


class KernelNotFound(ArtifactError):
    """No entry fits. `nearest` holds the closest entries and what ruled each out."""

    def __init__(self, message: str, nearest: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.nearest = tuple(nearest)


class AmbiguousRequest(RequestError):
    """The request does not settle on one entry. `columns` are the names to add to it."""

    def __init__(self, message: str, columns: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.columns = tuple(columns)


class IntegrityError(ArtifactError):
    """Bytes do not have the hash that the chain of trust demands."""


class StoreUnavailable(ArtifactError):
    """No store could supply an object, or a store could not be written."""


class CacheError(ArtifactError):
    """The cache could not take a download."""


class LaunchError(ArtifactError):
    """An argument is wrong, or the driver refused to load or launch a kernel."""


def suggestion(word: object, known: Iterable[object]) -> str:
    """A phrase to end a message with, or nothing if no known word is close."""
    import difflib

    by_lower = {str(name).lower(): str(name) for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    return f"; did you mean {by_lower[close[0]]!r}?" if close else ""
