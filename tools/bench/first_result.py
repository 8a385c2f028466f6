"""The wait for a first result in a new process, beside fla-core and beside Triton's JIT.

Run tools/publish-reference first. Each process has torch, a CUDA context and its inputs before the
clock starts. Then it imports what it needs, calls once and waits for the GPU. Every cache is empty,
and our store is served over loopback HTTP. Python's bytecode is in place for all, as pip leaves it.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import statistics
import sys
import tempfile
from typing import Any

import torch

from tools.bench import workloads
from tools.bench.harness import REPOSITORY, run_measured, seconds_of, show

ROUNDS = 3
INPUTS = {
    "gdn_prefill": functools.partial(workloads.delta_rule, 1, 8192),
    "fmha": functools.partial(workloads.attention, 4, 16, 4096, 128, causal=True),
    "batched_gemm": functools.partial(workloads.gemm, 8, 4096, 4096, 4096),
}


def until_done(work: Any) -> float:
    return seconds_of(lambda: (work(), torch.cuda.synchronize()))


def ours(name: str, inputs: workloads.Arguments) -> float:
    def call() -> None:
        from artifact_loader import Registry

        Registry(workloads.MANIFEST)[name](**inputs)

    return until_done(call)


def jit(name: str, inputs: workloads.Arguments) -> float:
    importing = seconds_of(lambda: importlib.import_module("triton"))
    # Reading family.toml is not counted: a user of the JIT would have written a launcher instead.
    from artifact_loader.build.spec import read_spec
    from tools.triton_jit import JitFamily

    gpu = torch.cuda.get_device_properties()
    arch = f"sm_{gpu.major}{gpu.minor}a" if gpu.major >= 9 else "sm_80"
    family = JitFamily(read_spec(REPOSITORY / "families" / name), arch, gpu.multi_processor_count)
    return importing + until_done(lambda: family(**inputs))


def fla(name: str, inputs: workloads.Arguments) -> float:
    return until_done(lambda: workloads.fla_delta_rule(inputs)())


CALLERS = {caller.__name__: caller for caller in (ours, jit, fla)}


def in_new_process(caller: str, name: str, **environment: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"ARTIFACT_LOADER_CACHE": f"{folder}/ours", "TRITON_CACHE_DIR": f"{folder}/triton"}
        command = [sys.executable, "-m", __spec__.name, "--child", caller, name]
        return float(run_measured(command, caches | environment).output.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--no-fla", action="store_true", help="fla takes over a minute")
    parser.add_argument("--fla-cache", help="a new folder in which to keep what fla compiles")
    args = parser.parse_args()
    if args.child:
        caller, name = args.child
        inputs = INPUTS[name]()
        torch.cuda.synchronize()
        print(CALLERS[caller](name, inputs))
        return

    # It imports the package, which a child must do inside its timing.
    from tools.bench.http_store import http_store

    with http_store(REPOSITORY / "build/store") as url, tempfile.TemporaryDirectory() as bytecode:
        os.environ.update(
            ARTIFACT_LOADER_STORES=url,
            PYTHONDONTWRITEBYTECODE="",
            PYTHONPYCACHEPREFIX=bytecode,
        )
        in_new_process("ours", "batched_gemm")
        in_new_process("jit", "batched_gemm")
        if not args.no_fla:
            run_measured([sys.executable, "-c", "import fla.ops.gated_delta_rule"])
        for name in INPUTS:
            seconds = statistics.median(in_new_process("ours", name) for _ in range(ROUNDS))
            show(f"first {name}, Triton's JIT", seconds, "s", in_new_process("jit", name), 1 / 10)
            if name == "gdn_prefill" and not args.no_fla:
                kept = {"TRITON_CACHE_DIR": args.fla_cache} if args.fla_cache else {}
                show(f"first {name}, fla", seconds, "s", in_new_process("fla", name, **kept), 0.01)


if __name__ == "__main__":
    main()
