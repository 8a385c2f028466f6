"""Devices, contexts, the driver's errors, and kernels that take raw bytes."""

import os
import struct
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from artifact_loader import runtime
from kernel_meta.arch import Device
from kernel_meta.errors import IntegrityError, KernelNotFound, LaunchError
from kernel_meta.model import Kernel, Row
from tests.support import stand_in
from tests.support.tables import make_row, make_table


def load_raw(sizes=(8, 4), declared=None, arch="sm_90", symbol="raw", image=None, **facts):
    image = image or stand_in.ptx("raw", sizes, threads=128)
    row = Row(arch, {}, (Kernel(symbol, "0" * 64, params=declared, **facts),))
    return runtime.load_kernel(make_table([make_row()]), row, lambda _: image)


def test_devices(gpu):
    assert runtime.devices() == [Device("sm_90", 13000), Device("sm_80", 13000)]
    assert runtime.current_device().arch == "sm_90"
    with gpu.new_context(device=1):
        assert runtime.current_device().arch == "sm_80"


def test_no_gpu_is_a_clear_error():
    with stand_in.machine(), pytest.raises(LaunchError, match="NVIDIA driver sees none"):
        runtime.current_device()


def test_importing_opens_no_driver_and_no_framework():
    code = """
import sys, artifact_loader.runtime
maps = open("/proc/self/maps").read()
assert "libcuda" not in maps and "libamdhip" not in maps
assert not {"torch", "numpy", "cuda.bindings"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=stand_in.ROOT)


def test_the_wrong_architecture_or_an_old_driver_fails_before_any_read(make_norm):
    with stand_in.machine("sm_100", driver=12080) as gpu:
        family = make_norm(arch="sm_90a")
        with pytest.raises(KernelNotFound, match="built for sm_90a, but the GPU is sm_100"):
            family.load(family.rows[0])
        newer = make_norm(min_driver=13000)
        with pytest.raises(KernelNotFound, match=r"CUDA 13\.0, but this one is for CUDA 12\.8"):
            newer.load(newer.rows[0])
        assert not (family.reads or newer.reads or gpu.count("cuLibraryLoadData"))


def test_a_loaded_kernel_refuses_a_gpu_that_cannot_run_it(gpu, make_norm):
    family = make_norm(arch="sm_90a")
    with pytest.raises(KernelNotFound, match="the GPU is sm_80"):
        family.load(family.rows[0])(gpu.tensor((3, 64), "fp16", 1), gpu.tensor((64,), "fp16", 1))


def test_each_gpu_and_context_gets_its_own_handles_from_one_read(gpu, norm, inputs):
    other = gpu.tensor((3, 64), "fp16", device=1), gpu.tensor((64,), "fp16", device=1)
    norm.call(*other)
    norm.call(*inputs)
    with gpu.new_context():
        norm.call(*inputs)
        norm.call(*other)
        assert runtime.current_device().arch == "sm_90"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(norm.call, *inputs).result()
    launches = gpu.take()
    contexts = [launch.context for launch in launches]
    assert [launch.device for launch in launches] == [1, 0, 0, 1, 0]
    assert [contexts.index(context) for context in contexts] == [0, 1, 2, 0, 1]
    assert [device.arch for device, _ in norm.requests] == ["sm_80", "sm_90"]
    assert len(norm.reads) == gpu.count("cuLibraryLoadData") == 1


def test_loading_puts_the_code_on_the_device(gpu, norm):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(norm.load, norm.rows * 4))
    assert gpu.count("cuLibraryLoadData") == 4 and gpu.count("cuFuncLoad") == 16


def test_the_first_call_works_inside_a_capture(gpu, norm, inputs):
    with gpu.capturing(0x1000):
        norm.call(*inputs, stream=0x1000)
    assert [launch.stream for launch in gpu.take()] == [0x1000]


def test_warm_calls_run_no_python_and_load_nothing(gpu, norm):
    import torch

    x, weight = (stand_in.on_gpu(torch.zeros(shape).half()) for shape in [(3, 64), (64,)])
    norm.call(x, weight, out=x)
    slow = ["cuKernelGetFunction", "cuFuncSetAttribute", "cuDeviceGetAttribute"]
    before, frames = list(map(gpu.count, slow)), []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
    for _ in range(10_000):
        norm.call(x, weight, 0.1, out=x, dtype=None)
    sys.setprofile(None)
    assert frames == [] and list(map(gpu.count, slow)) == before


def test_a_failed_read_never_launches_the_previous_kernel(gpu, norm, inputs):
    norm.call(*inputs)
    gpu.take()

    def refuse(sha256):
        raise IntegrityError(sha256)

    with pytest.raises(IntegrityError):
        runtime.load_kernel(norm.table, norm.rows[1], refuse)
    assert gpu.take() == [] and gpu.count("cuLibraryLoadData") == 1
    norm.call(*inputs, tile=4)
    assert gpu.take()[0].symbol == "k0_1"


@pytest.mark.parametrize(
    ("function", "code", "message"),
    [
        ("cuLibraryLoadData", 222, r"cannot load k0_0 .*UNSUPPORTED_PTX_VERSION \(222\)"),
        ("cuKernelGetFunction", 209, "NO_BINARY_FOR_GPU"),
        ("cuLaunchKernelEx", 701, r"op: cannot launch k0_0: .*\(701\)"),
    ],
)
def test_a_driver_error_is_raised_and_the_next_call_works(
    gpu, norm, inputs, function, code, message
):
    gpu.fail(function, code)
    with pytest.raises(LaunchError, match=message):
        norm.call(*inputs)
    gpu.fail(function, 0)
    norm.call(*inputs)
    assert len(gpu.take()) == 1


def test_a_fork_after_use_gets_a_clear_error(norm, inputs):
    norm.call(*inputs)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        explained = 0
        try:
            for attempt in (lambda: norm.call(*inputs), runtime.current_device):
                try:
                    attempt()
                except LaunchError as error:
                    explained += "spawn" in str(error)
        finally:
            os._exit(explained)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_raw_parameters_one_by_one_or_as_one_buffer(gpu):
    kernel = load_raw(threads=128, shared_bytes=100_000, cluster=(2, 1, 1))
    params = [struct.pack("Q", 5), struct.pack("i", -1)]
    kernel(*params, grid=(4, 3))
    kernel(
        bytearray(b"".join(params)), grid=4, block=[8, 2], shared_bytes=0, cluster=4, stream=0x1000
    )
    kernel(*params, grid=0)
    first, second = gpu.take()
    assert first.params == second.params == params
    assert (first.grid, first.block, first.cluster) == ([4, 3, 1], [128, 1, 1], [2, 1, 1])
    assert (first.shared_bytes, second.shared_bytes, second.stream) == (100_000, 0, 0x1000)
    assert (second.block, second.cluster) == ([8, 2, 1], [4, 1, 1])


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ([bytes(8)], {"grid": 1}, r"takes parameters of \[8, 4\] bytes, but was given \[8\]"),
        ([bytes(4), bytes(8)], {"grid": 1}, r"was given \[4, 8\]"),
        ([bytes(8), 4], {"grid": 1}, "parameter 1 of raw must be bytes"),
        ([bytes(12)], {}, "no launch description"),
        ([bytes(12)], {"grid": (1, 1, 1, 1)}, "grid takes 1 to 3 sizes"),
        ([bytes(12)], {"grid": 1.5}, "grid must hold integers"),
        ([bytes(12)], {"grid": 1, "block": 256}, r"block\[0\] is 256, outside 1 to 128"),
    ],
)
def test_a_bad_raw_launch_is_refused(gpu, params, options, message):
    with pytest.raises(LaunchError, match=message):
        load_raw(threads=128)(*params, **options)
    assert gpu.take() == []


def test_the_driver_has_the_last_word_on_a_binary(gpu):
    with pytest.raises(LaunchError, match="INVALID_IMAGE"):
        load_raw(image=b"<html>")
    with pytest.raises(
        LaunchError, match=r"takes parameters of \[8, 4\] bytes, but its entry declares \[8\]"
    ):
        load_raw(declared=(8,))
    with pytest.raises(LaunchError, match=r"cannot load other .*NOT_FOUND"):
        load_raw(symbol="other")


def test_a_family_with_no_signature_says_how_to_launch_it():
    with pytest.raises(LaunchError, match="pass it the bytes of its parameters"):
        runtime.dispatcher(make_table([make_row()]), None)


@pytest.mark.parametrize(
    ("arch", "chip", "name"),
    [
        ("gfx942", 0x74A2, "gfx942-mi308"),
        ("gfx942", 0x74A1, "gfx942-mi300"),
        ("gfx942", 0, "gfx942"),
        ("gfx950", 0x75A0, "gfx950"),
    ],
)
def test_amd_devices(arch, chip, name):
    with stand_in.machine(arch, amd_chip=chip):
        assert runtime.devices() == [runtime.current_device()] == [Device(name, None)]


def test_hip_is_chosen_from_the_tensors_device(make_norm):
    with stand_in.machine("gfx942", "gfx942", "sm_90") as gpu:
        family = make_norm(arch="gfx942")
        with gpu.capturing(0x1000):
            for device in (0, 1, 0):
                x, weight = gpu.tensor((3, 64), "fp16", device), gpu.tensor((64,), "fp16", device)
                out = family.call(x, weight, stream=0x1000)
        launches = gpu.take()
        assert [(one.device, one.stream) for one in launches] == [(0, 4096), (1, 4096), (0, 4096)]
        assert launches[-1].params[:3] == list(map(stand_in.pointer, (x, weight, out)))
        assert (launches[-1].grid, launches[-1].block) == ([3, 1, 1], [32, 1, 1])
        assert (gpu.count("hipModuleLoadData"), gpu.count("cuLibraryLoadData")) == (2, 0)
        nvidia = make_norm()
        with pytest.raises(LaunchError, match="another maker's GPU"):
            nvidia.load(nvidia.rows[0])(x, weight)


def test_raw_launches_and_errors_on_hip():
    with stand_in.machine("gfx950") as gpu:
        kernel = load_raw(declared=(8, 4), arch="gfx950", threads=64)
        kernel(bytes(range(12)), grid=2, shared_bytes=65536, cooperative=True)
        (launch,) = gpu.take()
        assert (launch.params[1], launch.shared_bytes, launch.cooperative) == (
            b"\x08\x09\x0a\x0b",
            65536,
            1,
        )
        with pytest.raises(LaunchError, match="no clusters"):
            kernel(bytes(12), grid=2, cluster=2)
        gpu.fail("hipModuleLaunchKernel", 719)
        with pytest.raises(LaunchError, match=r"cannot launch raw: .*\(719\)"):
            kernel(bytes(12), grid=2)
        with pytest.raises(KernelNotFound, match="built for sm_90, but the GPU is gfx950"):
            load_raw()


def test_a_kernel_that_needs_clusters_is_refused_on_amd_before_it_is_loaded():
    with stand_in.machine("gfx1250") as gpu:
        with pytest.raises(LaunchError, match=r"clusters of \[4, 1, 1\].*no clusters on AMD"):
            load_raw(declared=(8, 4), arch="gfx1250", cluster=(4, 1, 1))
        assert gpu.count("hipModuleLoadData") == 0
        load_raw(declared=(8, 4), arch="gfx1250", threads=64, cluster=(1, 1, 1))(bytes(12), grid=2)
        assert len(gpu.take()) == 1
