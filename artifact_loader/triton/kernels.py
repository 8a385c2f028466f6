"""A recorded entry as a `CompiledKernel`, which we load and our runner launches."""

from __future__ import annotations

import collections
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import triton
from triton.compiler.compiler import AsmDict, CompiledKernel
from triton.runtime import _allocation

from artifact_loader.family import Entry
from artifact_loader.runtime import _runner
from artifact_loader.runtime.gpus import CUDA, Gpu
from artifact_loader.runtime.images import load_function
from artifact_loader.triton.driver import call_driver
from artifact_loader.triton.recipes import LAUNCH_DEFAULTS
from artifact_loader.triton.requests import Request
from kernel_meta.errors import LaunchError
from kernel_meta.model import Json

native: Any = _runner.triton  # type: ignore[attr-defined]

_LETTERS = {
    "i1": "b",
    "i8": "b",
    "i16": "h",
    "i32": "i",
    "i64": "q",
    "u1": "B",
    "u8": "B",
    "u16": "H",
    "u32": "I",
    "u64": "Q",
    "fp16": "e",
    "bf16": "E",
    "fp32": "f",
    "f32": "f",
    "fp64": "d",
    "constexpr": "-",
}
# Triton's numbers for the element types of a tensor map.
_MAP_DTYPES = {
    0: "uint8",
    1: "uint16",
    2: "uint32",
    3: "int32",
    4: "uint64",
    5: "int64",
    6: "fp16",
    7: "fp32",
    8: "fp32",
    9: "fp64",
    10: "bf16",
}
_SWIZZLE_BYTES = (0, 32, 64, 128)
_WARP_THREADS = 32


class ServedKernel(CompiledKernel):  # type: ignore[misc]
    def __init__(
        self,
        entry: Entry,
        request: Request,
        src: Any,
        facts: Json,
        compile_: Callable[[], Any],
    ) -> None:
        """`facts` are the options and the target. `compile_` gives Triton's own build."""
        (self._binary,) = entry.row.kernels
        self._compile = functools.cache(compile_)
        self.src, self.hash, self.name = src, self._binary.sha256, self._binary.symbol
        self.module = self.function = None
        self.kernel = entry.read()
        self.asm = _Stages(self.kernel, self._compile)
        self.metadata_group: dict[str, str] = {}
        metadata = {
            **facts,
            **LAUNCH_DEFAULTS,
            **json.loads(str(entry["launch"]) or "{}"),
            "hash": self.hash,
            "name": self.name,
            "shared": self._binary.shared_bytes,
            "num_warps": self._binary.threads // _WARP_THREADS,
            "profile_scratch_size": 0,
            "profile_scratch_align": 1,
            "triton_version": triton.__version__,
        }
        self.metadata = facts = _metadata_type(*sorted(metadata))(**metadata)
        self.packed_metadata = facts.num_warps, facts.num_ctas, facts.shared

        # The call may be more specialised than the entry, which then takes more arguments.
        ones = {word.removesuffix("=1") for word in request.wanted.assumes.split() if "=" in word}
        passed = ones - {word.removesuffix("=1") for word in str(entry["assumes"]).split()}
        maps = iter(facts.tensordesc_meta or ())
        self._types = "".join(
            _letters(name, src.signature[name], passed, maps) for name in src.fn.arg_names
        )
        self._has_descriptors = "tensordesc" in str(src.signature)
        self.native: Any = None
        """It is set, once the kernel is loaded, if a launch needs nothing of Python."""
        self.watches: list[tuple[object, Any, object]] = []
        """The runner may go on launching it while these hold."""
        self._run = self._launch

    def __del__(self) -> None:
        """Our code is never unloaded, since a captured graph may still launch it."""

    @property
    def run(self) -> Callable[..., None]:
        self._init_handles()
        return self._launch

    def _init_handles(self) -> None:
        if self.module is not None:
            return
        hooks, about = triton.knobs.runtime, (self.name, self.metadata_group, self.hash)
        if hooks.kernel_load_start_hook is not None:
            hooks.kernel_load_start_hook(None, None, *about)
        facts, self._device = self.metadata, triton.runtime.driver.active.get_current_device()
        self._native = native.Kernel(
            self.name,
            self._types,
            self._binary.threads,
            facts.shared,
            facts.num_ctas,
            bool(facts.launch_cooperative_grid),
            bool(facts.launch_pdl),
            self._device,
            self._load,
            _address_of,
        )
        self._native.load()
        if not (facts.global_scratch_size or self._has_descriptors):
            self.native = self._native
        if hooks.kernel_load_end_hook is not None:
            hooks.kernel_load_end_hook(self.module, self.function, *about)

    def _load(self, device: int) -> list[int]:
        function = load_function(self._binary, Gpu(CUDA, device), lambda _: self.kernel)
        self.n_regs, local_bytes, self.n_max_threads = (
            call_driver(
                "cuFuncGetAttribute", f"CUfunction_attribute.CU_FUNC_ATTRIBUTE_{name}", function
            )
            for name in ("NUM_REGS", "LOCAL_SIZE_BYTES", "MAX_THREADS_PER_BLOCK")
        )
        self.n_spills = local_bytes // 4
        self.function, self.module = function, int(call_driver("cuFuncGetModule", function))
        return [function]

    def _launch(self, x: int, y: int, z: int, stream: int, *rest: Any) -> None:
        """It takes what Triton gives its own launcher."""
        _function, packed, launch_metadata, enter_hook, exit_hook, *given = rest
        facts, values, scratch = self.metadata, tuple(given), None
        if self._has_descriptors:
            try:
                values = self._expanded(values, iter(facts.tensordesc_meta or ()))
            except _Rounded:
                other = self._compile()
                other.run(x, y, z, stream, other.function, packed, *rest[2:])
                return
        if facts.global_scratch_size:
            size = math.prod((x, y, z, facts.num_ctas, facts.global_scratch_size))
            scratch = _allocation._allocator.get()(size, facts.global_scratch_align, stream)
        if enter_hook is not None:
            enter_hook(launch_metadata)
        self._native.launch(
            (x, y, z), stream, values, 0 if scratch is None else _address_of(scratch)
        )
        if exit_hook is not None:
            exit_hook(launch_metadata)

    def _expanded(self, value: Any, maps: Iterator[Json]) -> Any:
        """With each tensor descriptor as the tuple of parameters that it stands for."""
        if isinstance(value, tuple):
            return tuple(self._expanded(item, maps) for item in value)
        if not hasattr(value, "block_shape") or not hasattr(value, "base"):
            return value
        sizes, fill_nan = (*value.shape, *value.strides), value.padding == "nan"
        rounds = getattr(value, "round_f32_to_tf32", None)
        if (layout := next(maps, None)) is None:
            return value.base, *sizes, fill_nan, *[rounds] * (rounds is not None), *sizes
        if rounds:
            raise _Rounded
        encoded = native.encode_tensor_map(
            self._device,
            value.base.data_ptr(),
            _MAP_DTYPES[layout["elem_type"]],
            list(value.shape),
            list(value.strides),
            layout["block_size"],
            _SWIZZLE_BYTES[layout["swizzle"]],
            fill_nan,
        )
        return encoded, *sizes


