import os

import triton
import triton.language as tl

from toy import sizes

FACTOR = tl.constexpr(2)
benchmarks = []
seen = []


@triton.jit
def shifted(x):
    return x * FACTOR + sizes.OFFSET


@triton.jit
def negated(x):
    return -x


@triton.jit
def rows(x, out, bias, stride, count, columns, scale, BLOCK: tl.constexpr = 512):
    at = tl.arange(0, BLOCK)
    row = tl.program_id(0)
    values = shifted(tl.load(x + row * stride + at, at < columns)) * scale
    if bias is not None:
        values += tl.load(bias)
    tl.store(out + row * stride + at, values / count, at < columns)


@triton.jit(do_not_specialize=["small"])
def scalars(
    out, flag, small: tl.int8, wide, half: tl.float16, brain: tl.bfloat16, double: tl.float64
):
    total = flag.to(tl.float32) + small + wide + half.to(tl.float32) + brain.to(tl.float32)
    tl.store(out, total + double.to(tl.float32))


@triton.jit
def generic(pair, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr, MODE: tl.constexpr):
    x, step = pair
    value = ACTIVATION(tl.load(x + step).to(DTYPE))
    tl.store(x, value if MODE == "plain" else value + 1)


@triton.jit
def described(source, out, BLOCK: tl.constexpr):
    target = tl.make_tensor_descriptor(out, [BLOCK, BLOCK], [BLOCK, 1], [BLOCK, BLOCK])
    target.store([0, 0], source.load([0, 0]))


def time_it(call, quantiles):
    """The configuration named by TOY_BEST wins."""
    call()
    benchmarks.append(seen[-1])
    return [0.0 if seen[-1] == ("hook", int(os.environ.get("TOY_BEST", "64"))) else 1.0] * 3


def hook(arguments):
    seen.append(("hook", arguments["TILE"]))


def small_enough(configs, named, **more):
    return [config for config in configs if config.kwargs["TILE"] <= {**named, **more}["limit"]]


@triton.heuristics({"HAS_BIAS": lambda arguments: arguments["bias"] is not None})
@triton.autotune(
    [triton.Config({"TILE": tile}, num_warps=tile // 32, pre_hook=hook) for tile in (32, 64, 128)],
    key=["count"],
    prune_configs_by={"early_config_prune": small_enough},
    do_bench=time_it,
)
@triton.jit(do_not_specialize=["count", "limit"])
def tuned(x, bias, count, limit, HAS_BIAS: tl.constexpr, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    values = tl.load(x + at, at < count)
    if HAS_BIAS:
        values += tl.load(bias)
    tl.store(x + at, values, at < count)
