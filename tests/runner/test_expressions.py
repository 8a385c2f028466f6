"""The resolver's evaluator, the runner's, and Python itself give one answer."""

import math
import re
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_meta import expression
from kernel_meta.columns import Column
from kernel_meta.errors import InputError, LaunchError, RequestError
from kernel_meta.launch.description import EntryTrees
from tests.support.launching import SmallFamily

EDGES = [0, 1, -1, 2, 7, -7, 1 << 31, 1 << 32, (1 << 63) - 1, -(1 << 63) + 1]
NUMBERS = st.sampled_from([*EDGES, -(1 << 63)]) | st.integers(-50, 50)
SYMBOLS = "+ - * // % < <= > >= == != and or << >> & | ^"
FORMS = [f"({{}} {symbol} {{}})" for symbol in SYMBOLS.split()]
FORMS += ["cdiv({}, {})", "min({}, {})", "max({}, {})", "({} if {} else {})", "(not {})", "(-{})"]
FORMS += ["(~{})", "next_power_of_2({})"]
EXPRESSIONS = st.recursive(
    st.sampled_from([*"abc", "sm_count"])
    | st.sampled_from([*map(str, EDGES), "'bf16'", "true", "(a < b <= c)"]),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner, inner),
    max_leaves=12,
)


def family_of(param):
    scalars = ", ".join(f'{{ name = "{name}", type = "int" }}' for name in "abc")
    return SmallFamily(f"""
    call.args = [{{ name = "x", dtype = "fp32", shape = [] }}, {scalars}]
    launch.kernels = [{{ grid = 1, block = 1, params = [{param}] }}]
    """).call


@settings(max_examples=500)
@given(EXPRESSIONS, st.lists(st.tuples(NUMBERS, NUMBERS, NUMBERS), min_size=5, max_size=5))
def test_both_evaluators_agree(gpu, text, inputs):
    family, x = family_of(f'{{ i64 = "{text}" }}'), gpu.tensor(())
    for values in inputs:
        try:
            expected = expression.evaluate(
                expression.parse(text), dict(zip("abc", values, strict=True), sm_count=132)
            )
        except RequestError as error:
            cause = re.search("overflows|zero|negative count", str(error))[0]
            with pytest.raises(LaunchError, match=cause):
                family(x, *values)
        else:
            family(x, *values)
            assert gpu.take()[0].params == [struct.pack("q", expected)]


@pytest.mark.parametrize("a", [*EDGES, -(1 << 63)])
def test_division_rounds_as_pythons_does(gpu, a):
    family = family_of('{ i64 = "a // b" }, { i64 = "a % b" }, { i64 = "cdiv(a, b)" }')
    for b in [1, 2, -2, 7, -7, (1 << 63) - 1, -(1 << 63)]:
        family(gpu.tensor(()), a, b, 0)
        assert b"".join(gpu.take()[0].params) == struct.pack("3q", a // b, a % b, -(-a // b))


def test_float_expressions(gpu):
    text = "-(a // b) / sqrt(c) + 0.25 if a > b else 2 * a - 0.5"
    family = family_of(f'{{ f64 = "{text}" }}')
    family(gpu.tensor(()), 7, 2, 5)
    family(gpu.tensor(()), 1, 2, 0)
    results = [struct.unpack("d", launch.params[0])[0] for launch in gpu.take()]
    assert results == [-3 / math.sqrt(5) + 0.25, 1.5]
    for values, result in zip([(7, 2, 5), (1, 2, 0)], results, strict=True):
        named = dict(zip("abc", values, strict=True))
        assert expression.evaluate_real(expression.parse_real(text), named) == result


@given(st.text() | st.text("ab1.'\\[]()*-, if else stride sqrt"))
def test_any_text_parses_or_is_refused(text):
    for parse in (expression.parse, expression.parse_real):
        try:
            assert isinstance(parse(text), int | str | expression.Operation)
        except InputError as error:
            assert "expression" in str(error) or "limit" in str(error)


def test_threads_may_parse_at_once():
    class Cycle:
        """Collecting one runs Python in the middle of a parse, which lets another thread in."""

        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(0)

    def value_of(number, frames):
        if frames:  # The fault shows only between threads whose stacks differ in depth.
            return value_of(number, frames - 1)
        Cycle()
        return expression.evaluate(expression.parse(f"{number}" + " + 0 * 1" * 25), {})

    with ThreadPoolExecutor(4) as pool:
        values = pool.map(lambda number: value_of(number, number % 7), range(1000))
        assert list(values) == list(range(1000))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("sm_count // a", 1),
        ("2 * sm_count // a // a", 1),
        ("total // a", 1),
        ("(sm_count if wide else a) // (2 * a)", 1),
        ("sm_count * b // a", 0),
        ("(sm_count - 132) // a", 0),
        ("sm_count // 5", 26),
    ],
)
def test_both_agree_on_a_share_of_the_multiprocessors(gpu, text, value):
    values, lets = {"a": 1000, "b": 2, "sm_count": 132}, {"total": "sm_count + wide"}
    family = SmallFamily(
        f"""
        call.args = [{{ name = "x", dtype = "fp32", shape = ["a", "b"] }}]
        launch.let.total = "{lets["total"]}"
        launch.kernels = [{{ grid = 1, block = 1, params = [{{ i64 = "{text}" }}] }}]
        """,
        [Column("wide", "bool", default=True)],
        [{"wide": True}],
    )
    family.call(gpu.tensor((1000, 2)))
    assert gpu.take()[0].params == [struct.pack("q", value)]
    tree = expression.parse(text)
    if not expression.names(tree) <= values.keys():
        tree = EntryTrees(lets, {"wide": True}).specialize(tree)
    assert expression.evaluate(tree, values | {"total": 133}) == value


def test_shifts_masks_and_powers_of_two(gpu):
    texts = ["next_power_of_2(a)", "a << b", "a >> b", "a & ~c", "a | c", "a ^ c"]
    family = family_of(", ".join(f'{{ i64 = "{text}" }}' for text in texts))
    for a, power in [(-9, 1), (0, 1), (1, 1), (2, 2), (3, 4), (4096, 4096), (4097, 8192)]:
        family(gpu.tensor(()), a, 3, 15)
        wanted = struct.pack("6q", power, a << 3, a >> 3, a & ~15, a | 15, a ^ 15)
        assert b"".join(gpu.take()[0].params) == wanted
