"""What a builder is given, and what it gives back."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from kernel_meta.columns import Value, format_value
from kernel_meta.errors import InputError, suggestion
from kernel_meta.model import Json
from kernel_meta.userfiles import expect


class BuildJob(NamedTuple):
    """One kernel of one variant."""

    where: str
    """Names it in messages."""
    folder: Path
    """Of family.toml, which paths are relative to."""
    build: Json
    """The kernel's `build` table."""
    arch: str
    values: Mapping[str, Value]
    call: Json | None
    description: Json
    """The rest of the kernel's table, as written: grid, params and so on."""

    def text(self, key: str) -> str | None:
        """A string of the `build` table, with each `{column}` and `{arch}` filled in."""
        if key not in self.build:
            return None
        known = {"arch": self.arch, **self.values}

        def fill(match: re.Match[str]) -> str:
            if match[1] not in known:
                hint = suggestion(match[1], known)
                raise InputError(f"{self.where}: {match[0]} in {key} is no column{hint}")
            return format_value(known[match[1]])

        return re.sub(r"\{(\w+)\}", fill, expect(self.build[key], str, f"{self.where}: {key}"))


class Built(NamedTuple):
    image: bytes
    symbol: str | None
    """None if the image has only one kernel."""
    shared_bytes: int = 0
    """Dynamic shared memory that the compiler demands."""
    description: Json | None = None
    """Replaces the kernel's description, if the compiler adds to its parameters."""
    guard: str = ""
    """What the compiler assumed of the call's sizes."""
    workspaces: Sequence[Json] = ()
    """Added to the launch's, for scratch memory that the compiler demands."""


class Builder(ABC):
    """One instance serves one run, so it may remember the files that it has read."""

    @abstractmethod
    def fingerprint(self, job: BuildJob) -> object:
        """Checks the job, and gives JSON that covers all that its result depends on.

        Jobs with equal fingerprints are built once, ever. None means there is nothing to save.
        """

    @abstractmethod
    def build(self, job: BuildJob) -> Built: ...

    def executor(self, workers: int) -> Executor:
        return ThreadPoolExecutor(workers)
