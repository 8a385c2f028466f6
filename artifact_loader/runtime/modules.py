"""Maps host modules into the process, each once, and describes the host that they would run on.

The dynamic linker reads a sealed file in memory, so what runs is what was hashed, whoever may write
to the store. Nothing is ever unloaded.
"""

from __future__ import annotations

import ctypes
import fcntl
import functools
import glob
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from artifact_loader.extras import needing
from kernel_meta.arch import Device
from kernel_meta.binaries.host import FUNCTION_PREFIX, needed_libraries
from kernel_meta.errors import LaunchError
from kernel_meta.hosts import Host, Version, parse_host, parse_version, unmet_needs
from kernel_meta.model import Row
from kernel_meta.table import Table

Read = Callable[[str], bytes]

_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
# NVIDIA's wheels keep their libraries in these folders, where the dynamic linker does not look.
_WHEEL_FOLDERS = ("nvidia/*/lib", "nvidia_cutlass_dsl/lib", "nvidia_cutlass_dsl/cu{major}/lib")


class _Mapped(NamedTuple):
    path: str
    module: Any


_modules: dict[str, _Mapped] = {}
_locks: dict[str, threading.Lock] = {}


def on_this_host(device: Device, table: Table) -> Device:
    """Adds this host to a device, if the table has host modules."""
    return device._replace(host=this_host(table.hosts)) if table.hosts else device


def this_host(needs: Iterable[str]) -> str:
    """Looking for a CUDA runtime loads it, so this looks only for those that are needed."""
    installed = _installed()  # It may import torch, which must get the runtime that it came with.
    majors = {version for one in needs for version in parse_host(one).versions.get("cudart", ())}
    runtimes = tuple(v for v in sorted(majors) if _open_library(f"libcudart.so.{v[0]}", v[0]))
    return str(Host(os.uname().machine, {**installed, "cudart": runtimes}))


def load_module(row: Row, read: Read) -> Any:
    """Gives an entry's `tvm_ffi.Module`. `read` gives a blob's verified bytes."""
    return _mapped(row, read).module


def module_path(row: Row, read: Read) -> str:
    """Gives the path by which the dynamic linker knows an entry's module."""
    return _mapped(row, read).path


def function_addresses(row: Row, read: Read) -> list[int]:
    """Gives the entry's function, and those of TVM-FFI that the runner calls around it."""
    library, ffi = ctypes.CDLL(module_path(row, read)), ctypes.CDLL(None)
    try:
        functions = [library[FUNCTION_PREFIX + row.symbol], ffi.TVMFFIEnvSetStream]
    except AttributeError:
        raise LaunchError(f"the host module {row.sha256[:12]} lacks {row.symbol}") from None
    functions.append(ffi.TVMFFIEnvSetDLPackManagedTensorAllocator)
    functions += [ffi.TVMFFIErrorMoveFromRaised, ffi.TVMFFIObjectDecRef]
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def _mapped(row: Row, read: Read) -> _Mapped:
    # Reviewers are shown what the table marks, so nothing else may run on the host.
    if not row.host:
        raise LaunchError(f"{row.symbol} is not marked as a host module")
    with _locks.setdefault(row.sha256, threading.Lock()):
        if row.sha256 not in _modules:
            _modules[row.sha256] = _map(row, read)
        return _modules[row.sha256]


def _map(row: Row, read: Read) -> _Mapped:
    with needing("host", f"the host module of {row.symbol}"):
        import tvm_ffi
    if unmet := unmet_needs(row.host, this_host([row.host])):
        raise LaunchError(f"{row.symbol} {'; '.join(unmet)}")
    image = read(row.sha256)
    try:
        descriptor = os.memfd_create(row.sha256[:12], os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        with open(descriptor, "wb") as file:
            file.write(image)
            file.flush()
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, _SEALS)
            for name in needed_libraries(image):
                _open_library(name, row.min_driver // 1000)
            # The linker answers a path that it has seen with the library that it loaded then, and
            # descriptors are reused. So the hash is spelt into the path, in steps that go nowhere.
            steps = f"{int(row.sha256, 16):0256b}".replace("1", ".0").replace("0", "/")
            path = f"/proc/self/fd/{steps}{descriptor}"
            module = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(path, "so")
            ctypes.CDLL(path)  # This reference outlasts Python, as the module's objects may.
    except (OSError, RuntimeError) as error:
        cause = re.sub(r".*/proc/self/fd/[./]*\d+:? ", "", str(error), flags=re.DOTALL)
        raise LaunchError(f"cannot load the host module of {row.symbol}: {cause}") from None
    return _Mapped(path, module)


@functools.cache
def _installed() -> dict[str, tuple[Version, ...]]:
    found = {"glibc": "", "libstdc++": "", "tvm-ffi": ""}
    with suppress(OSError, ValueError):  # musl has no such name.
        found["glibc"] = (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ")
    with suppress(ImportError):
        import tvm_ffi

        found["tvm-ffi"] = tvm_ffi.__version__
    # A module gets the libstdc++ that the process has, which in conda is not the system's.
    _open_library("libstdc++.so.6", 0)
    with open("/proc/self/maps", "rb") as maps:
        path = re.search(rb"/.*/libstdc\+\+\.so[.\d]*", maps.read())
    with suppress(OSError), open(path[0] if path else "", "rb") as library:
        numbers = re.findall(rb"GLIBCXX_3\.4\.(\d+)\0", library.read())
        found["libstdc++"] = f"3.4.{max(map(int, numbers), default=0)}"
    return {name: (parse_version(text),) if text else () for name, text in found.items()}


@functools.cache
def _open_library(name: str, cuda_major: int) -> bool:
    """Once a library is loaded, the linker finds it by name wherever it lies."""

    def places() -> Iterable[str]:
        yield name
        for root in filter(os.path.isabs, sys.path):
            for folder in _WHEEL_FOLDERS:
                pattern = f"{folder.format(major=cuda_major)}/{glob.escape(name)}"
                yield from sorted(glob.glob(f"{glob.escape(root)}/{pattern}"))
        for toolkit in filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]):
            yield f"{toolkit}/lib64/{name}"

    for place in places():
        with suppress(OSError):
            ctypes.CDLL(place)
            return True
    return False
