"""Compiles Triton kernels ahead of time, for NVIDIA and AMD, with no GPU.

Triton runs in child processes. It holds the GIL while it works, reads dozens of environment
variables that change its output, and can crash; none of that should reach the publisher.
"""

from __future__ import annotations

import importlib.metadata
import os
import queue
import subprocess
import sys
import tempfile
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cached_property
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from artifact_loader.build.compiling import Builder, Built
from artifact_loader.build.spec import BuildJob, TritonBuild
from artifact_loader.build.triton_signature import KernelSignature, fixed
from artifact_loader.build.triton_sources import Sources, read_sources
from artifact_loader.store.verify import sha256_of
from kernel_meta.arch import parse_target
from kernel_meta.errors import BuildError, InputError
from kernel_meta.model import Json
from kernel_meta.userfiles import as_list

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu", "enable_fp_fusion")
_SWIZZLE_BYTES = (0, 32, 64, 128)
_WORKER = Path(__file__).with_name("triton_worker.py")
# Prefixes of the variables that triton.knobs and its passes read.
_COMPILER_VARIABLES = (
    *("TRITON_", "MLIR_", "LLVM_", "PTXAS_", "NVPTX_", "AMDGCN_", "OPTIMIZE_EPILOGUE"),
    *("DISABLE_LLVM_OPT", "DISABLE_PTXAS_OPT", "DISABLE_MMA_", "USE_IR_LOC", "STORE_TMEM_"),
    *("ALLOW_LHS_TMEM_", "DISABLE_FAST_REDUCTION"),
)
_TENSOR_MEMORY_COLUMNS = 512
_LOG_CHARS = 4000


class TritonBuilder(Builder):
    def __init__(self) -> None:
        self._sources: dict[tuple[Path, ...], Sources] = {}
        self._idle: queue.SimpleQueue[_Compiler] = queue.SimpleQueue()

    def fingerprint(self, job: BuildJob[TritonBuild]) -> object:
        signature, request = self.plan(job)
        maps = [signature.map_layout(param) for param in signature.params if "tensor_map" in param]
        return [self._toolchain, request, _described(job, signature.params), signature.guards, maps]

    def build(self, job: BuildJob[TritonBuild]) -> Built:
        signature, request = self.plan(job)
        try:
            compiler = self._idle.get_nowait()
        except queue.Empty:
            compiler = _Compiler()
        image, facts = compiler.compile(request, job.where)
        self._idle.put(compiler)
        return _built(job, signature, image, facts)

    def executor(self, workers: int) -> Executor:
        idle = self._idle

        class Pool(ThreadPoolExecutor):
            def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
                super().shutdown(cancel_futures=cancel_futures)
                while not idle.empty():
                    idle.get().close()

        return Pool(workers)

    def plan(self, job: BuildJob[TritonBuild]) -> tuple[KernelSignature, dict[str, Any]]:
        """How the launch maps to the function's arguments, and all that the compiler is told."""
        paths = tuple(job.folder / p for p in [job.fill(job.build.triton), *job.build.include])
        if paths not in self._sources:
            self._sources[paths] = read_sources(paths[0], paths[1:])
        sources, function = self._sources[paths], job.fill(job.build.function)
        signature = KernelSignature(job, sources.arguments(function, job.where))
        stated = {key: value for key, value in job.build._asdict().items() if value is not None}
        settings = {**job.values, **stated}
        return signature, {
            "texts": sources.texts,
            "module": sources.module,
            "function": function,
            "target": _target(job),
            "tcgen05": fixed(settings.get("tcgen05", True), job, "tcgen05"),
            "types": signature.types,
            "constants": signature.constants,
            "divisors": signature.divisors,
            "options": {key: fixed(settings[key], job, key) for key in _OPTIONS if key in settings},
        }

    @cached_property
    def _toolchain(self) -> list[str]:
        try:
            version = importlib.metadata.version("triton")
        except importlib.metadata.PackageNotFoundError:
            raise BuildError("this family needs Triton; install the extra named triton") from None
        return [version, *(sha256_of(path.read_bytes()) for path in (_WORKER, Path(__file__)))]


