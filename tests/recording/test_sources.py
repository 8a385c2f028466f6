"""The description of a function is its key, so each fact must reach it, and come back from it."""

import collections
import enum
import importlib
import itertools
import json
import sys

import pytest
import torch
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from artifact_loader.triton.recipes import Unsupported, encode, words
from artifact_loader.triton.sources import Rebuilt, Source

Pair = collections.namedtuple("Pair", "left right")
Mode = enum.IntEnum("Mode", "FAST EXACT")
HEAD = "import enum, math, numpy, triton, types, typing, triton.language as tl\n"
_numbers = itertools.count()

leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.sampled_from([tl.float16, tl.bfloat16, tl.pointer_type(tl.int8), torch.half, tl.sum, *Mode]),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.builds(Pair, inner, inner),
        st.builds(tl.constexpr, st.integers()),
    ),
    max_leaves=6,
)


@pytest.fixture
def define(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def kernel_of(text):
        name = f"defined_{next(_numbers)}"
        (tmp_path / f"{name}.py").write_text(HEAD + text)
        importlib.invalidate_caches()
        kernel = importlib.import_module(name).kernel
        del sys.modules[name]
        return kernel

    return kernel_of


@given(values)
def test_a_constant_survives_json(value):
    described = Source().constant(value)
    rebuilt = Rebuilt.__new__(Rebuilt).value(json.loads(encode(described)))
    assert repr(rebuilt) == repr(value)
    assert encode(Source().constant(rebuilt)) == encode(described)
    assert len(words({"name": described}).split()) == 1


@pytest.mark.parametrize(
    ("text", "one", "other"),
    [
        ("T = {}\n@triton.jit\ndef kernel(x): return x.to(T)", "tl.float16", "tl.bfloat16"),
        ("f = {}\n@triton.jit\ndef kernel(x): return f(x)", "tl.exp", "tl.exp2"),
        ("N = tl.constexpr({})\n@triton.jit\ndef kernel(x):\n N = N + 1", "1", "True"),
        ("tl.act = tl.{}\n@triton.jit\ndef kernel(x): return tl.act(x)", "exp", "sin"),
        ("M = tl.{}\n@triton.jit\ndef kernel(x): return M.exp(x)", "math", "extra.cuda.libdevice"),
        ("N = tl.constexpr(numpy.float{}(1))\n@triton.jit\ndef kernel(x): return N", "32", "64"),
        (
            "class P(typing.NamedTuple):\n n: int = {}\n"
            "@triton.constexpr_function\ndef kernel(): return P().n",
            "2",
            "3",
        ),
        ("N = {}\n@triton.jit\ndef kernel(N: tl.constexpr = N): pass", "1", "2"),
        ("class C:\n N = tl.constexpr({})\n@triton.jit\ndef kernel(x): return C.N", "0.0", "-0.0"),
        (
            "M = enum.Enum('M', '{}')\n@triton.jit\ndef kernel(x): return M.A.value",
            "A B",
            "B A",
        ),
        (
            "def make(N):\n @triton.jit\n def inner(x): return N\n return inner\n"
            "kernel = make(tl.constexpr({}))",
            "1",
            "2",
        ),
        (
            "N = {}\n@triton.constexpr_function\ndef size(): return math.ceil(N)\n"
            "@triton.jit\ndef kernel(x): return size()",
            "1",
            "2",
        ),
        (
            "@triton.jit(noinline={})\ndef odd(x): return kernel(x)\n"
            "@triton.jit\ndef kernel(x): return odd(x) + kernel(x)",
            "True",
            "False",
        ),
    ],
)
def test_each_fact_changes_the_digest_and_is_rebuilt(define, text, one, other):
    first, again, changed = (Source(define(text.format(value))) for value in (one, one, other))
    assert first.digest == again.digest != changed.digest
    assert Source(Rebuilt(json.loads(encode(first.functions))).kernel).digest == first.digest


def test_a_global_that_a_kernel_cannot_see_plays_no_part(define):
    text = "x = y = {}\n@triton.jit\ndef kernel(x):\n y = x\n return y"
    assert len({Source(define(text.format(one))).digest for one in ("object()", 1, "types")}) == 1


@pytest.mark.parametrize(
    "text",
    [
        "C = tl.constexpr(object())\n@triton.jit\ndef kernel(x): return C",
        "class M(enum.Enum):\n A = 1\n n = property(len)\n@triton.jit\ndef kernel(x): return M.A.n",
        "m = types.ModuleType('m')\n@triton.jit\ndef kernel(x): return getattr(m, 'N')",
        "@triton.constexpr_function\ndef kernel():\n import os\n return os.getpid()",
    ],
)
def test_what_cannot_be_described_is_refused(define, text):
    with pytest.raises(Unsupported):
        Source(define(text))
