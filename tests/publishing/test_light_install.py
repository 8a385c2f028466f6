"""What works, and what is said, without the `publish` extra."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch
import triton

from artifact_loader import LaunchError, demo
from artifact_loader.build.family import build_family
from artifact_loader.build.spec import read_spec
from kernel_meta.errors import InputError
from tests.support import stand_in

ROOT = Path(__file__).parents[2]


@pytest.fixture
def no_nvrtc(monkeypatch):
    def absent():
        raise RuntimeError("libnvrtc.so.13: cannot open shared object file")

    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", absent)


def test_a_plain_install_asks_for_no_compiler_and_no_particular_numpy():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [need for need in needs if re.match("nvidia|numpy.|cuda-.*<|cuda-path", need)] == []


def test_compiling_names_the_extra(no_nvrtc):
    with pytest.raises(InputError, match="`publish` extra"):
        build_family(read_spec(demo.STARTER))


def test_the_demo_reaches_the_driver_with_ptx_that_assembles(no_nvrtc, tmp_path):
    with stand_in.machine("sm_90") as gpu:
        with pytest.raises(LaunchError, match="differs from the float64 reference"):
            list(demo.run_demo(tmp_path, use_torch=False))
        (launch,) = gpu.take()
    assert (launch.symbol, launch.block) == ("add_rmsnorm", [32, 1, 1])
    ptxas = triton.knobs.nvidia.ptxas.path
    subprocess.run([ptxas, "-arch=sm_90", "add_rmsnorm.ptx"], cwd=tmp_path, check=True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_demo_launches_with_no_compiler(no_nvrtc, tmp_path):
    steps = {step.name: step.facts for step in demo.run_demo(tmp_path, use_torch=False)}
    assert steps["fetch"]["arch"] == "compute_70"
    assert steps["launch"]["relative_error"] < 1e-3