def _target(job: BuildJob[TritonBuild]) -> tuple[str, str | int, int]:
    """Triton's back end, architecture and warp size."""
    target = parse_target(job.arch)
    if target.is_amd:
        return "hip", target.chip, 64 if target.chip.startswith("gfx9") else 32
    emitted = target.chip + "a" * (target.number >= 90)
    if job.arch != emitted:
        raise InputError(f"{job.where}: Triton builds {emitted} for this chip; write that as arch")
    return "cuda", target.number, 32


def _described(job: BuildJob[TritonBuild], params: list[Json]) -> dict[str, Any]:
    for key in job.description.keys() & {"block", "cluster", "shared_bytes"}:
        raise InputError(f"{job.where}: Triton decides `{key}`, so leave it out")
    if "grid" not in job.description:
        raise InputError(f"{job.where}: the kernel needs the key 'grid'")
    return {**job.description, "params": params}


def _built(
    job: BuildJob[TritonBuild], signature: KernelSignature, image: bytes, facts: Json
) -> Built:
    if (facts.get("tmem_size") or 0) > _TENSOR_MEMORY_COLUMNS:
        raise BuildError(
            f"{job.where}: the kernel needs {facts['tmem_size']} columns of tensor memory, and a "
            f"multiprocessor has {_TENSOR_MEMORY_COLUMNS}; use smaller tiles"
        )
    params: list[Any] = []
    maps = iter(facts.get("tensordesc_meta") or [])
    for param in signature.params:
        if "tensor_map" not in param:
            params.append(param)
        elif chosen := next(maps, None):
            shape, strides = signature.map_layout(param)
            swizzle = _SWIZZLE_BYTES[chosen["swizzle"]]
            params.append({**param, "box": chosen["block_size"], "swizzle": swizzle})
            params += [{"i32": size} for size in shape] + [{"i64": stride} for stride in strides]
        else:
            raise InputError(f"{job.where}: {job.arch} has no tensor maps; give this one a `when`")
    description = _described(job, params)
    description["block"] = [facts["num_warps"] * facts["warp_size"]]
    grid = as_list(description["grid"])
    if (blocks := facts["num_ctas"]) > 1:
        grid = [f"{blocks} * ({grid[0]})", *grid[1:]]
        description |= {"grid": grid, "cluster": [blocks]}
    workspaces = []
    if block_bytes := facts.get("global_scratch_size"):
        size = " * ".join(f"({factor})" for factor in [block_bytes, *grid])
        workspaces.append({"name": f"scratch_{sha256_of(size.encode())[:8]}", "bytes": size})
    # Triton ends every parameter list with its own scratch memory and that of its profiler.
    params += [workspaces[0]["name"] if workspaces else "null", "null"]
    guard = " and ".join(dict.fromkeys(signature.guards))
    return Built(image, facts["name"], facts["shared"], description, guard, workspaces)


class _Compiler:
    """One child process, kept for many kernels because Triton takes a second to start."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="triton-build-")
        self._log = Path(self._folder.name, "log")
        self._connection, theirs = Pipe()
        kept = {k: v for k, v in os.environ.items() if not k.startswith(_COMPILER_VARIABLES)}
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                # -P, or this folder's triton.py would hide the real one.
                [sys.executable, "-P", _WORKER, str(theirs.fileno()), self._folder.name],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                env=kept,
                pass_fds=[theirs.fileno()],
            )

    def compile(self, request: Json, where: str) -> tuple[bytes, Json]:
        """A failure ends the child, whose last words become the message."""
        self._log.write_bytes(b"")
        try:
            self._connection.send(request)
            result: tuple[bytes, Json] = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            said = self._log.read_text(errors="replace").strip()[-_LOG_CHARS:]
            self.close()
            raise BuildError(
                f"{where}: Triton refused {request['function']} in {request['module']}.py:\n"
                f"{said or f'the compiler ended with status {status}'}"
            ) from None
        return result

    def close(self) -> None:
        self._connection.close()
        self._process.wait()
        self._folder.cleanup()
