"""Runs what needs Triton in child processes, which see no GPU.

The compiler holds the GIL and can crash, and importing a library runs its code.
"""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Sequence
from typing import Any


def run_in_children(calls: Sequence[tuple[str, Any]]) -> list[Any]:
    """Each call is a function of `child` and its argument. A failure gives its message instead."""
    from artifact_loader.build.compiling import map_in_children

    return map_in_children(_call, calls, "its process crashed")


def _call(call: tuple[str, Any]) -> Any:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        return pkgutil.resolve_name(f"artifact_loader.triton.child:{call[0]}")(call[1])
    except BaseException as error:
        return summary(error)


def summary(error: BaseException | None) -> str:
    """The root cause in one line, where Triton's errors quote whole functions."""
    while error is not None and error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"
