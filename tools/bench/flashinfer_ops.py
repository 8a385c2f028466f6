"""One process of `flashinfer_modules`: it calls an op of unmodified FlashInfer, and prints JSON.

Usage: NAME [LOCK]. All processes hold the lock shared as they start, and then take turns with it.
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

NAMES = ("norm", "sampling", "decode", "prefill", "gdn")
_ROUNDS, _CALLS = 30, 20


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


def main(name: str, lock: str = "") -> None:
    import torch

    op = make_op(name)
    torch.cuda.synchronize()
    if lock:
        fcntl.flock(int(lock), fcntl.LOCK_UN)
        fcntl.flock(int(lock), fcntl.LOCK_EX)
    start = time.perf_counter()
    result = op()
    torch.cuda.synchronize()
    first, later = time.perf_counter() - start, []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS):
            op()
        later.append((time.perf_counter() - start) / _CALLS)
        torch.cuda.synchronize()
    digest = hashlib.sha256(result.float().cpu().numpy().tobytes()).hexdigest()
    print(json.dumps({"first": first, "host": min(later), "result": digest}), flush=True)
    if lock:
        os._exit(0)  # The turn lasts until the GPU's context is gone, so it ends quickly.


if __name__ == "__main__":
    main(*sys.argv[1:])
