"""Reads a manifest from git's history."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from artifact_loader.manifest import Manifest, parse_manifest
from kernel_meta.errors import InputError


def manifest_at(revision: str, path: str) -> Manifest:
    """The manifest that the path led to at a revision. It pins nothing if it was not there yet."""

    def git(folder: Path, *words: str, given: str = "") -> bytes:
        command = ["git", "-C", os.fspath(folder), *words]
        done = subprocess.run(command, input=os.fsencode(given), capture_output=True, check=False)
        if done.returncode:
            why = done.stderr.decode(errors="replace").strip()
            raise InputError(f"cannot read {path} at {revision!r}: {why}")
        return done.stdout

    # Links inside the repository are followed as they were then, and others as they are now.
    written = Path(os.path.abspath(path))
    tops = [one for one in written.parents if (one / ".git").exists()]
    written = written if tops else written.resolve()
    found = git(tops[0] if tops else written.parent, "rev-parse", "--show-toplevel")
    top = Path(os.fsdecode(found).removesuffix("\n"))
    verified = git(top, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    commit = verified.decode().strip()

    def names() -> Iterator[str]:
        yield os.path.relpath(written, tops[0] if tops else top)
        yield (real := os.path.relpath(written.resolve(), top))
        listed = git(top, "diff", "-z", "--name-status", "--diff-filter=R", "-M20%", commit, "--")
        words = os.fsdecode(listed).split("\0")
        yield from (old for old, new in zip(words[1::3], words[2::3], strict=True) if new == real)

    for name in names():
        answer = git(
            top, "cat-file", "--batch=%(objecttype)", "--follow-symlinks", given=f"{commit}:{name}"
        )
        kind, _, data = answer.partition(b"\n")
        if kind == b"blob":
            text = data.decode("utf-8-sig", errors="replace")
            return parse_manifest(text, path)._replace(path=f"{revision}:{path}")
        if not kind.endswith(b" missing"):
            raise InputError(
                f"cannot read {path} at {revision!r}: it led to no file of the repository"
            )
    return Manifest(path, (), {})
