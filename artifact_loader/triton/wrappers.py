"""Tells which wrappers around Triton's `run` methods a repeated call may leave out.

fla wraps every autotuner twice, which costs more than all the rest of a launch: once to take a
lock while it tunes, and once to look for a winner in its own files. Neither does anything for a
call whose winner is known. They are recognised by their exact text, so any other is always called.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable
from typing import Any

from triton.runtime.autotuner import Autotuner

Watches = list[tuple[object, Any, object]]

# These are digests of functions of fla-core 0.6.2.
_FLA_LOCK = "f3983b150a38d4ed"
_FLA_LOOKUP = ["7a0a1728ec263d16", "2c3186fe08c172af"]


def is_tritons_own(method: Callable[..., Any]) -> bool:
    return str(getattr(method, "__globals__", {}).get("__name__")).startswith("triton.runtime.")


def skippable_while(tuner: Any, ours: Callable[..., Any]) -> Watches | None:
    """What must hold for the tuner's `run` to act as ours does. It is None if that is unknown."""
    if not isinstance(tuner, Autotuner) or "run" in vars(tuner):
        return None
    kind, base = type(tuner), Autotuner.run
    if base is not ours and (getattr(base, "__wrapped__", None), _digest(base)) != (
        ours,
        _FLA_LOCK,
    ):
        return None
    watches: Watches = [(Autotuner, "run", base)]
    if kind.run is base:
        return watches
    check = getattr(kind, "should_check_fla_cache", None)
    if kind.__bases__ != (Autotuner,) or [_digest(kind.run), _digest(check)] != _FLA_LOOKUP:
        return None
    scope = kind.run.__globals__
    mode = scope["FLA_CACHE_MODE"]
    # In this one mode it reads its files anew for every call.
    return None if mode.name == "ALWAYS" else [*watches, (scope, "FLA_CACHE_MODE", mode)]


def _digest(function: Any) -> str:
    try:
        return hashlib.sha256(inspect.getsource(function.__code__).encode()).hexdigest()[:16]
    except (AttributeError, OSError):
        return ""
