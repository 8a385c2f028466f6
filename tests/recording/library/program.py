"""Runs each argument as Python code, and prints what it launched, with addresses as offsets."""

import json
import struct
import sys

import pretend
import torch
import triton
import triton.language as tl
from toy import kernels, sizes  # noqa: F401
from triton.tools.tensor_descriptor import TensorDescriptor

import artifact_loader

memory = torch.zeros(1 << 16)
x, out, bias, scratch = memory.view(4, -1)
triton.set_allocator(lambda size, alignment, stream: scratch)


def rows(count=32, columns=256, stride=256, x=x, bias=None, **more):
    return kernels.rows[(count,)](x, out, bias, stride, count, columns, 0.5, **more)


def tuned(count=1024, bias=None, limit=128):
    grid = lambda meta: (triton.cdiv(meta["count"], meta["TILE"]),)  # noqa: E731
    return kernels.tuned[grid](x, bias=bias, count=count, limit=limit)


def others():
    kernels.scalars[(1, 2, 3)](out, True, 3, 1 << 40, 0.1, 0.1, 0.1, launch_pdl=True)
    kernels.generic[[2]]((x, 16), kernels.negated, tl.float16, MODE="plain", num_warps=2)
    kernels.described[(1,)](TensorDescriptor.from_tensor(x.view(-1, 64), [32, 32]), out, 32)


def relative(param):
    if len(param) not in (8, 128):
        return param.hex()
    offset = struct.unpack_from("q", param)[0] - memory.data_ptr()
    return [offset, param[8:].hex()] if 0 <= offset < memory.nbytes else param.hex()


def launches():
    fields = "symbol", "grid", "block", "shared_bytes", "stream", "programmatic"
    return [
        {name: vars(one)[name] for name in fields} | {"params": list(map(relative, one.params))}
        for one in pretend.gpu.take()
    ]


results = []
for step in sys.argv[1:]:
    result = None
    try:
        exec(step)
    except (artifact_loader.ArtifactError, RuntimeError, TypeError) as error:
        result = f"{type(error).__name__}: {error}"
    results.append({"result": result, "launches": launches()})
counts = {"benchmarks": len(kernels.benchmarks), "compiled": pretend.gpu.count("cuModuleLoadData")}
print(json.dumps({"steps": results, **counts}))
