"""Runs scenarios in Triton's interpreter. Import this only in a process of its own.

That checks a kernel's logic and its launch description, and says nothing of the compiled code.
"""

import functools
import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from artifact_loader.build.spec import read_spec
from tests.families.scenarios import FAMILIES, run_scenarios
from tools.triton_jit import JitFamily

_patch_tensor = interpreter._patch_lang_tensor
_Builder = interpreter.InterpreterBuilder
_dot = _Builder.create_dot
_NARROW = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}


def _patch_tensor_for_numpy_2_4(tensor, scope):
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _convert_with_torch(builder, source, to, *rounding, original):
    """The interpreter's own conversions of these types truncate, and lose NaN."""
    if source.dtype.scalar not in _NARROW and to.scalar not in _NARROW:
        return original(builder, source, to, *rounding)
    values = torch.from_numpy(np.array(source.data))
    values = values.view(_NARROW.get(source.dtype.scalar, values.dtype)).float()
    storage = interpreter._get_np_dtype(to)
    if narrow := _NARROW.get(to.scalar):
        values = values.to(narrow).view(getattr(torch, storage.name))
    return interpreter.TensorHandle(values.numpy().astype(storage), to.scalar)


def _dot_in_fp32(builder, a, b, *rest):
    """The interpreter would multiply the bits of a bf16 as integers."""
    return _dot(builder, builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *rest)


interpreter._patch_lang_tensor = _patch_tensor_for_numpy_2_4
_Builder.create_dot = _dot_in_fp32
for _method in "cast_impl", "create_fp_to_fp":
    _original = getattr(_Builder, _method)
    setattr(_Builder, _method, functools.partialmethod(_convert_with_torch, original=_original))
np.seterr(all="ignore")
torch.set_num_threads(1)


@functools.cache
def _family(name):
    # Few multiprocessors make a persistent program draw several tiles; many make attention split.
    return JitFamily(read_spec(FAMILIES / name), "sm_90a", 2 if name == "batched_gemm" else 132)


def interpret(name, columns, tuning, titles):
    return run_scenarios(name, _family(name), columns | tuning, tuning, titles)
