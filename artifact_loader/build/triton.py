"""Compiles Triton kernels ahead of time, for NVIDIA and AMD, with no GPU."""

from __future__ import annotations

import functools
from typing import Any

from artifact_loader.build import triton_worker
from artifact_loader.build.compiling import Builder, Built
from artifact_loader.build.spec import BuildJob, TritonBuild
from artifact_loader.build.triton_signature import KernelSignature, fixed
from artifact_loader.build.triton_sources import read_sources
from kernel_meta import limits
from kernel_meta.arch import parse_target
from kernel_meta.errors import BuildError, InputError
from kernel_meta.model import Json
from kernel_meta.userfiles import as_list

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu", "enable_fp_fusion")
_SWIZZLE_BYTES = (0, 32, 64, 128)
_TENSOR_MEMORY_COLUMNS = {"sm_107a": 576}  # The other chips that have any have 512.


class TritonBuilder(Builder):
    fingerprint = staticmethod(triton_worker.fingerprint)
    compile = staticmethod(triton_worker.compile_kernel)

    def __init__(self) -> None:
        self._read_sources = functools.cache(read_sources)

    def split(self, job: BuildJob[TritonBuild]) -> list[BuildJob[TritonBuild]]:
        """Triton settles `is None` as it compiles, so each set of absent tensors needs a build."""
        names = sorted(self.plan(job)[0].nullable)
        if 2 ** len(names) > limits.OP_KERNELS:
            raise InputError(
                f"{job.where}: the kernel compares {', '.join(names)} with None, which takes over "
                f'{limits.OP_KERNELS} builds; pass "null" for those that are never given'
            )
        jobs = [job]
        for name in names:
            jobs = [_narrowed(one, name, given) for one in jobs for given in (True, False)]
        return jobs

    def request(self, job: BuildJob[TritonBuild]) -> Json:
        signature, request = self.plan(job)
        _described(job, signature.params)
        return request

    def finish(self, job: BuildJob[TritonBuild], image: bytes, facts: Json) -> Built:
        return _built(job, self.plan(job)[0], image, facts)

    def plan(self, job: BuildJob[TritonBuild]) -> tuple[KernelSignature, dict[str, Any]]:
        """Gives how the launch maps to the function's arguments, and the compiler's request."""
        paths = tuple(job.folder / p for p in [job.fill(job.build.triton), *job.build.include])
        sources, function = self._read_sources(paths[0], paths[1:]), job.fill(job.build.function)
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


def _narrowed(job: BuildJob[TritonBuild], tensor: str, given: bool) -> BuildJob[TritonBuild]:
    before = job.description.get("when", 1)
    test = tensor if given else f"not {tensor}"
    when = test if before == 1 else f"({before or 0}) and {test}"
    job = job._replace(description={**job.description, "when": when})
    if given:
        return job
    return job._replace(where=f"{job.where} without {tensor}", absent=(*job.absent, tensor))


def _target(job: BuildJob[TritonBuild]) -> tuple[str, str | int, int]:
    """Gives Triton's back end, architecture and warp size."""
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
    columns = _TENSOR_MEMORY_COLUMNS.get(job.arch, 512)
    if (facts.get("tmem_size") or 0) > columns:
        raise BuildError(
            f"{job.where}: the kernel needs {facts['tmem_size']} columns of tensor memory, and a "
            f"multiprocessor has {columns}; use smaller tiles"
        )
    params: list[Any] = []
    maps = iter(facts.get("tensordesc_meta") or [])
    for param in signature.params:
        if "tensor_map" not in param:
            params.append(param)
        elif chosen := next(maps, None):
            if chosen["fp4_padded"]:
                raise BuildError(
                    f"{job.where}: Triton wants {param['tensor_map']} in a tensor map that pads "
                    "4-bit values, which the runner does not make; pass it as a pointer, or make "
                    "the descriptor in the kernel"
                )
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
        workspaces.append({"name": f"triton_scratch_{job.number}", "bytes": size})
    # Triton ends every parameter list with its own scratch memory and that of its profiler.
    params += [workspaces[0]["name"] if workspaces else "null", "null"]
    guard = " and ".join(dict.fromkeys(signature.guards))
    built = Built(image, facts["name"], description, facts["shared"], guard, workspaces)
    # Every Triton kernel declares dynamic shared memory, and Triton has said how much it uses.
    compiler = f"Triton {facts['triton_version']}"
    return built._replace(traits={"dynamic_shared": False}, compiler=compiler)
