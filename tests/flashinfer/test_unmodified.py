"""FlashInfer's own JIT and loader, from its wheels, are recorded and served. No nvcc is needed.

Only the packages' `__init__.py` files and torch are stand-ins, since they take seconds to import.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from artifact_loader import Registry
from artifact_loader.cli.main import artifact_sync, kernel_meta
from artifact_loader.store.usage import record_miss
from tests.support import foreign
from tests.support.foreign import FMHA, sha256
from tests.support.server import serve

HERE = Path(__file__).parent
WHEELS = {
    "0.6.13": os.environ.get("ARTIFACT_LOADER_TEST_FLASHINFER_WHEEL"),
    "newest": os.environ.get("ARTIFACT_LOADER_TEST_NEWEST_FLASHINFER_WHEEL"),
}
TAKEN = r"flashinfer/(jit/\w+|version|_build_meta|compilation_context|artifacts)\.py"
PACKAGE = """
import sys
from types import SimpleNamespace as Names
from .version import __version__
sys.modules["torch"] = None
import tvm_ffi
torch = sys.modules["torch"] = type(sys)("torch")
torch._C, torch.version = Names(_GLIBCXX_USE_CXX11_ABI=True), Names(cuda="13.0")
torch.__getattr__ = str
"""
STAND_INS = {
    "site/flashinfer/__init__.py": PACKAGE,
    "site/flashinfer/jit/__init__.py": "",
    "site/flashinfer/data/include/flashinfer/factor.h": "#define FACTOR 4\n",
    "own/term.h": "#define TERM 2\n",
    "cuda/lib64/libcuda.so": "/* An empty linker script. */",
    "cuda/lib64/libcudart.so": "/* An empty linker script. */",
}
META = "import sys; from artifact_loader.cli.main import kernel_meta; sys.exit(kernel_meta())"
CUBIN, OTHER = (f"{FMHA}/fmhaSm100fKernel_BF16H64Q{rows}.cubin" for rows in (8, 16))


class Install:
    """FlashInfer, its caches and a program's own header, all in one folder."""

    def __init__(self, folder):
        self.folder, self.manifest = folder, folder / "kernels.toml"
        self.target = ["--store", str(folder / "store"), "-m", str(self.manifest)]

    def command(self, *words, status=0, **variables):
        path = [self.folder / "site", HERE.parent / "recording/site", HERE.parents[1]]
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "ARTIFACT_LOADER_CACHE": self.folder / "cache",
            "CUDA_HOME": self.folder / "cuda",
            "FLASHINFER_WORKSPACE_BASE": self.folder / "workspace",
            "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
            "FLASHINFER_NO_DOWNLOAD": "1",
            "FLASHINFER_CUBINS_REPOSITORY": self.folder / "no-repository",
            **variables,
        }
        done = subprocess.run(
            [sys.executable, *map(str, words)],
            cwd=self.folder,
            env={name: str(value) for name, value in environment.items()},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def record(self, statements, **variables):
        program = [sys.executable, HERE / "jit_program.py", statements]
        return self.command("-c", META, "record", *self.target, "--", *program, **variables)

    def serve(self, statements="answer()", on_miss="error", **variables):
        """With the policy `error`, no compiler or ninja can be found."""
        variables.setdefault("ARTIFACT_LOADER_MANIFESTS", self.manifest)
        variables |= {"PATH": self.folder} if on_miss == "error" else {}
        program = HERE / "jit_program.py", statements
        return self.command(*program, ARTIFACT_LOADER_ON_MISS=on_miss, **variables)

    def miss(self, statements="answer()", **variables):
        last = self.serve(statements, status=1, **variables).stderr.splitlines()[-1]
        assert "KernelNotFound" in last
        return last

    def edit(self, name, old, new):
        path = self.folder / name
        path.write_text(re.sub(old, new, path.read_text()))


@pytest.fixture(scope="module", params=WHEELS)
def first(request, tmp_path_factory):
    if not WHEELS[request.param]:
        pytest.skip("no ARTIFACT_LOADER_TEST_ variable names this wheel of flashinfer-python")
    install = Install(tmp_path_factory.mktemp("first"))
    with zipfile.ZipFile(WHEELS[request.param]) as wheel:
        wheel.extractall(install.folder / "site", filter(re.compile(TAKEN).match, wheel.namelist()))
    foreign.write_tree(install.folder, {name: text.encode() for name, text in STAND_INS.items()})
    assert install.record("answer()").stdout.startswith("42\n")
    return install


@pytest.fixture
def install(first, tmp_path):
    """It lies elsewhere than the recorded one, and has empty caches."""
    left_out = shutil.ignore_patterns("workspace", "cache")
    return Install(Path(shutil.copytree(first.folder, tmp_path / "moved", ignore=left_out)))


def test_a_module_is_served_lazily_wherever_flashinfer_lies(install):
    install.record("answer(); core.build_jit_specs([spec('other', 20)])")
    shutil.rmtree(install.folder / "cache")
    with serve(install.folder / "store") as server:
        variables = {"ARTIFACT_LOADER_STORES": server.url, "FLASHINFER_NVCC_THREADS": 8}
        statements = "core.build_jit_specs([spec('other', 20)]); answer('other', 20)"
        assert install.serve(statements, **variables).stdout == "82\n"
        assert server.count("blocks") == 1
        assert install.serve(**variables).stdout == "42\n"
        assert server.count("blocks") == 2


def test_a_filtered_bundle_serves_offline(install):
    bundle, filters = install.folder / "kernels.zip", ["--arch=sm_90", "--where=module=toy"]
    assert artifact_sync(["export", "-m", str(install.manifest), str(bundle), *filters]) == 0
    shutil.rmtree(install.folder / "store")
    assert (
        install.serve(ARTIFACT_LOADER_MANIFESTS=bundle, ARTIFACT_LOADER_OFFLINE=1).stdout == "42\n"
    )


def test_recording_again_moves_no_pin(install):
    assert "nothing new was recorded" in install.record("answer()").stdout


def test_whatever_changes_the_binary_is_a_miss(install):
    assert "c++:-DBASE=11 here, c++:-DBASE=10 recorded" in install.miss("answer(base=11)")
    assert "$generated/toy/config.h changed" in install.miss("answer(generated=1)")
    assert "-DX here" in install.miss(FLASHINFER_EXTRA_CUDAFLAGS="-DX")
    assert "built for sm_90a, not for sm_80" in install.miss(FLASHINFER_CUDA_ARCH_LIST="8.0")
    assert "no module has this name" in install.miss("core.build_jit_specs([spec('new')])")
    install.edit("own/term.h", "2", "3")
    install.edit("site/flashinfer/data/include/flashinfer/factor.h", "4", "5")
    assert re.search(r"own/term.h, \$flashinfer/data/include/.*/factor.h changed", install.miss())

    compiled = install.serve(on_miss="compile")
    assert compiled.stdout == "53\n"
    assert compiled.stderr.count("FlashInfer compiles toy, since") == 1


def test_builds_of_one_module_stand_side_by_side(install):
    install.record("answer(generated=1)", FLASHINFER_CUDA_ARCH_LIST="8.0 9.0a")
    assert install.serve("answer(); answer(generated=1); answer()").stdout == "42\n43\n42\n"


def test_a_store_that_fails_follows_the_policy(install):
    shutil.rmtree(install.folder / "store/v1/blocks")
    assert "StoreUnavailable" in install.serve(status=1).stderr
    assert install.serve(on_miss="compile").stdout == "42\n"


def test_an_unknown_version_is_left_alone(install):
    install.edit("site/flashinfer/_build_meta.py", r'__version__ = ".*"', '__version__ = "9.9"')
    done = install.serve("print(spec().is_aot, spec().write_ninja())")
    assert done.stdout == "False None\n"
    assert done.stderr.count("FlashInfer 9.9 is left alone") == 1


def test_install_works_after_the_import(install):
    statements = "import artifact_loader; artifact_loader.install('kernels.toml'); answer()"
    assert install.serve(statements, ARTIFACT_LOADER_MANIFESTS="").stdout == "42\n"


def test_check_and_doctor_compare_the_installed_flashinfer(install, monkeypatch, capsys):
    def verdicts():
        check = kernel_meta(["check", "-m", str(install.manifest)])
        said = capsys.readouterr().out
        doctor = artifact_sync(["doctor", "-m", str(install.manifest), "--json"])
        return check, said, doctor, json.loads(capsys.readouterr().out)["installed FlashInfer"]

    assert "FlashInfer is not installed" in verdicts()[1]
    monkeypatch.syspath_prepend(install.folder / "site")
    check, _, doctor, found = verdicts()
    assert (check, doctor, found) == (0, 0, {"flashinfer.modules": "matches"})
    install.edit("site/flashinfer/data/include/flashinfer/factor.h", "4", "5")
    check, said, doctor, found = verdicts()
    assert (check, doctor) == (1, 1)
    assert "factor.h changed" in said and "factor.h changed" in found["flashinfer.modules"]
    install.edit("site/flashinfer/_build_meta.py", r'__version__ = ".*"', '__version__ = "9.9"')
    assert "FlashInfer is 9.9, and the modules are of 0." in verdicts()[1]


def test_modules_are_imported_from_the_jit_cache_layout(first, install, tmp_path, capsys):
    (module,) = first.folder.glob("workspace/**/toy/toy.so")
    version = Registry(first.manifest)["flashinfer.modules"].entry(0)["flashinfer"]
    metadata = f"Name: flashinfer-jit-cache\nVersion: {version}+cu130\n"
    with zipfile.ZipFile(tmp_path / "cache.whl", "w") as wheel:
        wheel.write(module, "flashinfer_jit_cache/jit_cache/toy/toy.so")
        wheel.writestr("flashinfer_jit_cache-1.dist-info/METADATA", metadata)
    bare = str(foreign.write_tree(tmp_path / "bare", {"toy/toy.so": module.read_bytes()}))
    assert kernel_meta(["import", bare, *install.target]) != 0
    assert "does not say which FlashInfer" in capsys.readouterr().err

    named = [bare, "--provenance", f"version={version}"]
    for source in [str(tmp_path / "cache.whl")], [str(module.parents[1])], named:
        install.manifest.unlink()
        assert kernel_meta(["import", *source, *install.target]) == 0
        assert install.serve().stdout == "42\n"
    assert "a variable adds flags" in install.miss(FLASHINFER_JIT_DEBUG=1)
    install.command("-c", META, "check", "--deep", "-m", install.manifest)
    assert kernel_meta(["import", bare, "--provenance=version=0.5.0", *install.target]) == 0
    assert "it is of FlashInfer 0.5.0" in install.miss()


def test_a_module_that_flashinfer_ships_is_no_miss_and_is_recorded(first, install):
    (module,) = first.folder.glob("workspace/**/toy/toy.so")
    shipped = install.folder / "site/flashinfer/data/aot"
    foreign.write_tree(shipped, {"shipped/shipped.so": module.read_bytes()})
    assert install.serve("answer('shipped')").stdout == "42\n"
    install.record("answer('shipped')")
    shutil.rmtree(shipped)
    assert install.serve("answer('shipped')").stdout == "42\n"


def test_cubins_and_headers_come_from_imported_families(install, published):
    both = {"ARTIFACT_LOADER_MANIFESTS": f"{install.manifest},{published.manifest}"}
    files, header = published.files, f"{FMHA}/{foreign.FMHA_HEADER}"
    statements = f"""
get_artifact({header!r}, {sha256(files[header])!r})
listed = env.FLASHINFER_CUBIN_DIR / "{FMHA}/checksums.txt"
assert sys.modules["flashinfer.jit.cubin_loader"].download_file("", str(listed))
native_fetch({CUBIN!r}, {sha256(files[CUBIN])!r})
native_fetch({OTHER!r}, "0" * 64)
"""
    done = install.serve(statements, **both)
    assert done.stdout.split() == [files[CUBIN].hex(), "nothing"]
    assert f"no family has {OTHER}" in done.stderr
    taken = {name: files[name] for name in (header, CUBIN, f"{FMHA}/checksums.txt")}
    assert foreign.read_tree(install.folder / "workspace/.cache/flashinfer/cubins") == taken


def test_the_cubins_that_a_run_used_are_recorded(install, release):
    statements = f"print(get_artifact({CUBIN!r}, {sha256(release.files[CUBIN])!r}).hex())"
    assert "no family has" in install.miss(statements)
    found = install.serve(statements, "compile", FLASHINFER_CUBIN_DIR=release.tree).stdout
    install.record(statements, FLASHINFER_CUBIN_DIR=release.tree)
    assert install.serve(statements).stdout == found == f"{release.files[CUBIN].hex()}\n"
    files = Registry(install.manifest)["flashinfer.modules"].table.files
    assert set(files) == {CUBIN, f"{FMHA}/checksums.txt"}


def test_a_log_cannot_stand_in_for_a_run(install, capsys):
    record_miss(str(log := install.folder / "log"), json.dumps(["flashinfer", {"values": {}}]))
    assert kernel_meta(["record", *install.target, "--used", str(log)]) == 0
    assert "record its command again" in capsys.readouterr().err
