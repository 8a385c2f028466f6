import ctypes
import gc
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from artifact_loader import ArtifactError, IntegrityError, StoreUnavailable
from artifact_loader.cli.main import artifact_sync
from artifact_loader.flashinfer import CubinLoader, get_artifact, setup_cubin_loader
from kernel_meta.errors import InputError
from tests.support import foreign, server
from tests.support.foreign import sha256

FIRST = f"{foreign.FMHA}/fmhaSm100fKernel_BF16H64Q8.cubin"
SECOND = f"{foreign.FMHA}/fmhaSm100fKernel_BF16H64Q16.cubin"


@pytest.fixture
def ask(release):
    """The arguments with which FlashInfer asks for a file."""
    return lambda path: (path.replace("trtllm-gen/", "trtllm-gen//"), sha256(release.files[path]))


@pytest.fixture
def repository(mirror, monkeypatch):
    monkeypatch.setenv("FLASHINFER_CUBINS_REPOSITORY", f"{mirror.url}/")
    return mirror


@pytest.fixture(scope="module")
def module_path(tmp_path_factory):
    library = tmp_path_factory.mktemp("native") / "module.so"
    source = Path(__file__).with_name("native_module.cpp")
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


@pytest.fixture
def native_fetch(module_path):
    def fetch(*words):
        out = ctypes.create_string_buffer(1 << 16)
        words = [word.encode() if isinstance(word, str) else word for word in words]
        size = ctypes.CDLL(module_path).fetch(*words, out)
        return out.raw[:size]

    return fetch


def test_a_file_is_downloaded_once(release, repository, ask, monkeypatch):
    assert get_artifact(*ask(FIRST)) == release.files[FIRST]
    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
    assert get_artifact(*ask(FIRST)) == release.files[FIRST]
    with pytest.raises(StoreUnavailable, match="FLASHINFER_NO_DOWNLOAD is set"):
        get_artifact(*ask(SECOND))
    assert repository.requests == [f"/{FIRST}"]
    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "0")
    assert get_artifact(*ask(SECOND)) == release.files[SECOND]


def test_the_repository_may_be_a_folder(release, ask, monkeypatch):
    monkeypatch.setenv("FLASHINFER_CUBINS_REPOSITORY", str(release.tree))
    assert get_artifact(*ask(FIRST)) == release.files[FIRST]


def test_the_folder_is_read_first_and_mended(release, repository, ask, tmp_path, monkeypatch):
    folder = foreign.write_tree(
        tmp_path / "cubins", {FIRST: release.files[FIRST], SECOND: b"other"}
    )
    monkeypatch.setenv("FLASHINFER_CUBIN_DIR", str(folder))
    monkeypatch.setenv("FLASHINFER_CUBIN_CHECKSUM_DISABLED", "1")
    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
    assert get_artifact(*ask(FIRST)) == release.files[FIRST]
    with pytest.raises(IntegrityError, match=f"{folder}.*corrupt"):
        get_artifact(*ask(SECOND))
    monkeypatch.delenv("FLASHINFER_NO_DOWNLOAD")
    assert get_artifact(*ask(SECOND)) == (folder / SECOND).read_bytes() == release.files[SECOND]
    assert repository.requests == [f"/{SECOND}"]


def test_an_unwritable_folder_is_no_error(release, repository, ask, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLASHINFER_CUBIN_DIR", str(tmp_path / "file/cubins"))
    assert get_artifact(*ask(FIRST)) == release.files[FIRST]


def test_a_manifest_comes_before_the_repository(published, repository, ask):
    loader = CubinLoader(published.manifest)
    assert loader.get_artifact(*ask(FIRST)) == published.files[FIRST]
    assert repository.requests == []
    foreign.write_tree(published.tree, {f"{foreign.CUTE_DSL}/gone.so": b"another"})
    assert loader.get_artifact(f"{foreign.CUTE_DSL}/gone.so", sha256(b"another")) == b"another"


def test_with_no_source_no_host_is_assumed(ask):
    with pytest.raises(StoreUnavailable, match="Set FLASHINFER_CUBINS_REPOSITORY"):
        get_artifact(*ask(FIRST))


@pytest.mark.parametrize(("name", "digest"), [("../up", "0" * 64), ("/up", "0" * 64), (FIRST, "")])
def test_a_bad_request_is_refused_unasked(repository, name, digest):
    with pytest.raises(InputError):
        get_artifact(name, digest)
    assert repository.requests == []


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(server.status(404), "HTTP 404"), (server.altered, "sha256 is"), (server.html_page, "HTML")],
)
def test_native_code_never_gets_the_previous_cubin(
    release, repository, ask, module_path, native_fetch, caplog, answer, cause
):
    setup_cubin_loader(module_path)
    gc.collect()
    assert native_fetch(*ask(FIRST)) == release.files[FIRST]
    repository.fail(SECOND, answer)
    assert native_fetch(*ask(SECOND)) == b""
    assert cause in caplog.text
    with pytest.raises(ArtifactError, match=cause):
        get_artifact(*ask(SECOND))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", [None, b"\xff"])
def test_nor_after_an_error_that_we_did_not_expect(published, ask, module_path, native_fetch, name):
    CubinLoader(published.manifest).setup_cubin_loader(module_path)
    assert native_fetch(*ask(FIRST)) == published.files[FIRST]
    assert native_fetch(name, "0" * 64) == b""


def test_each_thread_gets_its_own_cubin(published, ask, module_path, native_fetch):
    CubinLoader(published.manifest).setup_cubin_loader(module_path)
    paths = [FIRST, SECOND] * 100
    with ThreadPoolExecutor(8) as pool:
        fetched = list(pool.map(lambda path: native_fetch(*ask(path)), paths))
    assert fetched == [published.files[path] for path in paths]


def test_another_library_is_refused():
    with pytest.raises(ArtifactError, match="is not a FlashInfer module"):
        setup_cubin_loader("libm.so.6")


def test_the_function_finds_what_pull_fetched(published, ask):
    assert artifact_sync(["pull", "-m", str(published.manifest), "--arch", "sm_100"]) == 0
    shutil.rmtree(published.store)
    assert get_artifact(*ask(FIRST)) == published.files[FIRST]


def test_the_function_uses_the_manifests_of_the_variable(published, ask, monkeypatch):
    monkeypatch.setenv("ARTIFACT_LOADER_MANIFESTS", str(published.manifest))
    assert get_artifact(*ask(FIRST)) == published.files[FIRST]
