"""Arguments, dispatch and outputs."""

import gc
import struct
import sys
import weakref

import numpy
import pytest
import torch

from artifact_loader.runtime import DeviceArray
from kernel_meta.arch import Device
from kernel_meta.columns import Column
from kernel_meta.errors import AmbiguousRequest, KernelNotFound, LaunchError
from tests.support.launching import SmallFamily
from tests.support.stand_in import on_gpu, pointer

ATTENTION = """
[call]
args = [
  { name = "q", dtype = "fp32", shape = ["batch", "*q_len", "head_dim"] },
  { name = "pages", dtype = "int32", shape = ["batch + 1", "page_size"], optional = true },
  { name = "causal" },
  { name = "window", type = "int", default = 0, min = 0, max = 1000 },
  { name = "scale", type = "float", default = "1 / sqrt(head_dim)" },
  { name = "with_lse", type = "bool", default = false },
  { name = "out", dtype = "out_dtype", shape = ["batch", "*q_len", "half"], output = true },
  {name="lse", dtype="fp32", shape=["*q_len"], output=true, when="with_lse", zeroed=true},
]
checks = [{ that = "q.ndim < 5", message = "q has too many dimensions" }, "window % 2 == 0"]
let = { mask = "'sliding' if window else 'none'", paged = "pages", half = "head_dim // 2" }
[[launch.kernels]]
grid = "batch"
block = 32
params = [
  "pages", "lse", { f64 = "scale * 2" }, { bool = "causal" },
  { i8 = "7 if mask == 'sliding' else -1" },
]
"""
COLUMNS = [
    Column("causal", "bool", default=False),
    Column("mask", "str"),
    Column("paged", "bool"),
    Column("out_dtype", "dtype", default="fp32"),
]
ENTRIES = [
    {"causal": causal, "mask": mask, "paged": paged, "out_dtype": out_dtype}
    for causal in (False, True)
    for mask in ("none", "sliding")
    for paged in (False, True)
    for out_dtype in ("fp32", "bf16")
]


@pytest.fixture
def attention():
    return SmallFamily(ATTENTION, COLUMNS, ENTRIES)


def half(*shape):
    return on_gpu(torch.zeros(shape, dtype=torch.float16))


def test_a_call_resolves_loads_and_launches(gpu, norm, inputs):
    out = norm.call(*inputs, eps=0.5)
    assert (type(out), out.shape, out.dtype) == (DeviceArray, (3, 64), "fp16")
    assert norm.requests == [(Device("sm_90", 13000), {"dtype": "fp16", "hidden": 64, "rows": 3})]
    (launch,) = gpu.take()
    assert (launch.symbol, launch.grid, launch.block) == ("k0_0", [3, 1, 1], [32, 1, 1])
    scalars = [struct.pack("i", 64), struct.pack("f", 0.5)]
    assert launch.params == [*map(pointer, (*inputs, out)), *scalars]


def test_changing_shapes_miss_only_when_a_guard_changes(gpu, norm):
    for rows in range(1, 200):
        norm.call(gpu.tensor((rows, 64), "bf16"), gpu.tensor((64,), "bf16"))
    assert [request["rows"] for _, request in norm.requests] == [1, 101]
    assert [launch.symbol for launch in gpu.take()] == ["k0_2"] * 100 + ["k0_3"] * 99


def test_a_keyword_forces_a_tuning_column(gpu, norm, inputs):
    norm.call(*inputs, tile=4)
    norm.call(*inputs, tile=numpy.int64(1), dtype=torch.float16)
    norm.call(*inputs, **{"".join(["ti", "le"]): None})
    assert [launch.symbol for launch in gpu.take()] == ["k0_1", "k0_0", "k0_0"]


def test_a_miss_is_the_resolvers_error(gpu, norm):
    for _ in range(2):
        with pytest.raises(KernelNotFound, match="hidden"):
            norm.call(gpu.tensor((1, 32), "fp16"), gpu.tensor((32,), "fp16"))
    assert len(norm.requests) == 2 and not norm.reads


def test_a_column_that_changes_the_result_is_never_guessed(gpu):
    text = ATTENTION.replace(', paged = "pages"', "")
    family = SmallFamily(text, COLUMNS, ENTRIES)
    with pytest.raises(AmbiguousRequest, match="paged"):
        family.call(gpu.tensor((2, 4, 16)))


