"""What a server answers in FlashInfer's URL layout, for `FLASHINFER_CUBINS_REPOSITORY`."""

from __future__ import annotations

import html
import posixpath
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

from artifact_loader.registry import Registry
from artifact_loader.store.layout import paths_by_hash
from artifact_loader.store.mirrors import Answer, explain
from kernel_meta.caching import cached_property
from kernel_meta.errors import InputError
from kernel_meta.model import Blob
from kernel_meta.table import Table


class File(NamedTuple):
    family: str
    blob: Blob


class Listing(NamedTuple):
    html: bytes


def is_flashinfer(table: Table) -> bool:
    return table.about.get("format") == "flashinfer"


class Layout:
    """The files of the FlashInfer families among some tables. It does no I/O."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self.files: dict[str, File] = {}
        self._children: dict[str, set[str]] = {}
        for table in filter(is_flashinfer, tables):
            paths = paths_by_hash(table)
            for blob in table.blobs:
                for path in paths.get(blob.sha256, ()):
                    self._add(path, File(table.name, blob))

    def find(self, url_path: str) -> File | Listing | None:
        """`url_path` is already unquoted. FlashInfer writes some paths with a doubled slash."""
        path = "/".join(filter(None, url_path.split("/")))
        if path in self._children:
            return Listing(_page(path, self._children[path]))
        return self.files.get(path)

    def _add(self, path: str, file: File) -> None:
        first = self.files.setdefault(path, file)
        if first.blob.sha256 != file.blob.sha256:
            raise InputError(f"{first.family} and {file.family} hold different files at {path}")
        folder, name = posixpath.split(path)
        while name != "/" and name not in self._children.setdefault(folder, set()):
            self._children[folder].add(name)
            folder, parent = posixpath.split(folder)
            name = f"{parent}/"


class Mirror:
    """Answers with the files and listings of a manifest's families."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    @cached_property
    def _layout(self) -> Layout:
        return Layout(family.table for family in self._registry.values())

    def find(self, url_path: str) -> bytes | Listing | None:
        found = self._layout.find(url_path)
        if not isinstance(found, File):
            return found
        search, pinned = self._registry.fetcher.search, self._registry[found.family].pinned
        answers: list[Answer] = []
        # A client that downloads everything would otherwise fill the cache with unpacked copies.
        data = search.blob(*pinned, found.blob, answers, keep_unpacked=False)
        if data is None:
            raise explain(url_path, answers)
        return data


def _page(folder: str, names: Iterable[str]) -> bytes:
    # FlashInfer reads this with a regular expression that needs each link on a line of its own.
    links = [f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in sorted(names)]
    title = f"<title>Index of /{html.escape(folder)}</title>"
    return "\n".join(["<!doctype html>", title, "<pre>", *links, "</pre>", ""]).encode()
