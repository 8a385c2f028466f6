"""Fetches files from a store in FlashInfer's layout, where a file's hash is known but no size."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from artifact_loader.files import make_folders, temporary_name
from artifact_loader.parallel import map_in_threads
from artifact_loader.settings import Settings
from artifact_loader.store.layout import IMPORTS
from artifact_loader.store.mirrors import Answer, explain
from artifact_loader.store.objects import wanted_file
from artifact_loader.store.search import Search
from artifact_loader.transports import open_store
from artifact_loader.transports.base import Missing
from kernel_meta.errors import StoreUnavailable
from kernel_meta.importers.flashinfer import KERNEL_MAP
from kernel_meta.importers.flashinfer.pins import CHECKSUMS, Pins, read_checksums

_CONNECTIONS = 16


@contextmanager
def downloaded(
    url: str, pins: Pins, settings: Settings, families: Collection[str], headers_only: bool
) -> Iterator[Path]:
    """Yields a temporary folder with the pinned files that the server has. It needs no listing.

    An import reads each file several times, so it works from this copy.
    """
    store = open_store(url, settings)
    if settings.offline and not store.is_local:
        raise StoreUnavailable(f"cannot import {store.location}: ARTIFACT_LOADER_OFFLINE is set")
    # The system's temporary folder is often memory.
    with temporary_name(os.path.join(settings.cache, IMPORTS)) as folder:
        make_folders(folder)
        search = Search([], settings._replace(cache=folder))

        def fetch(file: tuple[str, str]) -> None:
            answers: list[Answer] = []
            found = search.download(wanted_file(*file), [store], answers)
            if found is None and not isinstance(answers[-1].error, Missing):
                raise explain(file[0], answers)

        files: dict[str, str] = {}
        for pin in pins.for_families(families):
            name = f"{pin.folder}/{CHECKSUMS}"
            fetch((name, pin.sha256))
            with suppress(FileNotFoundError):
                listed = read_checksums(Path(folder, name).read_bytes(), name, pin.sha256)
                files |= {f"{pin.folder}/{path}": sha for path, sha in listed.hashes.items()}
                if pins.kernel_map and pin.name == "DEEPGEMM":
                    files[f"{pin.folder}/{KERNEL_MAP}"] = pins.kernel_map
        needed = [file for file in files.items() if file[0].endswith(".h") or not headers_only]
        map_in_threads(fetch, needed, _CONNECTIONS)
        yield Path(folder)
