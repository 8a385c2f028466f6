"""FlashInfer's own code, from the flashinfer-python wheel, is the client."""

import ctypes
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from artifact_loader.cli.main import artifact_sync
from artifact_loader.flashinfer import CubinLoader
from kernel_meta.importers.flashinfer.pins import load_pins
from tests.support import flashinfer_client, foreign
from tests.support.foreign import FMHA, sha256

WHEEL = os.environ.get("ARTIFACT_LOADER_TEST_FLASHINFER_WHEEL", "")
CUBIN = "fmhaSm100fKernel_BF16H64Q8.cubin"
OTHER_CHIP = "fmhaSm103aKernel_BF16H128Q8.cubin"

pytestmark = pytest.mark.skipif(
    not WHEEL, reason="set ARTIFACT_LOADER_TEST_FLASHINFER_WHEEL to a flashinfer-python wheel"
)


def run_flashinfer(statements, repository, folder, **variables):
    environment = {
        "FLASHINFER_CUBINS_REPOSITORY": repository,
        "FLASHINFER_CUBIN_DIR": str(folder),
        **variables,
    }
    command = [sys.executable, flashinfer_client.__file__, WHEEL, statements]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def first_kernel(files, name):
    """The steps that FlashInfer takes from its pin to a cubin."""
    return f"""
listed = loader.get_artifact("{FMHA}//checksums.txt", "{sha256(files[f"{FMHA}/checksums.txt"])}")
assert loader.get_artifact("{FMHA}//{foreign.FMHA_HEADER}", loader.get_meta_hash(listed))
print(loader.get_artifact("{FMHA}//{name}", loader.get_meta_hash(listed, "{name}")).hex())
"""


def test_its_bulk_download_works_from_our_server(published, served, tmp_path):
    pins = load_pins(published.pins[1]).folders
    pinned = {f"{pin.folder}/checksums.txt": pin.sha256 for pin in pins}
    statements = [f"artifacts.ArtifactPath.{pin.name} = {pin.path_literal.value!r}" for pin in pins]
    statements += [
        "artifacts.ArtifactPath.DSL_FMHA_ARCHS = ('sm_100a',)",
        "artifacts._get_host_cpu_arch = lambda: 'x86_64'",
        f"artifacts.CheckSumHash.map_checksums = {pinned}",
        "artifacts.download_artifacts()",
    ]
    done = run_flashinfer("\n".join(statements), served, tmp_path / "theirs")
    assert done.returncode == 0, done.stderr
    # It never looks for host libraries in a listing.
    expected = {path: data for path, data in published.files.items() if not path.endswith(".so")}
    assert foreign.read_tree(tmp_path / "theirs") == expected


def test_its_lazy_download_works_from_our_server(published, served, tmp_path):
    done = run_flashinfer(first_kernel(published.files, CUBIN), served, tmp_path / "theirs")
    assert done.stdout.strip() == published.files[f"{FMHA}/{CUBIN}"].hex(), done.stderr


def test_it_runs_offline_from_our_export(published, mirror, tmp_path):
    export = ["export", "-m", str(published.manifest), str(tmp_path / "cubins")]
    assert artifact_sync([*export, "--format", "flashinfer", "--arch", "sm_100"]) == 0
    here, absent = (
        run_flashinfer(
            first_kernel(published.files, name),
            mirror.url,
            tmp_path / "cubins",
            FLASHINFER_NO_DOWNLOAD="1",
        )
        for name in (CUBIN, OTHER_CHIP)
    )
    assert here.stdout.strip() == published.files[f"{FMHA}/{CUBIN}"].hex(), here.stderr
    assert re.search(f"not found locally: .*{OTHER_CHIP}", absent.stderr)
    assert mirror.requests == []


def test_its_native_side_works_with_our_callback(published, tmp_path):
    with zipfile.ZipFile(WHEEL) as wheel:
        header = wheel.read("flashinfer/data/include/flashinfer/cubin_loader.h").decode()
    (tmp_path / "module.cpp").write_text(
        f"#include <stdexcept>\n#include <string>\n{header}\n"
        'extern "C" int size_of(char* path, char* sha256) { return getCubin(path, sha256).size(); }'
    )
    subprocess.run(
        ["g++", "-shared", "-fPIC", "module.cpp", "-o", "m.so"], cwd=tmp_path, check=True
    )
    CubinLoader(published.manifest).setup_cubin_loader(tmp_path / "m.so")
    size_of, data = ctypes.CDLL(tmp_path / "m.so").size_of, published.files[f"{FMHA}/{CUBIN}"]
    assert size_of(f"{FMHA}//{CUBIN}".encode(), sha256(data).encode()) == len(data)
    assert size_of(f"{FMHA}//{CUBIN}".encode(), b"0" * 64) == 0


def test_its_pins_are_read(tmp_path):
    with zipfile.ZipFile(WHEEL) as wheel:
        wheel.extract("flashinfer/deep_gemm.py", tmp_path)
        pins = load_pins(Path(wheel.extract("flashinfer/artifacts.py", tmp_path)))
    theirs = run_flashinfer(
        "print(sorted(artifacts.CheckSumHash.map_checksums.items()))", "http://127.0.0.1:", tmp_path
    )
    ours = sorted((f"{pin.folder}/checksums.txt", pin.sha256) for pin in pins.folders)
    assert theirs.stdout.strip() == str(ours), theirs.stderr
    assert pins.kernel_map
