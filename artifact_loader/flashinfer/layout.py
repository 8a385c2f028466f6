"""What a server answers in FlashInfer's URL layout, for `FLASHINFER_CUBINS_REPOSITORY`."""

from __future__ import annotations

import html
import posixpath
import threading
import time
from collections.abc import Iterable, Sequence, Set
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from artifact_loader.family import Family
from artifact_loader.registry import Registry
from artifact_loader.store.layout import paths_by_hash
from artifact_loader.store.mirrors import Answer, explain
from artifact_loader.transports.base import Missing
from kernel_meta.errors import InputError, IntegrityError, StoreUnavailable
from kernel_meta.model import Blob
from kernel_meta.table import Table

# What the stores hold can change, as when a subset is mirrored on top of another.
_LISTING_SECONDS = 60.0


class File(NamedTuple):
    table: Table
    blob: Blob


def is_flashinfer(table: Table) -> bool:
    return table.about.get("format") == "flashinfer"


class Layout:
    """Lists the files of the FlashInfer families among some tables. It does no I/O."""

    def __init__(self, tables: Iterable[Table], held: Set[str] | None = None) -> None:
        """If `held` is given, the files with other hashes are left out."""
        self._files: dict[str, list[File]] = {}
        self._children: dict[str, set[str]] = {}
        for table in filter(is_flashinfer, tables):
            paths = paths_by_hash(table)
            for blob in (blob for blob in table.blobs if held is None or blob.sha256 in held):
                for path in paths.get(blob.sha256, ()):
                    self._add(path, File(table, blob))

    def files(self, url_path: str) -> list[File]:
        """Returns one for each table that has this path, since releases share files."""
        return self._files.get(_path(url_path), [])

    def is_folder(self, url_path: str) -> bool:
        return _path(url_path) in self._children

    def listing(self, url_path: str) -> bytes:
        return _page(_path(url_path), self._children.get(_path(url_path), ()))

    def _add(self, path: str, file: File) -> None:
        (files := self._files.setdefault(path, [])).append(file)
        if files[0].blob.sha256 != file.blob.sha256:
            names = f"{files[0].table.name} and {file.table.name}"
            raise InputError(f"{names} hold different files at {path}")
        folder, name = posixpath.split(path)
        while name != "/" and name not in self._children.setdefault(folder, set()):
            self._children[folder].add(name)
            folder, parent = posixpath.split(folder)
            name = f"{parent}/"


class Mirror:
    """Answers with the files and listings of some manifests' families, on any thread."""

    def __init__(self, registries: Sequence[Registry]) -> None:
        self._unopened = [family for registry in registries for family in registry.values()]
        self._families: dict[Table, Family] = {}
        self._layout = self._listed = Layout([])
        self._listed_until = 0.0
        self._opening, self._listing = threading.Lock(), threading.Lock()

    def read(self, url_path: str) -> bytes | None:
        """Returns None if no store has the file, and raises if one failed or has it damaged."""
        for remote in (False, True):
            if not self._layout.files(url_path):
                self._open_tables(url_path, remote)
        answers: list[Answer] = []
        for remote in (False, True):
            for table, blob in self._layout.files(url_path):
                family = self._families[table]
                # A client that downloads everything would fill the cache with unpacked copies.
                find = partial(family.fetcher.search.blob, keep_unpacked=False)
                if (data := find(family.pin, table, blob, answers, remote)) is not None:
                    return data
        if all(isinstance(answer.error, Missing) for answer in answers):
            return None
        raise explain(ascii(url_path), answers)

    def listing(self, url_path: str) -> bytes | None:
        """Names only the files that a store has. It is for a path of which `read` gave None."""
        if not self._layout.is_folder(url_path):
            return None
        with self._listing:
            if time.monotonic() > self._listed_until:
                families, held = dict(self._families), set[str]()
                for table, family in families.items():
                    blobs = frozenset(blob.sha256 for blob in table.blobs) - held
                    held |= family.fetcher.search.held([(family.pin, table, blobs)], remote=True)
                self._listed = Layout(families, held)
                self._listed_until = time.monotonic() + _LISTING_SECONDS
        return self._listed.listing(url_path)

    def _open_tables(self, url_path: str, remote: bool) -> None:
        """A table that cannot be had is an error only for the paths that no other one knows."""
        failure = None
        with self._opening:
            families = dict(self._families)
            for family in list(self._unopened):
                if not (remote or family.fetcher.local_table(family.name, family.pin)):
                    continue
                try:
                    families |= {family.table: family} if is_flashinfer(family.table) else {}
                except (StoreUnavailable, IntegrityError) as error:
                    failure = error
                else:
                    self._unopened.remove(family)
            if families != self._families:
                self._families, self._listed_until = families, 0.0
                self._layout = Layout(families)
        if failure and not (self._layout.files(url_path) or self._layout.is_folder(url_path)):
            raise failure


def _path(url_path: str) -> str:
    """`url_path` is already unquoted. FlashInfer writes some paths with a doubled slash."""
    return "/".join(filter(None, url_path.split("/")))


def _page(folder: str, names: Iterable[str]) -> bytes:
    # FlashInfer reads this with a regular expression that needs each link on a line of its own.
    links = [f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in sorted(names)]
    title = f"<title>Index of /{html.escape(folder)}</title>"
    return "\n".join(["<!doctype html>", title, "<pre>", *links, "</pre>", ""]).encode()
