"""Families whose entry is a host module, from family.toml to the module's function."""

import sys

import numpy
import pytest

from artifact_loader import Registry
from artifact_loader.build.family import build_family
from artifact_loader.build.spec import read_spec
from artifact_loader.publish.publisher import publish
from artifact_loader.runtime import DeviceArray
from artifact_loader.runtime.modules import load_module
from kernel_meta.errors import InputError, KernelNotFound, LaunchError
from tests.support import stand_in

FAMILY = """
name = "op"
variants = [{ arch = "sm_90" }]
call.args = [
  { name = "x", dtype = "fp32", shape = ["*rows", "width"], strided = true },
  { name = "factor", type = "float", default = 2.0 },
  { name = "bias", dtype = "bf16", shape = ["width"], optional = true },
  { name = "out", dtype = "fp32", shape = ["*rows", "width"], output = true },
]
[launch.main]
workspaces = [{ name = "scratch", bytes = "3 * width", zeroed = true }]
[[launch.main.kernels]]
"""
SCALE = 'args = ["x", "out", { f64 = "factor" }]'


@pytest.fixture
def make(image, tmp_path):
    def make(kernel=SCALE, symbol="scale", binary=image):
        (tmp_path / "m.so").write_bytes(binary)
        build = f'build = {{ file = "m.so", symbol = "{symbol}" }}\n'
        (tmp_path / "family.toml").write_text(FAMILY + build + kernel)
        publish([build_family(read_spec(tmp_path))], tmp_path / "store", tmp_path / "m.toml")
        return Registry(tmp_path / "m.toml")["op"]

    return make


def recalled(family):
    return load_module(family.entry(0).row, family.read).recall().split("; ")


def test_a_call_allocates_and_computes_with_no_python_frame(gpu, make):
    import torch

    family, values = make(), torch.arange(48.0).reshape(2, 3, 8)[..., :5]
    x = stand_in.on_gpu(values)
    assert family(x, 0.5).tolist() == (values / 2).tolist()
    out, frames = stand_in.on_gpu(torch.empty(2, 3, 5)), []
    family.resolve().load()(x, out=out)
    assert out.tolist() == (values * 2).tolist()
    family(x, out=out)
    sys.setprofile(lambda frame, event, _: frames.append(frame) if event == "call" else None)
    family(x, 3.0, out=out)
    sys.setprofile(None)
    assert not frames and out.tolist() == (values * 3).tolist()


def test_the_function_gets_each_kind_of_argument_and_the_stream(gpu, make):
    import torch

    numbers = '{ i8 = "-width" }, { u8 = 200 }, { bool = "rows > 0" }, { f32 = "factor" }'
    family = make(f'args = ["x", "bias", "null", "scratch", {numbers}, {{ i32 = 7 }}]', "note")
    gpu.set_torch_stream(0x5000)
    family(stand_in.on_gpu(torch.zeros(1, 1, 4)), 0.25)
    assert recalled(family) == [
        *["stream 20480", "float32 on 2 1:4 4:1", "None", "None", "uint8 on 2 12:1"],
        *["int -4", "int 200", "bool 1", "float 0.25", "int 7"],
    ]
    (fill,) = gpu.take()
    assert fill.stream == 0x5000
    family(gpu.tensor((2, 3, 4)), bias=gpu.tensor((4,), "bf16"), stream=0x6000)
    assert recalled(family)[:3] == ["stream 24576", "float32 on 2 6:4 4:1", "bfloat16 on 2 4:1"]
    load_module(family.entry(0).row, family.read).note()
    assert recalled(family) == ["stream 0"]


def test_errors_are_launch_errors_and_the_next_call_works(gpu, make):
    family, x = make(), DeviceArray.from_numpy(numpy.ones((2, 2), "f4"))
    with pytest.raises(LaunchError, match="op: scale raised ValueError: the factor is negative"):
        family(x, -1.0)
    with pytest.raises(LaunchError, match="x is fp16"):
        family(gpu.tensor((2, 2), "fp16"))
    assert family(x).to_numpy().tolist() == [[2, 2], [2, 2]]
    with pytest.raises(LaunchError, match="raised TypeError: Mismatched number of arguments"):
        make('args = ["x"]')(x)


def test_when_and_the_limits_of_a_number(gpu, make):
    family = make('when = "rows > 0"\nargs = [{ i8 = "rows" }]', "note")
    family(gpu.tensor((5, 4)))
    family(gpu.tensor((0, 4)))
    with pytest.raises(KernelNotFound, match="rows"):
        family(gpu.tensor((200, 4)))
    assert recalled(family)[1:] == ["int 5"]


def test_explain_and_check_need_no_module(gpu, make, command, tmp_path):
    family = make()
    assert "host function scale" in str(family.explain(gpu.tensor((2, 4))))
    (tmp_path / "r.toml").write_text(
        '[[require]]\nfamily = "op"\narch = "sm_90"\nrows = "0..9"\nwidth = 8\n'
    )
    assert command("check", "-m", "m.toml", "r.toml", "--strict", "--store", "store")[0] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"symbol": "scal"}, "did you mean 'scale'"),
        ({"kernel": 'grid = 1\nparams = ["x"]'}, "is a host module, so its launch takes `args`"),
        ({"kernel": 'grid = 1\nargs = ["x"]'}, "unknown key 'grid'"),
        ({"kernel": 'args = [{ struct = ["x"] }]'}, "must be a number or a tensor's name"),
        ({"kernel": 'args = ["y"]'}, "'y' is not a tensor"),
        ({"binary": stand_in.ptx("scale", [], arch="sm_90")}, "is GPU code"),
        (
            {
                "kernel": SCALE
                + '\n[[launch.main.kernels]]\nbuild.file = "m.so"\nbuild.symbol = "note"'
            },
            "no other kernel",
        ),
    ],
)
def test_what_publishing_refuses(make, changes, message):
    with pytest.raises(InputError, match=message):
        make(**changes)
