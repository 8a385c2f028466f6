"""Small families of the kernels in tests/gpu/runner_kernels.cu, for a real GPU."""

import functools
from pathlib import Path

import torch

from artifact_loader import runtime
from tests.support.launching import SmallFamily, compiled

AFFINE_CALL = """
call.args = [
  { name = "x", dtype = "fp32", shape = ["*count"] },
  { name = "factor", type = "float", default = 2 },
  { name = "shift", type = "int", default = 0 },
  { name = "out", dtype = "fp32", shape = ["*count"], output = true },
]
"""
STEP = """
[[launch.kernels]]
symbol = "affine"
grid = "cdiv(count, 128)"
block = 128
params = ["%s", "%s", { i64 = "count" }, { f32 = "factor" }, { i32 = "shift" }]
"""
AFFINE = AFFINE_CALL + STEP % ("x", "out")
TWICE = (
    AFFINE_CALL
    + 'launch.workspaces = [{ name = "half", bytes = "4 * count" }]'
    + STEP % ("x", "half")
    + STEP % ("half", "out")
)
COUNTER = """
call.args = [{ name = "visits", dtype = "int32", shape = ["count"], inplace = true }]
launch.workspaces = [{ name = "counter", bytes = "4 + count % 1000", zeroed = true }]
[[launch.kernels]]
symbol = "take_items"
grid = "sm_count // 1000"
block = 64
params = ["visits", "counter", { i32 = "count" }]
"""


@functools.cache
def cubin():
    return compiled((Path(__file__).parents[1] / "gpu/runner_kernels.cu").read_bytes(), arch())


def arch():
    return runtime.current_device().arch


def make(text):
    """Not yet loaded, whatever other tests have loaded."""
    make.count = getattr(make, "count", 0) + 1
    return SmallFamily(text, image=cubin() + bytes(make.count), arch=arch())


def on_one_integer(symbol, params='"out"', dtype="int32", grid='"n"', **keys):
    lines = "".join(f"{key} = {value}\n" for key, value in keys.items())
    return make(f"""
    call.args = [
      {{ name = "out", dtype = "{dtype}", shape = [], inplace = true }},
      {{ name = "n", type = "int" }},
    ]
    [[launch.kernels]]
    symbol = "{symbol}"
    grid = {grid}
    block = 1
    params = [{params}]
    {lines}""").call


def counting(count, dtype=torch.float32):
    return torch.arange(count, dtype=dtype, device="cuda")


def zero(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype, device="cuda")