def test_torch_tensors_use_torchs_stream_and_allocator(gpu, norm):
    x = half(2, 5, 128)[..., :64]
    gpu.set_torch_stream(0x7000)
    try:
        out = norm.call(x, half(64))
    finally:
        gpu.set_torch_stream(0)
    (launch,) = gpu.take()
    assert (out.shape, out.dtype, out.is_contiguous()) == (x.shape, torch.float16, True)
    assert (launch.stream, launch.grid[0]) == (0x7000, 10)
    assert launch.params[2:4] == [pointer(out), struct.pack("i", 128)]


def test_a_passed_output_is_returned_and_no_reference_leaks(gpu, norm):
    x, weight, out = half(3, 64), half(64), half(3, 64)
    before = [sys.getrefcount(one) for one in (x, weight, out)]
    for _ in range(5):
        assert norm.call(x, weight, out=out) is out
        with pytest.raises(LaunchError):
            norm.call(x, weight, -1.0, out)
    assert [sys.getrefcount(one) for one in (x, weight, out)] == before
    allocated = weakref.ref(norm.call(x, weight))
    assert allocated() is None


def test_the_stream_keyword_takes_a_handle_or_an_object(gpu, norm, inputs):
    class Stream:
        def __cuda_stream__(self):
            return 0, 0x9000

    norm.call(*inputs, stream=0x8000)
    norm.call(*inputs, stream=Stream())
    assert [launch.stream for launch in gpu.take()] == [0x8000, 0x9000]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"x": torch.zeros(3, 64).half()}, "x is on the CPU"),
        (lambda: {"x": numpy.zeros((3, 64), "f2")}, "x is on the CPU"),
        (lambda: {"x": [1.0]}, "x must be a tensor, not list"),
        (lambda: {"x": None}, "the argument x is missing"),
        (lambda: {"x": None, "weight": None}, "the argument x is missing"),
        (lambda: {"x": half()}, r"x has 0 dimensions, but must be \[\*rows, hidden\]"),
        (lambda: {"x": half(3, 65)[:, 1:]}, "x must have strides that are multiples of 16 bytes"),
        (lambda: {"x": half(3, 72)[:, 1:65]}, "x must be aligned to 16 bytes"),
        (lambda: {"x": half(64, 8).T}, "x must be contiguous in its last dimension"),
        (lambda: {"x": half(4, 4, 64)[:, :2]}, r"x has strides that do not fold into \*rows"),
        (lambda: {"x": on_gpu(torch.zeros(3, 64, dtype=torch.complex64))}, "x has a dtype"),
        (lambda: {"x": torch.zeros(3, 64).to_sparse()}, "x cannot be read as a tensor"),
        (lambda: {"weight": half(63)}, r"weight must be \[hidden\] with hidden = 64, but has 63"),
        (lambda: {"weight": half(64).bfloat16()}, "weight is bf16, but dtype is fp16"),
        (lambda: {"weight": half(128)[::2]}, "weight must be contiguous"),
        (lambda: {"out": half(4, 64)}, r"out must be .* with \*rows = 3, but has 4"),
        (lambda: {"out": half(1, 64).expand(3, 64)}, "out must be contiguous"),
        (lambda: {"eps": -1}, "eps must be at least 0, not -1"),
        (lambda: {"eps": float("nan")}, "eps must be at least 0, not nan"),
        (lambda: {"eps": 1e300}, "eps is 1e\\+300, which is too large"),
        (lambda: {"eps": "small"}, "eps cannot be 'small'"),
        (lambda: {"tile": 1.5}, "tile cannot be 1.5"),
        (lambda: {"tile": 1 << 70}, "tile cannot be"),
        (lambda: {"dtype": []}, r"dtype cannot be \[\]"),
        (lambda: {"dtype": "bfloat16"}, "x is fp16, but dtype is bf16"),
        (lambda: {"epz": 1}, "no argument or column 'epz'; did you mean 'eps'"),
        (lambda: {"stream": 7}, "stream=7 is not the handle"),
        (lambda: {"stream": "default"}, "stream must be a stream"),
    ],
)
def test_a_bad_argument_is_named_and_launches_nothing(gpu, norm, changes, message):
    for function in (norm.call, norm.load(norm.rows[0])):
        with pytest.raises(LaunchError, match=message):
            function(**{"x": half(3, 64), "weight": half(64), **changes()})
    assert gpu.take() == []


