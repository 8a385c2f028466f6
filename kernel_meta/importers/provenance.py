"""Where an imported tree came from. Nothing here depends on the time or on where the tree lies."""

from __future__ import annotations

import email
import fnmatch
import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernel_meta.importers.drafting import Note
from kernel_meta.importers.trees import FolderTree, Tree
from kernel_meta.model import Json

KEYS = ("package", "version", "repository", "commit", "license")

# aiter and TensorRT-LLM keep their kernels below these. A tree that lies elsewhere in a checkout
# was copied into another project, whose commits would move its pins for no reason.
_UPSTREAM_FOLDERS = ("", "hsa", "cpp")
_MAX_LICENSE_CHARS = 200


class Origin(NamedTuple):
    provenance: Mapping[str, str]
    place: str
    """This is the tree's path within its package or checkout, or else its whole path."""


def find_origin(tree: Tree, note: Note) -> Origin:
    return (
        package_of(tree)
        or (_checkout_of(tree.location.resolve(), note) if tree.location.is_dir() else None)
        or Origin({}, tree.location.resolve().as_posix())
    )


def package_of(tree: Tree) -> Origin | None:
    """Finds the package of a wheel, of an unpacked wheel, or of a folder that pip installed."""
    folder, pattern = tree.location.resolve(), "*.dist-info/METADATA"
    if folder.is_dir():
        own = [path.relative_to(folder).as_posix() for path in folder.glob(pattern)]
    else:
        own = [path for path in fnmatch.filter(tree, pattern) if path.count("/") == 1]
    if len(own) == 1:
        return _package(tree.text(own[0]), "")
    for root in folder.parents:
        place, site = folder.relative_to(root).as_posix(), FolderTree(root)
        with suppress(OSError):
            for record in sorted(root.glob("*.dist-info/RECORD")):
                if f"\n{place}/".encode() in b"\n" + record.read_bytes():
                    return _package(site.text(f"{record.parent.name}/METADATA"), place)
    return None


def was_dropped(name: str, about: Json, sibling: str, before: Json, after: Json) -> bool:
    """Says whether a family came from the source of `sibling`, whose new release lacks it.

    `about` is the family's own, and `before` and `after` are those of the sibling's two tables.
    """
    if not about.get("format") == before.get("format") == after.get("format"):
        return False
    if about.get("folder") == before.get("folder", "") and name.startswith(f"{sibling}_"):
        return name not in after.get("same_folder", ())
    sources = {
        tuple(map(one.get("provenance", {}).get, ("package", "repository")))
        for one in (about, before, after)
    }
    return (
        len(sources) == 1
        and name in before.get("same_source", ())
        and name not in after.get("same_source", [name])
    )


def _package(metadata: str, place: str) -> Origin | None:
    fields = email.message_from_string(metadata)
    if not (fields["Name"] and fields["Version"]):
        return None
    classified = (
        line.rpartition("::")[2]
        for line in fields.get_all("Classifier", [])
        if line.startswith("License ::")
    )
    licenses = [fields["License-Expression"], fields["License"], *classified]
    declared = next((text for text in licenses if text and text != "UNKNOWN"), "")
    found = {
        "package": fields["Name"],
        "version": fields["Version"],
        "license": _license_in(declared) if "\n" in declared else declared,
    }
    return Origin({key: text.strip() for key, text in found.items() if text}, place)


def _checkout_of(folder: Path, note: Note) -> Origin | None:
    root = _git(folder, "rev-parse", "--show-toplevel")
    if not root or not folder.is_relative_to(root):
        return None
    place = "/".join(folder.relative_to(root).parts)
    if place.partition("/")[0] not in _UPSTREAM_FOLDERS:
        return None
    found = {"repository": _public_url(_git(folder, "config", "remote.origin.url") or "")}
    # A checkout's own configuration can name programs, which `status` would run.
    filters = _git(folder, "config", "--local", "--includes", "--get-regexp", r"^filter\.") or ""
    can_compare = all(re.fullmatch(r"\S+ (git-lfs[-\w %]*|true)", f) for f in filters.splitlines())
    status = ["status", "--porcelain", "--ignore-submodules", "--", "."]
    if can_compare and _git(folder, *status) == "" and _git(folder, "ls-files"):
        found["commit"] = _git(folder, "rev-parse", "HEAD") or ""
    else:
        note(f"{folder} may differ from its git commit, so no commit is recorded")
    for name in ("LICENSE", "LICENSE.txt", "LICENSE.md"):
        if os.path.isfile(f"{root}/{name}"):
            text = FolderTree(Path(root)).read(name).decode(errors="replace")
            found.setdefault("license", _license_in(text))
    return Origin({key: text for key, text in found.items() if text}, place)


def _git(folder: Path, *words: str) -> str | None:
    """Returns None if git is absent or fails."""
    safely = ["--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "protocol.allow=never"]
    with suppress(OSError, subprocess.CalledProcessError):
        done = subprocess.run(["git", *safely, *words], cwd=folder, capture_output=True, check=True)
        return done.stdout.decode(errors="replace").strip()
    return None


def _public_url(remote: str) -> str:
    """Clones over SSH and HTTPS give one address, with no login. A local path gives none."""
    after_login = remote.rpartition("@")[2].rpartition("://")[2]
    found = re.fullmatch(r"(\w[\w-]*\.[\w.-]+)(?::\d+/|[:/])([\w./~-]+?)(?:\.git)?/?", after_login)
    return f"https://{found[1]}/{found[2]}" if found and ":" in remote else ""


def _license_in(text: str) -> str:
    """Takes the first line of a licence's text that names it, with any version below that."""
    found = re.search(r"^.*licen[cs]e.*(\n\s*Version .*)?", text[:4096], re.I | re.M)
    return " ".join(found[0].split())[:_MAX_LICENSE_CHARS] if found else ""
