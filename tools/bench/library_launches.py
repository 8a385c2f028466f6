"""Prints, as JSON, the host seconds of `kernel[grid](...)` for three kinds of call."""

from __future__ import annotations

import json
import statistics
import time

import torch

_start = time.perf_counter()
import triton  # noqa: E402
import triton.language as tl  # noqa: E402

IMPORT_SECONDS = time.perf_counter() - _start
BURSTS, CALLS = 41, 400


@triton.jit
def short(left, right, out, count):
    tl.store(out, tl.load(left) * count + tl.load(right))


@triton.jit
def long(
    q, k, v, out, bias, batch, heads, length, width, q_step, k_step, v_step, out_step, scale,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr, HAS_BIAS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    tl.store(out, tl.load(q) * scale + tl.load(k) + batch)


def main() -> None:
    tuner = triton.autotune([triton.Config({"BLOCK": n}) for n in (32, 64)], key=["GROUP", "DEPTH"])
    tuned = triton.heuristics({"HAS_BIAS": lambda given: given["bias"] is not None})(tuner(long))
    q, k, v, out, bias = (torch.randn(128, device="cuda") for _ in range(5))
    calls = {
        "4 arguments": lambda: short[(1,)](q, k, out, 128),
        "19 arguments": lambda: long[(1,)](
            q, k, v, out, bias, 3, 16, 100, 64, 1, 64, 7, 9, 0.25, 4, 2, 1, True, 32
        ),
        "19 by keyword, behind autotune and heuristics": lambda: tuned[
            lambda given: (triton.cdiv(32, given["BLOCK"]),)
        ](
            q=q, k=k, v=v, out=out, bias=bias, batch=3, heads=16, length=100, width=64, q_step=1,
            k_step=64, v_step=7, out_step=9, scale=0.25, GROUP=4, DEPTH=2, SPLIT=1,
        ),
    }  # fmt: skip

    def burst(call) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - start) / CALLS

    medians = {
        name: statistics.median(burst(call) for _ in range(BURSTS)) for name, call in calls.items()
    }
    print(json.dumps({**medians, "import": IMPORT_SECONDS}))


if __name__ == "__main__":
    main()
