"""An unmodified FlashInfer on our server and our export, and our adapter beside its loader."""

from __future__ import annotations

import argparse
import hashlib
import random
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import requests

from artifact_loader import Registry
from artifact_loader.settings import Settings
from tests.support import flashinfer_client
from tests.support.flashinfer_client import serving
from tools.bench.harness import Measured, run_measured, script, show, wheel

RELEASE = "0.6.13"
_TIMED_CALLS = """
import time
from artifact_loader.flashinfer import CubinLoader
def milliseconds(get, files):
    start = time.perf_counter()
    assert all(get(*file) for file in files)
    return (time.perf_counter() - start) * 1000 / len(files)
print(*(milliseconds({get}, {files}) for _ in range(2)))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("build/data"), help="where wheels are")
    data = parser.parse_args().data
    cubins = wheel(f"flashinfer-cubin=={RELEASE}", data)
    code = wheel(f"flashinfer-python=={RELEASE}", data).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        manifest = import_into(folder, "wheel", cubins)[0]
        hashes = exporting(cubins, manifest, folder)
        with serving(manifest, {"ARTIFACT_LOADER_CACHE": str(folder / "cache")}) as url:
            downloading(code, url, hashes, folder)
            adapting(code, url, hashes, folder)
            with zipfile.ZipFile(code) as archive:
                pins = archive.extract("flashinfer/artifacts.py", folder)
            other, took = import_into(folder, "server", url, "--artifacts", pins)
        show("import from a server", took.seconds, "s")
        show("  peak memory", took.peak_mb, "MB", at_most=1000)
        ours, theirs = (tables_without_notes(one, folder) for one in (other, manifest))
        differing = [name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)]
        show("  tables that differ from the wheel's", len(differing), "", at_most=0)


def tables_without_notes(manifest: Path, folder: Path) -> dict[str, object]:
    """The notes tell where a table came from, so they differ between a wheel and a server."""
    families = Registry(manifest, Settings(str(folder / "cache"))).items()
    return {name: family.table.contents()._replace(about={}) for name, family in families}


def import_into(folder: Path, name: str, *source: object) -> tuple[Path, Measured]:
    target = ["--store", folder / f"{name}-store", "-m", folder / f"{name}.toml"]
    command = [script("kernel-meta"), "import", *source, *target]
    return folder / f"{name}.toml", run_measured(
        command, {"ARTIFACT_LOADER_CACHE": folder / "cache"}
    )


def exporting(cubins: Path, manifest: Path, folder: Path) -> dict[str, str]:
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index"]
    peer = run_measured([*pip, "--target", folder / "site", cubins])
    hashes = hashed_and_removed(folder / "site/flashinfer_cubin/cubins")
    export = [script("artifact-sync"), "export", "-m", manifest, folder / "tree"]
    ours = run_measured(
        [*export, "--format=flashinfer"], {"ARTIFACT_LOADER_CACHE": folder / "cache"}
    )
    show("export the whole tree / pip install", ours.seconds, "s", peer.seconds)
    show_differences(hashed_and_removed(folder / "tree"), hashes)
    return hashes


def downloading(code: Path, url: str, hashes: dict[str, str], folder: Path) -> None:
    took = run_flashinfer(code, "artifacts.download_artifacts()", url, folder / "theirs")
    show("FlashInfer's own bulk download from `serve`", took.seconds, "s")
    show_differences(hashed_and_removed(folder / "theirs"), hashes)


def adapting(code: Path, url: str, hashes: dict[str, str], folder: Path) -> None:
    files = random.Random(0).sample(sorted(f for f in hashes.items() if ".cubin" in f[0]), 200)
    for path, _ in files:  # The service keeps what it sent, which would favour the second client.
        requests.get(url + path).raise_for_status()
    ours, theirs = (
        run_flashinfer(code, _TIMED_CALLS.format(get=get, files=files), url, folder / name)
        for name, get in (("a", "CubinLoader().get_artifact"), ("b", "loader.get_artifact"))
    )
    for state, *pair in zip(
        ("cold", "warm"), ours.output.split(), theirs.output.split(), strict=True
    ):
        show(f"get_artifact, {state} / FlashInfer's", float(pair[0]), "ms", float(pair[1]))


def run_flashinfer(code: Path, statements: str, url: str, folder: Path) -> Measured:
    environment = {
        "FLASHINFER_CUBINS_REPOSITORY": url,
        "FLASHINFER_CUBIN_DIR": folder,
        "ARTIFACT_LOADER_CACHE": f"{folder}-cache",
    }
    return run_measured([sys.executable, flashinfer_client.__file__, code, statements], environment)


def hashed_and_removed(tree: Path) -> dict[str, str]:
    hashes = {
        str(path.relative_to(tree)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in tree.rglob("*")
        if path.is_file() and path.suffix != ".lock"
    }
    shutil.rmtree(tree)
    return hashes


def show_differences(found: dict[str, str], expected: dict[str, str]) -> None:
    differing = len(found.items() ^ expected.items())
    show(f"  files that differ from the wheel's {len(expected)}", differing, "", at_most=0)


if __name__ == "__main__":
    main()
