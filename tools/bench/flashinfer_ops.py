"""One process of `flashinfer_modules`: it calls an op of unmodified FlashInfer, and prints JSON.

Usage: NAME [LOCK [MANIFEST]]. All processes hold the lock shared as they start, and then take
turns with it. Given a manifest, it times later calls in place of the first.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from tools.bench.harness import alternating_medians

NAMES = ("norm", "sampling", "decode", "prefill", "gdn")
_ROUNDS, _CALLS = 500, 10


def make_op(name: str) -> Callable[[], Any]:
    import flashinfer
    import torch

    torch.manual_seed(0)
    tokens, heads, size = 512, 16, 128
    q, k, v = torch.randn(3, tokens, heads, size, device="cuda", dtype=torch.bfloat16)
    rows, one, small_k = q.view(tokens, -1), q[0], k / 16
    weight, probabilities = rows[0].clone(), rows.float().softmax(-1)
    ends = torch.tensor([0, tokens], device="cuda")
    return {
        "norm": lambda: flashinfer.norm.rmsnorm(rows, weight),
        "sampling": lambda: flashinfer.sampling.top_k_renorm_probs(probabilities, 5),
        "decode": lambda: flashinfer.single_decode_with_kv_cache(one, k, v),
        "prefill": lambda: flashinfer.single_prefill_with_kv_cache(q, k, v, causal=True),
        "gdn": lambda: flashinfer.chunk_gated_delta_rule(q, small_k, v, cu_seqlens=ends),
    }[name]


def first_result(op: Callable[[], Any]) -> dict[str, Any]:
    import torch

    start = time.perf_counter()
    result = op()
    torch.cuda.synchronize()
    seconds, data = time.perf_counter() - start, result.float().cpu().numpy().tobytes()
    return {"first": seconds, "result": hashlib.sha256(data).hexdigest()}


def host_times(served: Callable[[], Any], stock: Callable[[], Any]) -> dict[str, Any]:
    """The two take turns in short bursts, on one core."""
    import torch

    def burst(op: Callable[[], Any]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            op()
        return (time.perf_counter() - start) / _CALLS

    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    host = alternating_medians(_ROUNDS, lambda: burst(served), lambda: burst(stock))
    owners: list[str] = []
    sys.setprofile(lambda frame, *_: owners.append(frame.f_globals.get("__name__", "")))
    served()
    sys.setprofile(None)
    return {"host": host, "our frames": sum(name.startswith("artifact_loader") for name in owners)}


def served_twin(name: str, manifest: str) -> Callable[[], Any]:
    """Processes differ by 5% in host time, so FlashInfer is imported again in this one, served."""
    import artifact_loader

    for module in [one for one in sys.modules if one.partition(".")[0] == "flashinfer"]:
        del sys.modules[module]
    artifact_loader.install(manifest)
    return make_op(name)


def main(name: str, lock: str = "", manifest: str = "") -> None:
    import torch

    op, twin = make_op(name), None
    if manifest:
        op()
        twin = served_twin(name, manifest)
    torch.cuda.synchronize()
    if lock:
        fcntl.flock(int(lock), fcntl.LOCK_UN)
        fcntl.flock(int(lock), fcntl.LOCK_EX)
    print(json.dumps(host_times(twin, op) if twin else first_result(op)), flush=True)
    if lock:
        os._exit(0)  # The turn lasts until the GPU's context is gone, so it ends quickly.


if __name__ == "__main__":
    main(*sys.argv[1:])