def test_arguments_bind_as_in_python(norm, inputs):
    with pytest.raises(LaunchError, match="op: x is given twice"):
        norm.call(*inputs, x=inputs[0])
    with pytest.raises(LaunchError, match="takes 4 arguments by position, not 5"):
        norm.call(*inputs, 1.0, None, 4)


def test_tensors_on_two_gpus_are_refused(gpu, norm, inputs):
    with pytest.raises(LaunchError, match="weight is on GPU 1, but x is on GPU 0"):
        norm.call(inputs[0], gpu.tensor((64,), "fp16", device=1))


def test_a_stride_that_is_never_stepped_passes_and_reads_as_zero(gpu, norm):
    norm.call(half(1, 65)[:, :64], half(64))
    assert gpu.take()[0].params[3] == bytes(4)


def test_an_empty_grid_launches_nothing(gpu, norm):
    assert norm.call(half(2, 0, 64), half(64)).shape == (2, 0, 64)
    assert gpu.take() == []


def test_a_grid_past_the_limit_is_refused(gpu, norm):
    class Huge:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **_):
            return real.__dlpack__()

    real = gpu.tensor((1, 64), "fp16")
    real.shape = (1 << 33, 64)
    with pytest.raises(LaunchError, match=r"grid\[0\] is 2147483648, outside 1 to 2147483647"):
        norm.call(Huge(), gpu.tensor((64,), "fp16"), out=Huge())


def test_a_loaded_entry_takes_only_its_own_calls(gpu, norm, inputs):
    kernel = norm.load(norm.rows[0])
    kernel(*inputs)
    with pytest.raises(LaunchError, match="this entry is for dtype=fp16, but the call has bf16"):
        kernel(gpu.tensor((3, 64), "bf16"), gpu.tensor((64,), "bf16"))
    with pytest.raises(LaunchError, match=r"this entry needs rows <= 100 \(rows=101\)"):
        kernel(gpu.tensor((101, 64), "fp16"), inputs[1])
    with pytest.raises(LaunchError, match="this entry is for tile=1, but the call has 4"):
        kernel(*inputs, tile=4)
    assert len(gpu.take()) == 1


def test_a_loaded_entry_supplies_the_columns_that_were_left_out(gpu, attention):
    row = next(r for r in attention.rows if r.values == ENTRIES[0] | {"causal": True})
    attention.load(row)(gpu.tensor((2, 4, 16)))
    assert gpu.take()[0].params[3] == b"\1"
    paged = next(r for r in attention.rows if r.values == ENTRIES[0] | {"paged": True})
    with pytest.raises(LaunchError, match="is for paged=true, but the call has false"):
        attention.load(paged)(gpu.tensor((2, 4, 16)))


def test_defaults_and_derived_columns(gpu, attention):
    out = attention.call(gpu.tensor((2, 16)))
    request = attention.requests[0][1]
    assert out.shape == (2, 8)
    assert {name: request[name] for name in ENTRIES[0]} == ENTRIES[0]
    assert (request["q_len"], request["page_size"], request["paged"]) == (1, 0, False)
    assert gpu.take()[0].params == [bytes(8), bytes(8), struct.pack("d", 0.5), b"\0", b"\xff"]


