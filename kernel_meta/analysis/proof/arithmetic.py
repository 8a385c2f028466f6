"""Translates expressions to terms, with the condition under which the runner can work each out."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from kernel_meta import expression
from kernel_meta.analysis.proof import terms as t
from kernel_meta.analysis.proof.terms import TRUE, Term
from kernel_meta.errors import RequestError

MAX_SIZE = 1 << 40
"""No GPU holds more elements, so no size that is left out, or product of such sizes, is larger."""
_SMALL = 1024


class Value(NamedTuple):
    term: Term
    defined: Term = TRUE
    """It holds where nothing on the way divides by zero or overflows."""

    @property
    def holds(self) -> Term:
        return t.all_of(self.defined, t.truth(self.term))


_COMPARISONS: dict[str, Callable[[Term, Term], Term]] = {
    "<=": t.at_most,
    ">=": lambda a, b: t.at_most(b, a),
    "<": lambda a, b: t.not_(t.at_most(b, a)),
    ">": lambda a, b: t.not_(t.at_most(a, b)),
    "==": t.equal,
    "!=": lambda a, b: t.not_(t.equal(a, b)),
}
_DIVISIONS: dict[str, Callable[[Term, Term], Term]] = {
    "//": t.divide,
    "%": t.modulo,
    "cdiv": lambda a, b: t.negative(t.divide(t.negative(a), b)),
    "share": lambda a, b: t.maximum(t.divide(a, b), t.minimum(a, TRUE)),
}
_KNOWN = _COMPARISONS | _DIVISIONS
_KNOWN |= {"+": t.add, "-": lambda a, b: t.add(a, b, -1), "*": t.multiply}
_KNOWN |= {"min": t.minimum, "max": t.maximum}


def translate(
    node: expression.Node, named: Callable[[str], Value], listed: Collection[str]
) -> Value:
    """`listed` are the variables whose values somebody has written out."""
    if isinstance(node, int):
        return Value(t.constant(node))
    if isinstance(node, str):
        return named(node)
    operands = [translate(operand, named, listed) for operand in node.operands]
    if node.operator == "if":
        test, then, otherwise = operands
        taken = t.truth(test.term)
        defined = t.all_of(test.defined, t.when(taken, then.defined, otherwise.defined))
        return Value(t.when(taken, then.term, otherwise.term), defined)
    (left, left_defined), (right, right_defined) = operands
    if node.operator in _KNOWN:
        term = _KNOWN[node.operator](left, right)
        defined = t.truth(right) if node.operator in _DIVISIONS else TRUE
    elif (exact := _by_bits(node.operator, left, right)) is not None:
        term, defined = exact, TRUE
    else:
        result, succeeds = _by_evaluation(node.operator)
        term, defined = t.apply(result, left, right), t.truth(t.apply(succeeds, left, right))
    if _may_overflow(term, term.variables.intersection(listed)):
        defined = t.all_of(defined, t.within(term, *t.INT64[:2]))
    return Value(term, t.all_of(left_defined, right_defined, defined))


def _by_bits(operator: str, left: Term, right: Term) -> Term | None:
    """Writes an operation on bits as arithmetic, where a constant operand allows it."""
    if operator == "next_power_of_2":
        power = t.constant(1 << 63)
        for bound in (t.constant(1 << bit) for bit in reversed(range(63))):
            power = t.when(t.at_most(left, bound), bound, power)
        return power
    if operator in ("&", "|", "^") and right.variables:
        left, right = right, left
    if right.variables:
        return None
    number = right.span[0]
    if operator in ("<<", ">>") and 0 <= number < 64:
        return (t.multiply if operator == "<<" else t.divide)(left, t.constant(1 << number))
    if operator not in ("&", "|", "^"):
        return None
    masked = t.FALSE
    for ones in re.finditer("1+", f"{max(number, ~number):b}"[::-1]):
        low, high = (t.modulo(left, t.constant(1 << bit)) for bit in ones.span())
        masked = t.add(masked, t.add(high, low, -1))
    both = masked if number >= 0 else t.add(left, masked, -1)
    return (
        both if operator == "&" else t.add(t.add(left, right), both, -1 if operator == "|" else -2)
    )


@functools.cache
def _by_evaluation(operator: str) -> tuple[Callable[[int, int], int], Callable[[int, int], int]]:
    """An operator with no rule of its own can be tried at single values, and that is all."""

    def attempt(left: int, right: int) -> int | None:
        with suppress(RequestError):
            return expression.evaluate(expression.Operation(operator, (left, right)), {})
        return None

    return lambda a, b: attempt(a, b) or 0, lambda a, b: attempt(a, b) is not None


@functools.lru_cache(maxsize=1 << 14)
def _may_overflow(term: Term, listed: frozenset[str]) -> bool:
    """A product of sizes is largest where one of them is MAX_SIZE and the others are 1."""
    if t.INT64[0] <= term.span[0] and term.span[1] <= t.INT64[1]:
        return False
    ordered = t.in_order([term])
    choices: list[Collection[str]] = [
        listed,
        *([name] for name in term.variables if name not in listed),
    ]
    return any(_magnitude(ordered, large) > t.INT64[1] for large in choices)


def _magnitude(ordered: list[Term], large: Collection[str]) -> int:
    found: dict[Term, int] = {}
    for term in ordered:
        size, parts = max(map(abs, term.span[:2])), [found[one] for one in term.operands]
        match term.kind:
            case "variable" if term.data not in large and size > _SMALL:
                size = 1
            case "sum":
                weighted = zip(term.data[1], parts, strict=True)
                size = abs(term.data[0]) + sum(abs(weight) * part for weight, part in weighted)
            case "*":
                size = min(size, parts[0] * parts[1])
            case "//":
                size = min(size, parts[0] // max(term.operands[1].span[0], 1) + 1)
            case "%" | "if" | "max":
                size = min(size, max(parts))
        found[term] = size
    return found[ordered[-1]]
