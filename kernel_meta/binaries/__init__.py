"""Reads cubins, fatbins, PTX, AMD code objects and host modules, and checks what was declared."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from kernel_meta.arch import parse_target
from kernel_meta.binaries import containers, cubin, elf, host, hsaco
from kernel_meta.binaries.image import Image, Traits
from kernel_meta.binaries.ptx import read_ptx
from kernel_meta.binaries.symbols import demangle, symbols_named
from kernel_meta.errors import BinaryError, suggestion
from kernel_meta.model import Kernel

__all__ = [
    "Image",
    "describe_impostor",
    "find_image",
    "find_kernel",
    "inspect_kernel",
    "read_images",
    "read_module",
]

_SYMBOLS_SHOWN = 8
_START_BYTES = 256


class KernelFacts(NamedTuple):
    kernel: Kernel
    min_driver: int
    """It is written as `Device.driver` is, and is zero for AMD code."""


class HostModule(NamedTuple):
    needs: str
    """It needs this of a host; see `kernel_meta.hosts`."""
    functions: list[str]
    min_driver: int
    code: list[Image]
    """This is the GPU code inside it."""

    @property
    def targets(self) -> list[str]:
        return sorted({str(image.target) for image in self.code})

    def images(self, arch: str) -> list[Image]:
        """Shows its functions as kernels. With no GPU code inside it, it serves any `arch`."""
        kernels = {name: Kernel(name, "", "host") for name in self.functions}
        traits = dict.fromkeys(kernels, Traits())
        shown = Image(parse_target(arch), kernels, traits, self.min_driver, host=self.needs)
        return [
            shown._replace(
                target=one.target,
                compiler=one.compiler,
                min_driver=max(one.min_driver, self.min_driver),
            )
            for one in self.code
        ] or [shown]


def inspect_kernel(data: bytes, symbol: str | None, arch: str, where: str) -> KernelFacts:
    """Reads what the binary says of one kernel. No symbol means its only one."""
    kernel, min_driver = find_kernel(read_images(data, where), symbol, arch, where)
    return KernelFacts(kernel._replace(sha256=hashlib.sha256(data).hexdigest()), min_driver)


def read_images(data: bytes, where: str) -> list[Image]:
    if impostor := describe_impostor(data):
        hint = "; run `git lfs pull`" if "LFS" in impostor else ""
        raise BinaryError(f"{where} is {impostor}, not a kernel binary{hint}")
    with _reading(where):
        return _read_images(data)


def read_module(data: bytes, where: str) -> HostModule:
    with _reading(where):
        needs, functions = host.read_library(data)
        if not functions:
            raise BinaryError(
                f"it is not a GPU binary, and exports no function named {host.FUNCTION_PREFIX}NAME"
            )
        code = [image for part in host.embedded_code(data) for image in _read_images(part)]
    runtimes = (version[0] * 1000 for version in needs.versions.get("cudart", ()))
    # A driver that is too old for the PTX can still run the machine code beside it.
    machine_code = [image for image in code if not image.target.ptx] or code
    min_driver = max([0, *runtimes, *(image.min_driver for image in machine_code)])
    return HostModule(str(needs), functions, min_driver, code)


def _read_images(data: bytes) -> list[Image]:
    if data.startswith(containers.FATBIN_MAGIC):
        return [_in_fatbin(_read_image(part)) for part in containers.fatbin_members(data)]
    if data.startswith((containers.BUNDLE_MAGIC, containers.PACKED_BUNDLE_MAGIC)):
        return [_read_image(part) for part in containers.bundle_members(data)]
    return [_read_image(data)]


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except BinaryError as error:
        raise BinaryError(f"cannot use {where}: {error}") from None
    except struct.error:
        raise BinaryError(f"cannot use {where}: a record is truncated or damaged") from None


def find_kernel(images: Sequence[Image], symbol: str | None, arch: str, where: str) -> KernelFacts:
    """Picks one kernel from images that were already read, and leaves its sha256 empty."""
    image, symbol = find_image(images, symbol, arch, where)
    return KernelFacts(image.kernels[symbol], image.min_driver)


def find_image(
    images: Sequence[Image], symbol: str | None, arch: str, where: str
) -> tuple[Image, str]:
    """Gives the image that a driver would load the kernel from, and the kernel's symbol."""
    declared = parse_target(arch)
    fitting = [image for image in images if image.is_built_for(declared)]
    if not fitting:
        built = ", ".join(dict.fromkeys(str(image.target) for image in images)) or "no GPU"
        raise BinaryError(f"{where} is built for {built}, not for {declared}")
    if symbol is None and len(only := _symbols(fitting)) == 1:
        (symbol,) = only
    named: list[str] = []
    if symbol is not None and not any(symbol in image.kernels for image in fitting):
        named = symbols_named(symbol, _symbols(fitting))
        symbol = named[0] if len(named) == 1 else symbol
    # The driver takes machine code over PTX.
    for image in sorted(fitting, key=lambda image: image.target.ptx):
        if symbol is not None and symbol in image.kernels:
            if image.unlinked:
                raise BinaryError(
                    f"{where} {image.unlinked}; no driver loads it until it is linked"
                )
            return image, symbol
    found = {demangle(one) for one in named or _symbols(fitting)}
    present = ", ".join(sorted(found)[:_SYMBOLS_SHOWN]) or "none"
    if len(found) > _SYMBOLS_SHOWN:
        present += f" and {len(found) - _SYMBOLS_SHOWN} more"
    if symbol is None or named:
        raise BinaryError(f"{where} has {len(found)} kernels ({present}); name the symbol to use")
    raise BinaryError(
        f"{where} has no kernel {symbol!r}; it has {present}{suggestion(symbol, found)}"
    )


def describe_impostor(data: bytes) -> str | None:
    """Names what commonly arrives in place of a binary, as a phrase to follow "it is"."""
    if not data:
        return "empty"
    start = bytes(data[:_START_BYTES]).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs."):
        return "a git LFS pointer"
    if start.startswith((b"<!doctype html", b"<html", b"<head", b"<body")):
        return "an HTML page"
    return None


def _symbols(images: Sequence[Image]) -> set[str]:
    return {symbol for image in images for symbol in image.kernels}


def _read_image(data: bytes) -> Image:
    if not data.startswith(elf.MAGIC):
        return read_ptx(data)
    file = elf.Elf(data)
    if file.machine == cubin.MACHINE:
        return cubin.read_cubin(file)
    if file.machine == hsaco.MACHINE:
        return hsaco.read_hsaco(file)
    raise BinaryError(f"it is an ELF file for machine {file.machine}, which is not a GPU")


def _in_fatbin(image: Image) -> Image:
    kernels = {name: kernel._replace(kind="fatbin") for name, kernel in image.kernels.items()}
    return image._replace(kernels=kernels)
