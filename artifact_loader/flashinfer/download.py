"""Fetches what an import of FlashInfer needs: its pins, its wheels, or a repository's files."""

from __future__ import annotations

import importlib.util
import os
import re
import subprocess
import sys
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
from artifact_loader.transports.urls import without_secrets_in
from kernel_meta.errors import InputError, StoreUnavailable
from kernel_meta.importers.flashinfer import KERNEL_MAP
from kernel_meta.importers.flashinfer.pins import CHECKSUMS, Pins, load_pins, read_checksums

_CONNECTIONS = 16


def find_pins(flashinfer: str, settings: Settings) -> Pins:
    """Takes `installed`, `latest`, a version or a path. FlashInfer is never imported."""
    if flashinfer == "installed":
        found = importlib.util.find_spec("flashinfer")
        if not (found and found.origin):
            raise InputError("FlashInfer is not installed here; name a version or a wheel")
        return load_pins(os.path.dirname(found.origin))
    if flashinfer != "latest" and not re.fullmatch(r"v?\d+\.\d[\w.+]*", flashinfer):
        return load_pins(flashinfer)
    version = f"=={flashinfer}" * (flashinfer != "latest")
    with downloaded_wheel(f"flashinfer-python{version}", None, settings) as wheel:
        return load_pins(wheel)


@contextmanager
def downloaded_wheel(requirement: str, index_url: str | None, settings: Settings) -> Iterator[Path]:
    """pip is asked for a wheel alone, since it would run the code of a source package."""
    with _scratch_folder(requirement, settings) as folder:
        options = ["--quiet", "--no-input", "--no-deps", "--only-binary=:all:", "--dest", folder]
        # A login in the URL would be visible to other users on a command line.
        index = {"PIP_INDEX_URL": index_url} if index_url else {}
        done = subprocess.run(
            [sys.executable, "-P", "-m", "pip", "download", *options, "--", requirement],
            env={**os.environ, "TMPDIR": folder, "PIP_DISABLE_PIP_VERSION_CHECK": "1", **index},
            capture_output=True,
            text=True,
        )
        wheels = list(Path(folder).glob("*.whl"))
        if done.returncode or len(wheels) != 1:
            cause = without_secrets_in(done.stderr.strip())
            raise StoreUnavailable(f"pip cannot download {requirement}:\n{cause}")
        yield wheels[0]


@contextmanager
def _scratch_folder(source: str, settings: Settings, is_local: bool = False) -> Iterator[str]:
    if settings.offline and not is_local:
        raise StoreUnavailable(f"cannot import {source}: ARTIFACT_LOADER_OFFLINE is set")
    # The system's temporary folder is often memory.
    with temporary_name(os.path.join(settings.cache, IMPORTS)) as folder:
        make_folders(folder)
        yield folder


@contextmanager
def downloaded(
    url: str, pins: Pins, settings: Settings, families: Collection[str], headers_only: bool
) -> Iterator[Path]:
    """Yields a temporary folder with the pinned files that the server has. It needs no listing.

    An import reads each file several times, so it works from this copy.
    """
    store = open_store(url, settings)
    with _scratch_folder(store.location, settings, store.is_local) as folder:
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
