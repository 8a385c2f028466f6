"""NVIDIA cubins. The record numbers are undocumented; they come from compiling known kernels."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator

from kernel_meta.arch import Target
from kernel_meta.binaries.elf import Elf
from kernel_meta.binaries.image import Image, Traits, nvidia_compiler
from kernel_meta.errors import BinaryError
from kernel_meta.model import Kernel

MACHINE = 190

_STO_ENTRY = 0x10
_RECORD = struct.Struct("<BBH")
_FORMAT_WITH_PAYLOAD = 4
_MAX_THREADS, _REQUIRED_THREADS, _REGISTERS, _CLUSTER = 0x05, 0x10, 0x2F, 0x3D
_PARAM, _LARGE_PARAM = 0x17, 0x45
_COMPAT_ARCH_SPECIFIC = 9
_ABI_7_ARCH_SPECIFIC, _ABI_8_ARCH_SPECIFIC = 0x800, 0x8
_RESERVED_SHARED_BYTES, _FIRST_SM_TO_RESERVE = 1024, 90


def read_cubin(elf: Elf) -> Image:
    target, toolkit_major, compiler = _read_abi_7(elf) if elf.abi_version <= 7 else _read_abi_8(elf)
    registers = dict(
        struct.unpack("<II", payload)
        for attribute, payload in _records(elf.read(".nv.info"))
        if attribute == _REGISTERS
    )
    entries, undefined = elf.symbols(".symtab", _STO_ENTRY)
    kernels, traits = {}, {}
    for index, symbol in entries.items():
        kernels[symbol], traits[symbol] = _read_kernel(elf, symbol, target, registers.get(index, 0))
    unlinked = elf.describe_unlinked(undefined)
    return Image(target, kernels, traits, toolkit_major * 1000, compiler, unlinked)


def _read_abi_7(elf: Elf) -> tuple[Target, int, str]:
    suffix = "a" if elf.flags & _ABI_7_ARCH_SPECIFIC else ""
    major, minor = divmod(elf.version % 1000, 10)
    return Target(f"sm_{elf.flags & 0xFF}", suffix), major, f"CUDA {major}.{minor}"


def _read_abi_8(elf: Elf) -> tuple[Target, int, str]:
    toolkit = elf.read(".note.nv.tkinfo")
    # CUDA 12 marks an `a` target in the header, CUDA 13 in a record; `f` is only among the options.
    compat = dict(_records(elf.read(".nv.compat")))
    if elf.flags & _ABI_8_ARCH_SPECIFIC or compat.get(_COMPAT_ARCH_SPECIFIC) == b"\1\0":
        suffix = "a"
    else:
        suffix = "f" if re.search(rb"-arch sm_\d{2,3}f", toolkit) else ""
    release = re.search(rb"release (\d\d)\.", toolkit)
    major = int(release[1]) if release else 13 if ".note.nv.cuinfo" in elf.sections else 12
    return Target(f"sm_{elf.flags >> 8 & 0xFF}", suffix), major, nvidia_compiler(toolkit)


def _read_kernel(elf: Elf, symbol: str, target: Target, registers: int) -> tuple[Kernel, Traits]:
    params: dict[int, int] = {}
    dims: dict[int, tuple[int, ...]] = {}
    for attribute, payload in _records(elf.read(f".nv.info.{symbol}")):
        if attribute in (_PARAM, _LARGE_PARAM):
            ordinal, word = struct.unpack("<4xH2xI", payload)
            params[ordinal] = word >> 18 if attribute == _PARAM else word & 0xFFFF
        elif attribute in (_MAX_THREADS, _REQUIRED_THREADS, _CLUSTER):
            dims[attribute] = struct.unpack("<III", payload)
    if params and max(params) != len(params) - 1:
        raise BinaryError(f"the parameter records of {symbol} have a gap")
    shared = elf.sections.get(f".nv.shared.{symbol}")
    reserved = _RESERVED_SHARED_BYTES if target.number >= _FIRST_SM_TO_RESERVE else 0
    kernel = Kernel(
        symbol,
        sha256="",
        params=tuple(params[ordinal] for ordinal in range(len(params))),
        threads=math.prod(dims.get(_REQUIRED_THREADS) or dims.get(_MAX_THREADS) or [0]),
        static_shared_bytes=max(shared.size - reserved, 0) if shared else 0,
        registers=registers,
        cluster=dims.get(_CLUSTER, ()),
    )
    # An empty section is the only trace of `extern __shared__`, and static arrays hide it.
    dynamic = shared is not None and not kernel.static_shared_bytes
    return kernel, Traits(dims.get(_REQUIRED_THREADS, ()), dynamic)


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields each attribute and value. A short value stands where a long one's size would."""
    at = 0
    while at < len(data):
        format_, attribute, size = _RECORD.unpack_from(data, at)
        start = at + _RECORD.size
        if format_ == _FORMAT_WITH_PAYLOAD:
            at = start + size
            yield attribute, data[start:at]
        else:
            at = start
            yield attribute, data[start - 2 : start]
