"""The solver against trying every value, and on guards as people write them."""

import itertools
import random

import pytest

from kernel_meta import expression
from kernel_meta.analysis.proof import terms
from kernel_meta.analysis.proof.calls import Calls
from kernel_meta.analysis.proof.solver import solve
from kernel_meta.errors import RequestError


def passes(guard, sizes):
    try:
        return bool(expression.evaluate(expression.parse(guard), sizes))
    except RequestError:
        return False


def random_number(rng, depth):
    if not depth or rng.random() < 0.2:
        return str(
            rng.choice(["a", "b", "a", "b", rng.randint(-3, 9), rng.choice([2, 4, 1 << 61])])
        )
    x, y = random_number(rng, depth - 1), random_number(rng, depth - 1)
    forms = [f"({x} {symbol} {y})" for symbol in ("+", "-", "*", "//", "%", "<", "==")]
    forms += [rng.choice([f"({x} {symbol} {y})" for symbol in ("<<", ">>", "&", "|", "^")])] * 2
    forms.append(f"next_power_of_2({x})")
    forms += [f"{name}({x}, {y})" for name in ("min", "max", "cdiv")]
    return rng.choice([*forms, f"({x} if {random_number(rng, depth - 1)} else {y})"])


def random_guard(rng):
    tests = [
        f"{random_number(rng, 2)} {rng.choice(['<', '<=', '==', '!='])} {random_number(rng, 2)}"
        for _ in range(rng.randint(1, 3))
    ]
    return rng.choice([" and ", " and ", " or "]).join(tests)


@pytest.mark.parametrize("seed", range(6))
def test_an_example_is_found_exactly_where_there_is_one(seed):
    rng, answers = random.Random(seed), set()
    for _ in range(150):
        values = {name: range(rng.randint(-9, 3), 14, rng.choice([1, 1, 2, 3])) for name in "ab"}
        calls = Calls(None, {}, {name: terms.hull(listed) for name, listed in values.items()})
        wanted, unwanted = random_guard(rng), random_guard(rng)
        points = ({"a": a, "b": b} for a, b in itertools.product(*values.values()))
        found = [p for p in points if passes(wanted, p) and not passes(unwanted, p)]
        answer = solve(calls.guard(wanted), terms.not_(calls.guard(unwanted)))
        answers.add(answer == "none")
        if found:
            assert calls.sizes_at(answer, "ab") in found, (wanted, unwanted)
        else:
            assert answer == "none", (wanted, unwanted)
    assert answers == {True, False}


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ("n * 4096 <= 1048576", "4096 * n <= 8388608"),
        ("n <= 6 * 1024", "n <= 8 * 1024"),
        ("m * n <= 1048576", "n * m < 8388608"),
        ("m * n * k <= 1000000", "not 4 * k * m * n > 4000004"),
        ("m <= 100 and n <= 100", "m * n <= 10000"),
        ("m * n <= 4096 and n >= 64", "m <= 64"),
        ("n % 16 == 0", "n % 8 == 0"),
        ("n % 6 == 0 and n % 4 == 0", "n % 12 == 0 or n == 5"),
        ("n % 4 == 0", "n % 8 == 0 or n % 8 == 4 or n == 77"),
        ("n % 8 == 0", "m * n % 8 == 0"),
        ("n % 128 == 0", "cdiv(n, 64) * 64 == n"),
        ("cdiv(n, 128) <= 132", "n <= 16897"),
        ("m < n and n < k", "m + 1 < k"),
        ("m <= n", "m <= 2 * n"),
        ("m <= n", "cdiv(m, 64) <= cdiv(n, 64)"),
        ("max(m, n) <= 64", "m + n <= 128"),
        ("min(m, n) > k", "m > k"),
        ("m % n == 0 and m > 0", "n > 0"),
        ("cdiv(m, 128) * cdiv(n, 128) <= 66", "cdiv(m, 128) * cdiv(n, 256) <= 66"),
        ("n != 3000000019", "n >= 0"),
        ("m * n != 1000003 * 7", "m >= 0"),
        ("n & 15 == 0", "n % 8 == 0"),
        ("n >> 4 <= 3", "n < 65"),
        ("next_power_of_2(n) <= 1024", "n <= 1025"),
        ("n * n <= 1000000", "n <= 1001"),
        ("(n if m > 4 else 2 * n) <= 64", "n <= 64"),
    ],
)
def test_usual_guards_are_proved_both_ways(narrow, wide):
    calls = Calls(None, {}, {})
    assert solve(calls.guard(narrow), terms.not_(calls.guard(wide))) == "none"
    sizes = calls.sizes_at(solve(calls.guard(wide), terms.not_(calls.guard(narrow))), "mnk")
    assert passes(wide, sizes)
    assert not passes(narrow, sizes)


def test_an_operator_without_a_rule_is_never_guessed_at(monkeypatch):
    monkeypatch.setitem(expression.OPERATORS, "odd one", lambda a, b: int(a == 987654321))
    monkeypatch.setattr("kernel_meta.limits.SOLVER_STEPS", 2000)
    monkeypatch.setattr(expression, "parse", lambda _: expression.Operation("odd one", ("n", 0)))
    assert solve(Calls(None, {}, {}).guard("n")) == "unknown"
    assert solve(Calls(None, {}, {"n": (1, 9, 1)}).guard("n")) == "none"
