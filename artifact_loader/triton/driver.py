"""Keeps Triton's driver from running a C compiler until something really needs its own launcher."""

from __future__ import annotations

import functools
from typing import Any

from cuda.bindings import driver
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

from kernel_meta.errors import LaunchError

_PROPERTIES = {
    "max_shared_mem": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "max_num_regs": "MAX_REGISTERS_PER_BLOCK",
    "multiprocessor_count": "MULTIPROCESSOR_COUNT",
    "warpSize": "WARP_SIZE",
    "sm_clock_rate": "CLOCK_RATE",
    "mem_clock_rate": "MEMORY_CLOCK_RATE",
    "mem_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
}
_NAME_BYTES = 256


def defer_compiling() -> None:
    build_utils, make_launcher = CudaUtils.__init__, CudaLauncher.__init__

    def built_on_use(utils: Any, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if "load_binary" not in vars(utils):
            build_utils(utils)
        return object.__getattribute__(utils, name)

    @functools.wraps(make_launcher)
    def launcher(self: Any, *args: Any, **kwargs: Any) -> None:
        built_on_use(CudaUtils(), "load_binary")  # A launcher reads a global that this sets.
        make_launcher(self, *args, **kwargs)

    CudaUtils.__init__ = lambda utils: None
    CudaUtils.__getattr__ = built_on_use
    # Libraries ask for these as they are imported.
    CudaUtils.get_device_properties = staticmethod(_device_properties)
    CudaLauncher.__init__ = launcher


@functools.cache
def gpu_model(device: int) -> str:
    name: bytes = call_driver("cuDeviceGetName", _NAME_BYTES, device)
    return name.partition(b"\0")[0].decode()


def call_driver(function: str, *args: Any) -> Any:
    """An argument that is text is the name of one of the driver's constants."""
    constants = (
        functools.reduce(getattr, arg.split("."), driver) if isinstance(arg, str) else arg
        for arg in args
    )
    result, *values = getattr(driver, function)(*constants)
    if result:
        raise LaunchError(f"{function} failed: {result.name}")
    return values[0] if values else None


def _device_properties(device: int) -> dict[str, int]:
    call_driver("cuInit", 0)
    return {
        key: call_driver(
            "cuDeviceGetAttribute", f"CUdevice_attribute.CU_DEVICE_ATTRIBUTE_{name}", device
        )
        for key, name in _PROPERTIES.items()
    }