class _Rounded(Exception):
    """A descriptor rounds to tf32, for which our runner has no tensor map."""


class _Stages(AsmDict):  # type: ignore[misc]
    """A store holds only the binary, so a program that reads the IR has it compiled."""

    def __init__(self, cubin: bytes, compile_: Callable[[], Any]) -> None:
        super().__init__(cubin=cubin)
        self._compile = compile_

    def __missing__(self, stage: str) -> Any:
        return super().__missing__(stage) if stage == "sass" else self._compile().asm[stage]


@functools.cache
def _metadata_type(*fields: str) -> Any:
    return collections.namedtuple("KernelMetadata", fields)


def _letters(path: str, kind: Any, passed: set[str], maps: Iterator[Json]) -> str:
    """An argument's type as the runner reads it. csrc/triton/kernel.hpp explains the letters."""
    if isinstance(kind, tuple):
        items = (_letters(f"{path}.{at}", item, passed, maps) for at, item in enumerate(kind))
        return f"({''.join(items)})"
    if kind.startswith("tensordesc"):
        rank = kind.partition("]")[0].count(",") + 1
        flags = "b" if triton.__version__.startswith("3.6") else "bb"
        head = "T" if next(maps, None) else f"P{'qq' * rank}{flags}"
        return f"({head}{'i' * rank}{'q' * rank})"
    return "P" if kind.startswith("*") else "i" if path in passed else _LETTERS[kind]


def _address_of(pointer: Any) -> int:
    if isinstance(pointer, int):
        return pointer
    address: int = pointer.data_ptr()
    if not address or getattr(pointer, "is_cuda", False):
        return address
    try:  # Pinned host memory has an address on the device too.
        attribute = "CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER"
        return int(call_driver("cuPointerGetAttribute", attribute, address))
    except LaunchError:
        raise ValueError(
            "a pointer argument cannot be accessed from Triton (cpu tensor?)"
        ) from None
