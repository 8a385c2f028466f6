"""Importing this makes torch's CPU tensors, and Triton, run on the stand-in driver."""

import contextlib
import ctypes
import os
import types

import torch

from tests.support import stand_in

ARCH = os.environ.get("STAND_IN_ARCH", "sm_90")
STREAM = 0x7000

_machine = contextlib.ExitStack()
gpu = _machine.enter_context(stand_in.machine(ARCH))
os.environ["TRITON_LIBCUDA_PATH"] = str(stand_in.library_folder())
gpu.set_torch_stream(STREAM)

torch.Tensor.__dlpack_c_exchange_api__ = type(
    stand_in.on_gpu(torch.zeros(1))
).__dlpack_c_exchange_api__
torch.cuda.is_available = lambda: True
torch.cuda.current_device = lambda: 0
torch.cuda.get_device_capability = lambda device=0: divmod(int(ARCH[3:]), 10)
torch.cuda.current_stream = lambda device=0: types.SimpleNamespace(cuda_stream=STREAM)

_context = ctypes.c_void_p()
gpu.library.cuDevicePrimaryCtxRetain(ctypes.byref(_context), 0)
gpu.library.cuCtxSetCurrent(_context)
