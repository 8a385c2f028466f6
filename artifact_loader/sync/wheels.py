"""Writes a store as a wheel of data alone, which the loader finds once it is installed."""

from __future__ import annotations

import base64
import hashlib
import os
import re
import zipfile
from pathlib import Path

from artifact_loader.files import begins_with, writing_output
from artifact_loader.store.layout import DATA_FOLDER
from artifact_loader.sync.bundles import add_folder
from kernel_meta.errors import InputError

_TAG = "py3-none-any"
_VERSION = r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9]+(\.[a-z0-9]+)*)?"


def check_version(version: str) -> str:
    if not re.fullmatch(_VERSION, version, re.ASCII):
        raise InputError(f"{version!r} is not a wheel's version; write it as 1.2.3 or 1.2rc1")
    return version


def write_wheel(store: Path, folder: str, name: str, version: str | None) -> str:
    """Returns its path. The default version is a hash, so pip replaces one that differs."""
    name = "_".join(re.findall("[a-z0-9]+", name.lower()))
    data = f"{DATA_FOLDER}/{name}/"
    files = sorted(filter(Path.is_file, store.rglob("*")))
    record = [_record(f"{data}{file.relative_to(store)}", file.read_bytes()) for file in files]
    version = version or f"0+h{hashlib.sha256(''.join(record).encode()).hexdigest()[:12]}"
    info = f"{name}-{version}.dist-info"
    texts = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name.replace('_', '-')}\n"
        f"Version: {version}\nSummary: Prebuilt GPU kernels for artifact-loader\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: artifact-loader\n"
        f"Root-Is-Purelib: true\nTag: {_TAG}\n",
    }
    record += [_record(path, text.encode()) for path, text in texts.items()]
    texts[f"{info}/RECORD"] = "".join(record) + f"{info}/RECORD,,\n"
    wheel = os.path.join(folder, f"{name}-{version}-{_TAG}.whl")
    is_ours = begins_with(rb"PK\x03\x04.{26}" + data.encode())
    with (
        writing_output(wheel, "a data wheel", is_ours) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        add_folder(archive, store, data)
        for path, text in texts.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = 0o100644 << 16
            archive.writestr(member, text)
    return wheel


def _record(path: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{path},sha256={digest},{len(data)}\n"
