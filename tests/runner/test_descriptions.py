"""The checks of `[call]` and `[launch]`, and of a launch against its binaries."""

import copy
import json
import re
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_meta.columns import Column
from kernel_meta.errors import BinaryError, InputError
from kernel_meta.launch.call import Signature
from kernel_meta.launch.call_plan import CallPlan
from kernel_meta.launch.description import check_launch, read_row
from kernel_meta.launch.launch_plan import launch_plan
from kernel_meta.model import Kernel, Row
from tests.support.launching import documented_example, native_kernel

COLUMNS = [Column("dtype", "dtype"), Column("tile", "int", tuning=True)]
X = {"name": "x", "dtype": "dtype", "shape": ["m", "n"]}
CALL = {"args": [X, {"name": "eps", "type": "float"}]}
KERNEL = {"grid": ["m"], "block": ["tile"], "params": ["x", {"f32": "eps"}]}


def row_of(described, **facts):
    kernel = Kernel("k", "", params=(8, 4))._replace(**facts)
    launch = {"let": {"bytes": "tile * 4"}, "kernels": [described]}
    return Row("sm_90", {"dtype": "bf16", "tile": 128}, (kernel,), launch=launch)


def test_the_documented_example_survives_being_stored():
    call, columns, row = documented_example()
    stored = json.loads(json.dumps([call, row.launch], sort_keys=True))
    assert [
        Signature(stored[0], columns, "").json,
        check_launch(stored[1], call, columns, ""),
    ] == stored
    assert CallPlan("f", stored[0], columns[::-1]).text == CallPlan("f", call, columns).text
    assert {"group", "q_len", "window"} < set(Signature(call, columns, "call").sizes)
    assert not {"scale", "head_dim", "mask"} & set(Signature(call, columns, "call").sizes)


def test_the_first_documented_example_is_valid(request):
    page = (request.config.rootpath / "docs/launch.md").read_text()
    spec = tomllib.loads(re.search(r"```toml\n(.*?)```", page, re.S)[1])
    columns = [Column("dtype", "dtype"), Column("hidden", "int")]
    check_launch(spec["launch"]["main"], spec["call"], columns, "")
    assert Signature(spec["call"], columns, "call").sizes == ["rows"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"args": [X | {"algin": 16}]}, "unknown key 'algin'; did you mean 'align'"),
        ({"args": [X | {"align": 24}]}, r"args\.x\.align must be one of"),
        ({"args": [X | {"dtype": "dtpye"}]}, "did you mean 'dtype'"),
        ({"args": [X | {"shape": ["*m", "*n"]}]}, "only one dimension with a"),
        ({"args": [X | {"shape": ["x"]}]}, "'x' is already in use"),
        ({"args": [X | {"shape": ["dtype"]}]}, "dtype is not an int column"),
        ({"args": [X | {"name": "stream"}]}, "is reserved"),
        ({"args": [X | {"when": "m"}]}, "is an input, so it cannot have 'when'"),
        ({"args": [X, X]}, "names 'x' twice"),
        ({"args": [X, X | {"name": "y", "output": True, "shape": ["k"]}]}, "'k' is not known"),
        ({"args": [{"name": "n", "type": "int"}]}, "needs a tensor"),
        ({"args": [X, {"name": "tile", "type": "float"}]}, "must be one of int"),
        ({"args": [X, {"name": "k", "type": "int", "default": 0.5}]}, "must be an integer"),
        (CALL | {"let": {"a": "b", "b": "a + 1"}}, "needs"),
        (CALL | {"let": {"a": "eps"}}, "eps is a float"),
        (CALL | {"let": {"a": "sm_count"}}, "'sm_count' is not known"),
        (CALL | {"checks": ["m < tile"]}, "'tile' is not known"),
        (CALL | {"checks": ["dtype == 'bfloat16'"]}, "write 'bfloat16' as 'bf16'"),
        (CALL | {"checks": ["x.stride[2]"]}, r"'x\.stride\[2\]' is not known"),
        (CALL | {"checks": ["__import__('os')"]}, "is not allowed"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        Signature(call, COLUMNS, "call")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": ["m / 2"]}, r"kernels\[0\]\.grid\[0\]: bad expression"),
        ({"grid": [1, 1, 1, 1]}, "the limit is 3"),
        ({"grid": 0}, "always empty"),
        ({"params": ["m"]}, r'write a number as \{ i32 = "m" \}'),
        ({"params": [{"int": "m"}]}, "needs exactly one of the keys"),
        ({"params": [{"i32": "m", "at": 4}]}, "only a struct's fields"),
        ({"params": [{"i32": "m", "multiple_of": 0}]}, "out of range"),
        ({"params": [{"struct": ["x", {"i8": 1, "at": 4}]}]}, "the field before ends at 8"),
        ({"params": [{"struct": ["x"], "size": 4}]}, "its fields end at 8"),
        ({"params": [{"struct": [], "size": 20000}] * 2}, "the limit is 32764"),
        ({"params": [{"tensor_map": "x", "box": [8]}]}, "1 items for 2 dimensions"),
    ],
)
def test_a_wrong_kernel_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        check_launch({"kernels": [KERNEL | changes]}, CALL, COLUMNS, "launch")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (row_of(KERNEL, params=(8, 8)), r"\[8, 8\] bytes, but its launch declares \[8, 4\]"),
        (row_of(KERNEL, threads=64), r"1 to 64 threads a block, but its launch declares \[128\]"),
        (row_of({"grid": 1, "params": KERNEL["params"]}), "does not state its block size"),
        (row_of(KERNEL | {"cluster": 4}, cluster=(2, 1, 1)), r"clusters of \[2, 1, 1\]"),
        (row_of(KERNEL | {"cluster": 2}, kind="hsaco"), "AMD GPU"),
    ],
)
def test_a_launch_that_differs_from_its_binary_is_refused(row, message):
    with pytest.raises(BinaryError, match=message):
        read_row(row, Signature(CALL, COLUMNS, "call"))


def test_shared_memory_is_known_unless_it_depends_on_the_call():
    _, trees = read_row(row_of(KERNEL), Signature(CALL, COLUMNS, "call"))
    assert [trees.fixed([size]) for size in ("bytes", "bytes * n", 96)] == [[512], None, [96]]


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


WORDS = "q k out lse partial mask dtype batch *batch *q_len splits scale null sm_count bf16 any"
KEYS = "name shape dtype output optional default type min when at size strides itemsize offset"
HOSTILE = st.recursive(
    st.sampled_from([*WORDS.split(), "", " batch", "* batch", "true", "1 // 0", "'\\ud800'", "é\0"])
    | st.sampled_from(
        [None, True, False, 0, -1, 1 << 63, -(1 << 63), 1 << 5000, 0.5, float("nan")]
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYS.split() + WORDS.split()), inner, max_size=2)
    ),
    max_leaves=3,
)


@settings(max_examples=600)
@given(st.data())
def test_a_damaged_description_is_refused_or_makes_a_plan_that_the_runner_reads(data):
    call, columns, row = copy.deepcopy(documented_example())
    holder, key = data.draw(st.sampled_from([*places_in(call), *places_in(row.launch)]))
    if isinstance(holder, dict) and data.draw(st.booleans()):
        key = data.draw(st.sampled_from(KEYS.split()))
    holder[key] = data.draw(HOSTILE)
    try:
        plan = CallPlan("f", call, columns)
        text = launch_plan(plan, row)
    except InputError:
        return
    assert callable(native_kernel(plan.text, text).as_function())
