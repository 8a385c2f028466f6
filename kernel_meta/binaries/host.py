"""Host modules: shared libraries with the TVM-FFI calling convention. Reading one runs nothing."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from kernel_meta.binaries import containers
from kernel_meta.binaries.elf import MAGIC, Elf
from kernel_meta.errors import BinaryError
from kernel_meta.hosts import Host, Version, parse_version

FUNCTION_PREFIX = "__tvm_ffi_"

_EXPORTED = rf"{FUNCTION_PREFIX}(?!_metadata_|_doc_)(.+)"
_CPUS = {62: "x86_64", 183: "aarch64"}
_ET_DYN, _DT_NEEDED = 3, 1
# A module carries no version of TVM-FFI, so the functions that it calls tell which it needs.
_FIRST_TVM_FFI = (0, 1, 0)
_TVM_FFI_SINCE = {
    "TVMFFIHandleInitOnce": (0, 1, 5),
    "TVMFFIHandleDeinitOnce": (0, 1, 5),
    "TVMFFITensorCreateUnsafeView": (0, 1, 6),
    "TVMFFIErrorCreateWithCauseAndExtraContext": (0, 1, 8),
    "TVMFFIGetCustomAllocator": (0, 1, 13),
    "TVMFFISetCustomAllocator": (0, 1, 13),
    "TVMFFIBigIntFromByteArray": (0, 1, 14),
    "TVMFFIBigIntGetContentByteArray": (0, 1, 14),
}
# libstdc++ has two series of versions. CXXABI_1.3.N first came with this GLIBCXX_3.4.M.
_CXXABI_SINCE = {9: 21, 10: 22, 11: 23, 12: 26, 13: 29, 14: 31, 15: 33, 16: 35}
_FATBIN = re.escape(containers.FATBIN_MAGIC) + rb"\x01\x00\x10\x00"
_CUBIN = MAGIC + rb"\x02\x01\x01.{11}\xbe\x00"
_GPU_CODE = re.compile(b"|".join([_FATBIN, _CUBIN]), re.DOTALL)


def is_for_a_cpu(data: bytes) -> bool:
    return data.startswith(MAGIC) and int.from_bytes(data[18:20], "little") in _CPUS


def read_library(data: bytes) -> tuple[Host, list[str]]:
    """Gives what it needs of a host, and the functions that it exports."""
    elf = Elf(data)
    if elf.machine not in _CPUS:
        raise BinaryError(f"it is for machine {elf.machine}, not for {' or '.join(_CPUS.values())}")
    if int.from_bytes(data[16:18], "little") != _ET_DYN:
        raise BinaryError("it is no shared library; link it with -shared")
    defined, undefined = elf.symbols(".dynsym", entry_bits=None)
    exported = (re.fullmatch(_EXPORTED, name) for name in defined.values())
    functions = sorted(match[1] for match in exported if match)
    needs: dict[str, list[Version]] = {
        "tvm-ffi": [_FIRST_TVM_FFI, *(_TVM_FFI_SINCE.get(name, ()) for name in undefined)]
    }
    for name in _needed_libraries(elf):
        if name.startswith("libcudart.so."):
            needs.setdefault("cudart", []).append(parse_version(name.split(".so.")[1])[:1])
    for name in _needed_versions(elf):
        series, _, number = name.replace("ABI_DT_RELR", "2.36").partition("_")
        version = parse_version(number)
        if series == "CXXABI" and version[2:] >= (min(_CXXABI_SINCE),):
            series, version = "GLIBCXX", (3, 4, _CXXABI_SINCE[min(version[2], max(_CXXABI_SINCE))])
        if version and (library := {"GLIBC": "glibc", "GLIBCXX": "libstdc++"}.get(series)):
            needs.setdefault(library, []).append(version)
    newest = {name: (max(versions),) for name, versions in needs.items() if any(versions)}
    return Host(_CPUS[elf.machine], newest), functions


def needed_libraries(data: bytes) -> list[str]:
    return _needed_libraries(Elf(data))


def embedded_code(data: bytes) -> Iterator[bytes]:
    """Yields its fatbins, cubins or first bundle. CuTe DSL gives them no section of their own."""
    elf, at = Elf(data), 0
    if packed := elf.read(".hip_fatbin"):
        yield packed
        return
    data = elf.read(".nv_fatbin") or data
    while found := _GPU_CODE.search(data, at):
        start = found.start()
        if found[0].startswith(MAGIC):
            programs_at, sections_at, *sizes = struct.unpack_from("<32xQQ6x4H", data, start)
            size = max(programs_at + sizes[0] * sizes[1], sections_at + sizes[2] * sizes[3])
        else:
            size = 16 + struct.unpack_from("<8xQ", data, start)[0]
        at = max(start + size, found.end())
        yield data[start:at]


def _needed_libraries(elf: Elf) -> list[str]:
    entries = struct.iter_unpack("<QQ", elf.read(".dynamic"))
    return elf.dynamic_strings(at for tag, at in entries if tag == _DT_NEEDED)


def _needed_versions(elf: Elf) -> list[str]:
    """Records of libraries and of their versions have one size, and each points to the next."""
    data, places = elf.read(".gnu.version_r"), list[int]()
    library, step = 0, len(data)
    while step:
        count, at, step = struct.unpack_from("<2xH4xII", data, library)
        for _ in range(count):
            name, further = struct.unpack_from("<8xII", data, library + at)
            places.append(name)
            at += further
        if len(places) * 16 > len(data):
            raise BinaryError("its version records overlap")
        library += step
    return elf.dynamic_strings(places)
