"""The custom op's schema and shapes, against the real runner's results."""

import pytest
import torch

from artifact_loader.runtime import torch_op
from kernel_meta.columns import Column
from kernel_meta.errors import LaunchError
from tests.support.launching import SmallFamily
from tests.support.stand_in import machine, on_gpu

TEXT = """
call.args = [
  { name = "x", dtype = "dtype", shape = ["*rows", "n"], strided = true },
  { name = "state", dtype = "fp32", shape = ["n"], optional = true, inplace = true },
  { name = "gated", default = false },
  { name = "scale", type = "float", default = "1 / sqrt(n)" },
  { name = "keep", type = "int", default = 0 },
  { name = "sums", dtype = "fp32", shape = ["min(keep, rows)"], output = true, when = "keep" },
  { name = "out", dtype = "out_dtype", shape = ["*rows", "width"], output = true },
]
call.let.width = "n // 2 if gated else n"
launch.kernels = [{ grid = 1, block = 1, params = [] }]
"""
COLUMNS = [
    Column("dtype", "dtype"),
    Column("out_dtype", "dtype", default_from="dtype"),
    Column("gated", "bool"),
]
ENTRIES = [
    {"dtype": "fp32", "out_dtype": out_dtype, "gated": gated}
    for out_dtype in ("fp32", "bf16")
    for gated in (False, True)
]


@pytest.fixture(scope="module")
def op():
    family = SmallFamily(TEXT, COLUMNS, ENTRIES)

    def run_and_fill(**given):
        """The stand-in runs no kernel, so this writes what one might."""
        tensors = {name: on_gpu(one) for name, one in given.items() if torch.is_tensor(one)}
        returned = family.call(**given | tensors)
        outputs = returned if isinstance(returned, tuple) else (returned,)
        outputs = [one.as_subclass(torch.Tensor).fill_(3) for one in outputs]
        if given.get("out") is None:  # The subclass made them views, which a real output is not.
            outputs = [one.clone() for one in outputs]
        if given.get("state") is not None:
            given["state"].add_(1)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    with machine("sm_90"):
        yield torch_op.register(run_and_fill, family.table, "op")


@pytest.mark.parametrize(
    "options",
    [{}, {"gated": True, "keep": 4}, {"out_dtype": "BF16"}, {"out": torch.zeros(2, 3, 8)}],
)
def test_torchs_own_checks_of_a_custom_op(op, options):
    given = {"x": torch.zeros(2, 3, 8), "state": torch.zeros(8), **options}
    for defined in (torch.ops.artifact_loader.op.default, torch.ops.artifact_loader.op_.default):
        torch.library.opcheck(
            defined, tuple(given.get(one.name) for one in defined._schema.arguments)
        )


def test_one_graph_serves_changing_shapes(op):
    def model(x, state):
        sums, out = op(x, state, gated=True, keep=2, out_dtype=torch.bfloat16)
        passed = op(x, out=torch.zeros_like(x))
        return sums + 1, out * 2, passed + state

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (5, 7):
            state = torch.zeros(8)
            sums, out, passed = compiled(torch.zeros(3, rows, 8), state)
            assert sums.tolist() == [4, 4] and state.tolist() == [1] * 8
            assert torch.equal(out, torch.full((3, rows, 4), 6, dtype=torch.bfloat16))
            assert torch.equal(passed, torch.full((3, rows, 8), 4.0))


def test_a_name_that_is_taken_is_refused(op):
    with pytest.raises(LaunchError, match="already a torch op artifact_loader::op"):
        torch_op.register(print, SmallFamily(TEXT, COLUMNS, ENTRIES).table, "op")


def test_it_is_called_as_the_family_is(op):
    x, out = torch.zeros(2, 8), torch.zeros(2, 8)
    assert op(x, out=out) is out and op(x, None, True).shape == (2, 4)
    with pytest.raises(LaunchError, match="did you mean 'gated'"):
        op(x, gate=True)
    with pytest.raises(LaunchError, match="cannot take 'x' twice"):
        op(x, x=x)
    with pytest.raises(LaunchError, match="x is missing"):
        op(state=torch.zeros(8))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("result", ["allocated", "beside a write", "written", "a view's base"])
def test_a_parameter_works_forward_and_raises_backward(op, backend, result):
    def model(x):
        state, base = torch.zeros(8), torch.zeros(16)
        op(x, base[:8])
        results = {"allocated": op(x), "beside a write": op(x, state), "written": state}
        return results.get(result, base).sum() + x.sum()

    torch._dynamo.reset()
    model = (
        torch.compile(model, fullgraph=True, dynamic=True, backend=backend) if backend else model
    )
    loss = model(torch.nn.Parameter(torch.zeros(2, 8)))
    assert loss.item() == (48 if result in ("allocated", "beside a write") else 8)
    with pytest.raises(RuntimeError, match="has no backward pass"):
        loss.backward()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_users_formula_replaces_the_refusal(op, backend):
    text = """
    call.args = [
      { name = "x", dtype = "fp32", shape = ["n"] },
      { name = "out", dtype = "fp32", shape = ["n"], output = true },
    ]
    launch.kernels = [{ grid = 1, block = 1, params = [] }]
    """
    name = f"mylib::triple_{backend}"
    triple = torch_op.register(lambda x: 3 * x, SmallFamily(text).table, name)
    torch.library.register_autograd(name, lambda ctx, gradient: 3 * gradient)
    model = torch.compile(triple, fullgraph=True, backend=backend) if backend else triple
    x = torch.nn.Parameter(torch.zeros(2))
    model(x).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_sizes_from_shifts_and_powers_of_two_stay_dynamic(op):
    text = """
    call.args = [
      { name = "x", dtype = "fp32", shape = ["n"] },
      { name = "out", dtype = "fp32", shape = ["next_power_of_2(n)", "n>>1<<1"], output = true },
    ]
    launch.kernels = [{ grid = 1, block = 1, params = [] }]
    """
    family = SmallFamily(text)
    pad = torch_op.register(
        lambda x: torch.zeros(family.call(on_gpu(x)).shape), family.table, "pad"
    )
    model = torch.compile(lambda x: torch.ones_like(pad(x)), dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert [model(torch.zeros(n)).shape for n in (11, 14)] == [(16, 10), (16, 14)]