def test_optional_tensors_and_outputs(gpu, attention):
    pages = gpu.tensor((3, 5), "int32")
    out, lse = attention.call(
        gpu.tensor((2, 3, 4, 16)), pages, numpy.True_, 2, with_lse=True, out_dtype="BFloat16"
    )
    assert (out.shape, out.dtype, lse.shape) == ((2, 3, 4, 8), "bf16", (3, 4))
    assert not lse.to_numpy().any()
    fill, launch = gpu.take()
    assert (fill.address, fill.bytes) == (lse.address, 48)
    assert launch.params[:2] + launch.params[3:] == [pointer(pages), pointer(lse), b"\1", b"\7"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda t: {"window": 3}, r"must have window % 2 == 0 \(window=3\)"),
        (lambda t: {"window": 1002}, "window must be at most 1000"),
        (lambda t: {"causal": 2}, "causal must be at most 1"),
        (lambda t: {"causal": "maybe"}, "causal takes bool values"),
        (lambda t: {"mask": "sliding"}, "mask follows from the other arguments"),
        (lambda t: {"q": t((1, 1, 1, 1, 16))}, "q has too many dimensions"),
        (lambda t: {"pages": t((2, 5), "int32")}, r"with batch \+ 1 = 3, but has 2"),
        (
            lambda t: {"pages": t((3, 5), "int64")},
            "pages is int64, but its declared dtype is int32",
        ),
        (lambda t: {"lse": t((4,))}, "lse was passed, but needs with_lse"),
        (lambda t: {"q": t((2, 4, 0))}, r"scale \* 2 divides by zero"),
    ],
)
def test_the_signatures_rules_hold(gpu, attention, changes, message):
    with pytest.raises(LaunchError, match=message):
        attention.call(**{"q": gpu.tensor((2, 4, 16)), **changes(gpu.tensor)})
    assert gpu.take() == []


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("e4m3", torch.float8_e4m3fn), ("e2m1", torch.float4_e2m1fn_x2), ("bool", torch.bool)],
)
def test_narrow_dtypes_and_any_strides(gpu, name, dtype):
    family = SmallFamily(f"""
    call.args = [
      {{ name = "b", dtype = "{name}", shape = ["k", "n"], strided = "any", align = 16 }},
      {{ name = "out", dtype = "{name}", shape = ["n"], output = true }},
    ]
    [[launch.kernels]]
    grid = 1
    block = 1
    params = [{{ u8 = "b.stride[0]" }}, {{ u8 = "b.stride[1]" }}]
    """)
    b = on_gpu(torch.empty(16, 32, dtype=dtype))
    assert family.call(b).dtype == family.call(b.T).dtype == dtype
    assert [b"".join(launch.params) for launch in gpu.take()] == [b"\x20\x01", b"\x01\x20"]


def test_a_family_that_is_dropped_is_collected(make_norm, inputs):
    family = make_norm()
    family.call(*inputs)
    reference = weakref.ref(family)
    del family
    gc.collect()
    assert reference() is None


def test_a_device_array_keeps_its_bits(gpu):
    values = numpy.arange(12, dtype=">u2").reshape(3, 4).T
    array = DeviceArray.from_numpy(values, "bfloat16")
    assert (array.dtype, array.to_numpy().tolist()) == ("bf16", values.tolist())
    with pytest.raises(LaunchError, match="differ in size"):
        DeviceArray.from_numpy(values, "fp32")
    gc.collect()
    freed = gpu.count("cuMemFree_v2")
    del array
    assert gpu.count("cuMemFree_v2") == freed + 1


TWINS = ["v1_tile_4b", "v2_tile_40"]  # Their hashes are equal.
BY_TEXT = f"""
call.args = [{{ name = "x", dtype = "fp32", shape = ["rows"] }}]
launch.kernels = [{{ grid = 1, block = 1, params = [{{ bool = "kind == '{TWINS[0]}'" }}] }}]
"""


def test_texts_with_one_hash_are_told_apart(gpu):
    columns, x = [Column("kind", "str")], gpu.tensor((1,))
    both = SmallFamily(BY_TEXT, columns, [{"kind": text} for text in TWINS])
    for text in TWINS * 2:
        both.call(x, kind=text)
    launches = [(launch.symbol, launch.params) for launch in gpu.take()]
    assert launches == [("k0_0", [b"\1"]), ("k0_1", [b"\0"])] * 2
    with pytest.raises(LaunchError, match=f"this entry is for kind={TWINS[0]}"):
        both.load(both.rows[0])(x, kind=TWINS[1])
    one = SmallFamily(BY_TEXT, columns, [{"kind": TWINS[0]}])
    one.call(x, kind=TWINS[0])
    with pytest.raises(KernelNotFound, match=TWINS[1]):
        one.call(x, kind=TWINS[1])
