"""Runs one op of an unmodified Triton library, and prints its timings and result as JSON.

It imports nothing of artifact-loader. Many may start at once: each waits until all are ready, and
then has the machine to itself.
"""

from __future__ import annotations

import argparse
import fcntl
import hashlib
import json
import os
import pkgutil
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import log_softmax, logsigmoid

Step = Callable[[], list[torch.Tensor]]
LIGER = "liger_kernel.transformers.functional:liger_"


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def labels(count: int) -> torch.Tensor:
    return torch.randint(4096, (count,), device="cuda")


def step_of(op: Any, *inputs: Any, backward: bool = True, **options: Any) -> Step:
    """`op` may be a name. The gradients are those of the inputs that are floating tensors."""
    function = pkgutil.resolve_name(op) if isinstance(op, str) else op
    leaves = [
        x.requires_grad_()
        for x in inputs
        if backward and torch.is_tensor(x) and x.is_floating_point()
    ]

    def step() -> list[torch.Tensor]:
        out = function(*inputs, **options)
        out = out[0] if isinstance(out, tuple) else out
        return [out, *(torch.autograd.grad(out, leaves, torch.ones_like(out)) if leaves else ())]

    return step


def qkv(tokens: int, heads: int = 4, width: int = 64) -> list[torch.Tensor]:
    return [random(1, tokens, heads, width) for _ in "qkv"]


def gated_delta_rule(tokens: int, backward: bool) -> Step:
    decay = logsigmoid(random(1, tokens, 16, dtype=torch.float32))
    options = {"g": decay, "beta": random(1, tokens, 16).sigmoid(), "use_qk_l2norm_in_kernel": True}
    name = "fla.ops.gated_delta_rule:chunk_gated_delta_rule"
    return step_of(name, *qkv(tokens, 16, 128), backward=backward, **options)


def gla(tokens: int) -> Step:
    decay = logsigmoid(random(1, tokens, 8, 64))
    return step_of("fla.ops.gla:chunk_gla", *qkv(tokens, 8), decay, backward=False)


def liger_block(tokens: int) -> Step:
    norm, swiglu, loss = (
        pkgutil.resolve_name(f"liger_kernel.ops.{name}Function").apply
        for name in (
            "rms_norm:LigerRMSNorm",
            "swiglu:LigerSiLUMul",
            "cross_entropy:LigerCrossEntropy",
        )
    )
    wanted = labels(tokens)

    def block(x: torch.Tensor, weight: torch.Tensor, up: torch.Tensor) -> Any:
        return loss(swiglu(norm(x, weight, 1e-6), up * 1), wanted, None)

    return step_of(block, random(tokens, 4096), random(4096), random(tokens, 4096))


def llama(tokens: int) -> Step:
    """One training step of a small transformers model with Liger patched in."""
    import transformers
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 4096}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=4, attn_implementation="eager", **sizes
    )
    model = transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16).train()
    optimizer, text = torch.optim.AdamW(model.parameters()), labels(tokens)[None]

    def step() -> list[torch.Tensor]:
        loss = model(input_ids=text, labels=text).loss
        loss.backward()
        optimizer.step()
        return [loss, *model.parameters()]

    return step


def copied(name: str) -> Callable[..., Any]:
    """For an op that writes to its inputs."""
    op = pkgutil.resolve_name(name)
    return lambda *inputs: op(
        *(x * 1 if torch.is_tensor(x) and x.requires_grad else x for x in inputs)
    )


TIMED: dict[str, Callable[[int], Step]] = {
    "gdn": lambda tokens: gated_delta_rule(tokens, backward=False),
    "gdn_train": lambda tokens: gated_delta_rule(tokens, backward=True),
    "gla": gla,
    "liger": liger_block,
}
OTHERS: dict[str, Callable[[int], Step]] = {
    "recurrent_gla": lambda n: step_of(
        "fla.ops.gla:fused_recurrent_gla", *qkv(n), logsigmoid(random(1, n, 4, 64))
    ),
    "hgrn": lambda n: step_of(
        "fla.ops.hgrn:chunk_hgrn", random(2, n, 256), logsigmoid(random(2, n, 256))
    ),
    "attention": lambda n: step_of("fla.ops.attn:parallel_attn", *qkv(n)),
    "convolution": lambda n: step_of(
        "fla.modules.causal_conv1d.ops:causal_conv1d",
        random(2, n, 256),
        random(256, 4),
        activation="silu",
    ),
    "gated_norm": lambda n: step_of(
        "fla.modules.norm.fused_norm_gate:rms_norm_gated",
        random(n, 128),
        random(n, 128),
        random(128),
        None,
    ),
    "layer_norm": lambda n: step_of(
        f"{LIGER}layer_norm", random(n, 1000), random(1000), random(1000), 1e-6
    ),
    "geglu": lambda n: step_of(copied(f"{LIGER}geglu"), random(n, 2048), random(n, 2048)),
    "softmax": lambda n: step_of(f"{LIGER}softmax", random(n, 777)),
    "dyt": lambda n: step_of(f"{LIGER}dyt", random(n, 512), random(1), random(512), random(512)),
    "group_norm": lambda n: step_of(
        f"{LIGER}group_norm", random(1, 8, n), random(8), random(8), 8, 2, 1e-6
    ),
    "kl_div": lambda n: step_of(
        lambda x, y=log_softmax(random(n, 512), -1).exp(): copied(f"{LIGER}kl_div")(x, y),  # noqa: B008
        log_softmax(random(n, 512), -1),
    ),
    "linear_loss": lambda n: step_of(
        f"{LIGER}fused_linear_cross_entropy", random(n, 256), random(4096, 256), labels(n)
    ),
    "mlp": lambda n: step_of(
        pkgutil.resolve_name("liger_kernel.ops.mlp:LigerMLPFunction").apply,
        *(random(*shape) / 8 for shape in [(1, n, 256), (512, 256), (512, 256), (256, 512)]),
    ),
    "llama": llama,
}


def timed(step: Step) -> tuple[float, float, list[torch.Tensor]]:
    """The seconds until the GPU is done, those until the call returns, and the result."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = step()
    host = time.perf_counter() - start
    torch.cuda.synchronize()
    return time.perf_counter() - start, host, result


def gpu_microseconds(step: Step, calls: int = 20) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*TIMED, *OTHERS])
    parser.add_argument("--host", action="store_true", help="also time later calls")
    parser.add_argument("--sizes", type=int, nargs="*", default=[], help="token counts to profile")
    parser.add_argument("--lock", type=int, help="an open file, on which it holds a shared lock")
    args = parser.parse_args()
    make = (TIMED | OTHERS)[args.name]

    torch.manual_seed(0)
    torch.zeros(1, device="cuda")
    step = make(256)
    report: dict[str, Any] = {"gpu": {}}
    steps = {}
    for tokens in args.sizes:
        try:
            timed(steps.setdefault(tokens, make(tokens)))
        except Exception as error:
            report["gpu"][tokens] = str(error)
    if args.lock:
        fcntl.flock(args.lock, fcntl.LOCK_EX)
    for tokens in steps.keys() - report["gpu"].keys():
        report["gpu"][tokens] = gpu_microseconds(steps[tokens])
    report["first"], _, result = timed(step)
    if args.host:
        report["host"] = statistics.median(timed(step)[1] for _ in range(100))
    arrays = (x.detach().float().cpu().numpy().tobytes() for x in result)
    report["result"] = hashlib.sha256(b"".join(arrays)).hexdigest()[:16]
    print(json.dumps(report), flush=True)
    os._exit(0)  # The next process waits for this one's end.


if __name__ == "__main__":
    main()
