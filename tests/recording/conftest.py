"""Each test runs real programs, with real Triton, on the stand-in driver."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
NEWEST_TRITON = os.environ.get("ARTIFACT_LOADER_TEST_NEWEST_TRITON")
EVERYTHING = ("rows()", "tuned()", "tuned(4096, bias)", "others()")
META = "import sys; from artifact_loader.cli.main import kernel_meta; sys.exit(kernel_meta())"


class Project:
    """A copy of the toy library, with its own manifest and store."""

    def __init__(self, folder, shared, triton="3.6"):
        self.folder, self.manifest = folder, folder / "kernels.toml"
        newest = [NEWEST_TRITON] if triton == "3.9" else []
        path = filter(None, [os.environ.get("PYTHONPATH")])
        self.environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith("ARTIFACT_LOADER_")},
            "PYTHONPATH": os.pathsep.join(map(str, [HERE / "site", ROOT, *newest, *path])),
            "TRITON_CACHE_DIR": str(shared / f"triton-cache-{triton}"),
            "ARTIFACT_LOADER_CACHE": str(folder / "cache"),
        }

    def command(self, *words, status=0, **variables):
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        done = subprocess.run(
            list(map(str, words)), cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def meta(self, *words, **more):
        return self.command(sys.executable, "-c", META, *words, **more)

    def run(self, *steps, **variables):
        return _report(self.command(sys.executable, "program.py", *steps, **variables))

    def serve(self, *steps, on_miss="error", **variables):
        """With the policy `error`, no compiler can run and Triton's cache cannot be made."""
        if on_miss == "error":
            variables |= {"CC": "/bin/false", "TRITON_CACHE_DIR": self.folder / "program.py/cache"}
        variables.setdefault("ARTIFACT_LOADER_MANIFESTS", self.manifest)
        return self.run(*steps, ARTIFACT_LOADER_ON_MISS=on_miss, **variables)

    def record(self, *steps, options=(), **more):
        command = ["--", sys.executable, "program.py", *steps] if steps else []
        done = self.meta(
            "record", "--store", "store", "-m", self.manifest, *options, *command, **more
        )
        return _report(done) if steps and not done.returncode else done

    def entries(self, **request):
        from artifact_loader import Registry

        return Registry(self.manifest)["triton.toy"].select(**request)

    def edit(self, name, old, new):
        path = self.folder / "toy" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)


def _report(done):
    report = json.loads(done.stdout.partition("\n")[0])
    return SimpleNamespace(
        launches=[step["launches"] for step in report["steps"]],
        results=[step["result"] for step in report["steps"]],
        benchmarks=report["benchmarks"],
        compiled=report["compiled"],
        stderr=done.stderr,
    )


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder that all workers of one run see."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture
def triton_version():
    return "3.6"


@pytest.fixture
def empty(tmp_path, shared, triton_version):
    if triton_version == "3.9" and not NEWEST_TRITON:
        pytest.skip("ARTIFACT_LOADER_TEST_NEWEST_TRITON names no folder with Triton 3.9")
    shutil.copytree(HERE / "library", tmp_path / "project")
    return Project(tmp_path / "project", shared, triton_version)


@pytest.fixture
def project(empty, shared, triton_version):
    """It has EVERYTHING recorded, which was done once, in another folder."""
    first = Project(shared / f"recorded-{triton_version}", shared, triton_version)
    with FileLock(f"{first.folder}.lock"):
        if not first.manifest.exists():
            shutil.copytree(HERE / "library", first.folder, dirs_exist_ok=True)
            first.record(*EVERYTHING)
    shutil.copytree(first.folder / "store", empty.folder / "store")
    shutil.copy(first.manifest, empty.manifest)
    return empty
