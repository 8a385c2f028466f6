"""A cached graph is used only where it acts as the plain launch would."""

import struct
import subprocess
from pathlib import Path

import pytest

from tests.support import stand_in
from tests.support.launching import SmallFamily, compiled

TEXT = """
call.args = [{ name = "x", dtype = "int32", shape = [] }]
launch.kernels = [{ symbol = "%s", grid = 1, block = 1, params = ["x"] }]
"""
SOURCE = b"""
__device__ __noinline__ void release() { asm volatile("griddepcontrol.launch_dependents;"); }
extern "C" __global__ void calls(int* x) { release(); *x = 1; }
extern "C" __global__ void maybe(int* x) {
  if (*x) asm volatile("griddepcontrol.launch_dependents;");
}
extern "C" __global__ void waits(int* x) { asm volatile("griddepcontrol.wait;"); *x = 1; }
"""
WINDOW, DOMAIN_MAP, DOMAIN = 1, 9, 10


@pytest.fixture
def from_graph(gpu):
    """Whether any of 50 calls on a stream is launched as a graph."""
    call, x = SmallFamily(TEXT % "k").call, gpu.tensor((), "int32")

    def run(stream, calls=50):
        for _ in range(calls):
            call(x, stream=stream)
        return any(launch.from_graph for launch in gpu.take())

    return run


@pytest.mark.parametrize(
    ("attribute", "value"),
    [(WINDOW, struct.pack("QQ", 0x1000, 64)), (DOMAIN, b"\1"), (DOMAIN_MAP, b"\2\1")],
)
def test_a_streams_attributes_count_from_the_next_call(gpu, from_graph, attribute, value):
    assert from_graph(0x1000)
    gpu.set_stream_attribute(0x1000, attribute, value)
    assert not from_graph(0x1000)
    gpu.set_stream_attribute(0x1000, attribute, b"")
    assert from_graph(0x1000, calls=1)


@pytest.mark.parametrize("function", ["cuStreamGetAttribute", "cuStreamGetId"])
def test_a_stream_that_cannot_be_inspected_gets_no_graph(gpu, from_graph, function):
    gpu.fail(function, 1)
    assert not from_graph(0x1000)


def test_a_reused_handle_does_not_inherit_the_graph(gpu, from_graph):
    assert from_graph(0x1000)
    gpu.reuse_handle(0x1000, own_context=True)
    assert not from_graph(0x1000)
    gpu.reuse_handle(0x1000)
    assert not from_graph(0x1000, calls=5) and from_graph(0x1000)


def test_another_context_gets_no_graph(gpu, from_graph):
    assert from_graph(0)
    assert from_graph(0x1000)
    with gpu.new_context():
        assert not from_graph(0) and not from_graph(0x1000)


@pytest.mark.parametrize(
    ("stream", "unasked"),
    [(0, "cuStreamIsCapturing"), (0, "cuStreamGetId"), (1, "cuStreamGetId")],
)
def test_a_relaunch_asks_only_what_can_have_changed(gpu, from_graph, stream, unasked):
    assert from_graph(stream)
    gpu.fail(unasked, 1)
    assert from_graph(stream, calls=1)


def uses_graphs(image, symbol, arch):
    with stand_in.machine(arch) as gpu:
        call, x = SmallFamily(TEXT % symbol, image=image, arch=arch).call, gpu.tensor((), "int32")
        for _ in range(50):
            call(x)
        return gpu.take()[-1].from_graph


@pytest.mark.parametrize("arch", ["sm_90", "sm_100", "sm_121"])
def test_a_kernel_that_releases_the_next_early_is_launched_plainly(arch):
    image = compiled(SOURCE, arch)
    found = [uses_graphs(image, symbol, arch) for symbol in ("calls", "maybe", "waits")]
    assert found == [False, False, True]


def test_so_is_one_that_calls_a_separate_function_that_does():
    assert not uses_graphs(compiled(SOURCE, "sm_90", b"-G"), "calls", "sm_90")


def test_so_is_ptx_that_does(gpu):
    image = stand_in.ptx("k", [8]).replace(b"{}", b"{ griddepcontrol.launch_dependents; }")
    call, x = SmallFamily(TEXT % "k", image=image).call, gpu.tensor((), "int32")
    for _ in range(50):
        call(x)
    assert not gpu.take()[-1].from_graph


def test_a_damaged_image_is_searched_within_its_bounds(tmp_path):
    host = Path(__file__).with_name("damaged_images.cpp")
    sanitize = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    stand_in.compile_cpp(*sanitize, "-D_GLIBCXX_ASSERTIONS", host, "-o", tmp_path / "host")
    image = compiled(SOURCE, "sm_90")
    done = subprocess.run([tmp_path / "host"], input=image, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert 0 < int(done.stdout) < 3000
