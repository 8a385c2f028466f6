"""A published family, from an empty cache over HTTP to the stand-in driver."""

import copy
import os
import subprocess
import sys

import pytest

from artifact_loader import Registry
from artifact_loader.demo import run_demo
from kernel_meta.errors import IntegrityError, KernelNotFound, LaunchError, StoreUnavailable
from tests.support import stand_in
from tests.support.launching import served_starter
from tests.support.server import altered, html_page, status


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("builds")


@pytest.fixture(autouse=True)
def build_once(cache_folder, shared_cache, monkeypatch):
    monkeypatch.setenv("ARTIFACT_LOADER_CACHE", str(shared_cache))


def arguments(gpu, hidden=4096):
    return [gpu.tensor(shape, "bf16") for shape in [(7, hidden), (7, hidden), (hidden,)]]


def test_the_first_call_fetches_and_later_ones_do_not(gpu, tmp_path):
    with served_starter(tmp_path) as (family, store):
        given = arguments(gpu)
        store.fail("blocks", altered)
        with pytest.raises(IntegrityError):
            family(*given)
        assert gpu.count("cuLibraryLoadData") == 0
        store.fault = lambda path: None
        out = family(*given)
        requests = store.count()
        copy.deepcopy([family])[0](*given, out=out)
        family.resolve(dtype="bf16", hidden=4096).load()(*given, out=out)
        with pytest.raises(KernelNotFound, match="hidden"):
            family(*arguments(gpu, hidden=96))
        assert store.count() == requests and gpu.count("cuLibraryLoadData") == 1
    first, *others = gpu.take()
    assert (first.symbol, first.grid) == ("add_rmsnorm", [7, 1, 1]) and others == [first, first]
    assert first.params[:4] == list(map(stand_in.pointer, [*given, out]))


@pytest.mark.parametrize(
    ("answer", "error"),
    [(status(404), StoreUnavailable), (altered, IntegrityError), (html_page, IntegrityError)],
)
def test_after_one_kernel_a_failed_fetch_of_another_reaches_no_driver(tmp_path, answer, error):
    with stand_in.machine("sm_90", "sm_80") as gpu, served_starter(tmp_path) as (family, store):
        family(*arguments(gpu))
        assert len(gpu.take()) == 1
        store.fail("blocks", answer)
        # Another GPU's kernel, since near-copies for one target arrive in one block.
        with pytest.raises(error):
            family(*(gpu.tensor(x.shape, "bf16", device=1) for x in arguments(gpu)))
        assert gpu.take() == [] and gpu.count("cuLibraryLoadData") == 1


def test_a_new_process_launches_offline_from_a_warm_cache(tmp_path):
    with served_starter(tmp_path) as (family, store):
        family.resolve(arch="sm_90", dtype="bf16", hidden=4096).read()
    program = """
import socket, sys
socket.socket.connect = None
from artifact_loader import Registry
from tests.support import stand_in
with stand_in.machine("sm_90") as gpu:
    Registry(sys.argv[1])["add_rmsnorm"](*(gpu.tensor((4096,), "bf16") for _ in range(3)))
    print(*(launch.symbol for launch in gpu.take()))"""
    settings = {"CACHE": family.fetcher.cache.location, "STORES": store.url, "OFFLINE": "1"}
    environment = os.environ | {f"ARTIFACT_LOADER_{k}": v for k, v in settings.items()}
    command = [sys.executable, "-c", program, tmp_path / "manifest.toml"]
    assert subprocess.check_output(command, env=environment, cwd=stand_in.ROOT) == b"add_rmsnorm\n"


def test_preload_leaves_a_call_nothing_to_do(gpu, tmp_path):
    with served_starter(tmp_path) as (family, _):
        entries = family.preload(dtype="bf16")
    loads = gpu.count("cuFuncLoad")
    family(*arguments(gpu))
    assert gpu.count("cuFuncLoad") == loads == len(entries) > 1
    assert family.torch_op() is Registry(tmp_path / "manifest.toml")["add_rmsnorm"].torch_op()


def test_preload_reaches_each_gpu_that_it_is_called_on(tmp_path):
    with stand_in.machine("sm_90", "sm_90") as gpu, served_starter(tmp_path) as (family, _):
        entries = family.preload(dtype="bf16")
        with gpu.new_context(device=1):
            family.preload(dtype="bf16")
        assert gpu.count("cuFuncLoad") == 2 * gpu.count("cuLibraryLoadData") == 2 * len(entries)


def test_the_demo_notices_that_no_kernel_ran(gpu, tmp_path):
    with pytest.raises(LaunchError, match="differs from the float64 reference"):
        list(run_demo(tmp_path, use_torch=False))
    assert [launch.symbol for launch in gpu.take()] == ["add_rmsnorm"]
