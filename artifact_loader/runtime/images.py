"""Hands verified binaries to the driver, each once.

Nothing is ever unloaded, since a graph that someone captured may launch a kernel at any later time.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from artifact_loader.runtime import _runner
from artifact_loader.runtime.gpus import CUDA, Gpu
from kernel_meta.errors import LaunchError
from kernel_meta.model import Kernel

Read = Callable[[str], bytes]

_loaded: dict[tuple[str, int | None], Any] = {}
_locks: dict[tuple[str, int | None], threading.Lock] = {}


def load_function(kernel: Kernel, gpu: Gpu, read: Read) -> int:
    """The kernel's handle in the current context, with its code on the device."""
    if gpu.kind != CUDA:
        module = _once((kernel.sha256, gpu.number), read, _runner.load_hip_module)
        return _runner.find_hip_function(module, kernel.symbol)

    from cuda.bindings import driver

    def load_library(image: bytes) -> Any:
        # The driver takes no length. PTX must end in a NUL, which every bytes object has.
        library = _checked(driver.cuLibraryLoadData(image, None, None, 0, None, None, 0), kernel)
        return library, _runner.EarlyReleases(image)

    with _relaxed_capture(driver):
        # A library serves every context.
        library, releases = _once((kernel.sha256, None), read, load_library)
        handle = _checked(driver.cuLibraryGetKernel(library, kernel.symbol.encode()), kernel)
        function = _checked(driver.cuKernelGetFunction(handle), kernel)
        _checked(driver.cuFuncLoad(function), kernel)
    _runner.note_code(int(function), releases, kernel.symbol)
    return int(function)


def _once(key: tuple[str, int | None], read: Read, load: Callable[[bytes], Any]) -> Any:
    with _locks.setdefault(key, threading.Lock()):
        if key not in _loaded:
            _loaded[key] = load(bytes(read(key[0])))
        return _loaded[key]


@contextlib.contextmanager
def _relaxed_capture(driver: Any) -> Iterator[None]:
    """Loading allocates, which would otherwise count against any capture in the global mode."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    _, previous = driver.cuThreadExchangeStreamCaptureMode(relaxed)
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(previous)


def _checked(returned: tuple[Any, ...], kernel: Kernel) -> Any:
    if result := returned[0]:
        from cuda.bindings import driver

        text = (driver.cuGetErrorString(result)[1] or b"").decode()
        raise LaunchError(
            f"cannot load {kernel.symbol} from the {kernel.kind} {kernel.sha256[:12]}: "
            f"{result.name} ({int(result)}), {text}"
        )
    return returned[-1]
