"""Integer terms in a normal form, so that equal expressions are one object however they are spelt.

Terms use unbounded integers, and a division by zero gives 0. Whether the runner could work one out
is a separate term. A condition is a term whose value is 0 or 1.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

Span = tuple[int, int, int]
"""A span is the values from a first to a last in equal steps. The step of one value is 0."""

Kind = Literal["variable", "sum", "*", "//", "%", "if", "max", "<=", "==", "and", "apply"]

INT64: Span = (-(1 << 63), (1 << 63) - 1, 1)
_remembered = functools.lru_cache(maxsize=1 << 16)


class Term:
    """`data` is a variable's name, a sum's constant and weights, a bound, or a function."""

    __slots__ = ("__weakref__", "data", "kind", "operands", "serial", "span", "variables")

    def __init__(self, kind: Kind, data: Any, operands: tuple[Term, ...], span: Span) -> None:
        self.kind, self.data, self.operands, self.span = kind, data, operands, span
        self.serial = next(_serials)
        """It is larger than the serial of each operand."""
        self.variables: frozenset[str] = frozenset([data] if kind == "variable" else []).union(
            *(operand.variables for operand in operands)
        )

    @property
    def is_condition(self) -> bool:
        return self.span[0] >= 0 and self.span[1] <= 1


_serial = operator.attrgetter("serial")
_serials = itertools.count()
_terms: weakref.WeakValueDictionary[object, Term] = weakref.WeakValueDictionary()


def span(first: int, last: int, step: int = 1, through: int | None = None) -> Span:
    """The values in a range that are whole steps away from `through`. It may have first > last."""
    if through is not None:
        if not step:
            return (through, through, 0) if first <= through <= last else (1, 0, 0)
        first, last = first + (through - first) % step, last - (last - through) % step
    return first, last, step if first < last else 0


def hull(values: Sequence[int]) -> Span:
    first = min(values)
    return first, max(values), math.gcd(*(value - first for value in values))


def bounds(kind: Kind, data: Any, spans: Sequence[Span]) -> Span:
    """A span that holds every value of an operation. It is exact if the operands are fixed."""
    if kind == "sum":
        first = last = data[0]
        step = 0
        for weight, (low, high, stride) in zip(data[1], spans, strict=True):
            first += weight * (low if weight > 0 else high)
            last += weight * (high if weight > 0 else low)
            step = math.gcd(step, weight * stride)
        return first, last, step
    if kind == "and":
        return span(int(all(s[0] for s in spans)), int(all(s[1] for s in spans)))
    low, high, step = spans[0]
    if kind == "<=":
        return span(int(high <= data), int(low <= data))
    if kind == "==":
        possible = low <= data <= high and (data - low) % (step or 1) == 0
        return span(int(possible and not step), int(possible))
    if kind in ("if", "max"):
        if not step:
            return spans[1 if low else 2]
        (a, b, stride), (c, d, other) = spans[1:]
        first = max(a, c) if kind == "max" else min(a, c)
        return span(first, max(b, d), math.gcd(stride, other, a - c), a)
    least, most, stride = spans[1]
    if not (step or stride):
        value = calculate(kind, data, (low, least))
        return value, value, 0
    if kind == "*":
        corners = (low * least, low * most, high * least, high * most)
        return span(min(corners), max(corners), math.gcd(low * stride, least * step, step * stride))
    if kind == "//":
        divisors = {d for d in (least, most, -1, 0, 1) if least <= d <= most}
        quotients = [a // d if d else 0 for a in (low, high) for d in divisors]
        keeps_step = not stride and least and step % least == 0
        return span(min(quotients), max(quotients), abs(step // least) if keeps_step else 1)
    if kind == "%":
        if least > 0 and not stride and low // least == high // least:
            return low % least, high % least, step
        if low >= 0 and high < least:
            return spans[0]
        last = max(min(most - 1, high) if low >= 0 else most - 1, 0)
        common = math.gcd(step, least, stride) if least > 0 else 1
        return span(min(least + 1, 0), last, common, low)
    return INT64


def calculate(kind: Kind, data: Any, values: Sequence[int]) -> int:
    match kind:
        case "sum":
            return int(data[0] + sum(map(int.__mul__, data[1], values)))
        case "and":
            return int(all(values))
        case "<=":
            return int(values[0] <= data)
        case "==":
            return int(values[0] == data)
        case "if" | "max":
            return values[1 if values[0] else 2]
        case "*":
            return values[0] * values[1]
        case "//":
            return values[1] and values[0] // values[1]
        case "%":
            return values[1] and values[0] % values[1]
    return int(data(*values))


def in_order(terms: Iterable[Term]) -> list[Term]:
    """The terms and all that they are made of, each after its operands."""
    found, waiting = set[Term](), list(terms)
    while waiting:
        if (term := waiting.pop()) not in found:
            found.add(term)
            waiting += term.operands
    return sorted(found, key=_serial)


def evaluate(ordered: Iterable[Term], value_of: Callable[[Term], int]) -> dict[Term, int]:
    values: dict[Term, int] = {}
    for term in ordered:
        if term.kind == "variable":
            values[term] = value_of(term)
        else:
            values[term] = calculate(term.kind, term.data, [values[o] for o in term.operands])
    return values


def variable(name: str, values: Span) -> Term:
    return _made("variable", name, (), values)


def constant(value: int) -> Term:
    return _made("sum", (int(value), ()), (), (int(value), int(value), 0))


def linear_form(term: Term) -> tuple[int, dict[Term, int]]:
    """The term as a constant and the weights of terms that are not sums."""
    if term.kind != "sum":
        return 0, {term: 1}
    offset, weights = term.data
    if len(weights) == 1:
        return offset, {t: weights[0] * w for t, w in linear_form(term.operands[0])[1].items()}
    return offset, dict(zip(term.operands, weights, strict=True))


@_remembered
def add(left: Term, right: Term, weight: int = 1) -> Term:
    """Gives `left + weight * right`."""
    (offset, weights), (other_offset, others) = linear_form(left), linear_form(right)
    for term, other in others.items():
        weights[term] = weights.get(term, 0) + weight * other
    total = _sum(offset + weight * other_offset, weights)
    for term, own in weights.items():
        # `n // 8 * 8` becomes `n - n % 8`, so that it can cancel against `n`.
        if term.kind == "//" and own and len(weights) > 1:
            dividend, divisor = term.operands
            if not divisor.variables and own % divisor.span[0] == 0:
                rounded = add(dividend, modulo(dividend, divisor), -1)
                return add(add(total, term, -own), rounded, own // divisor.span[0])
    return total


@_remembered
def multiply(left: Term, right: Term) -> Term:
    scale, factors = 1, []
    for term in left, right:
        offset, weight, core = _primitive(*linear_form(term))
        if core is None or not offset:
            scale *= offset or weight
            term = core or TRUE
        while term.kind == "*":
            term, last = term.operands
            factors.append(last)
        factors += [] if term is TRUE else [term]
    first, *rest = sorted(factors, key=_serial) or [TRUE]
    for factor in rest:
        first = _operation("*", None, first, factor)
    return add(FALSE, first, scale)


def divide(dividend: Term, divisor: Term) -> Term:
    offset, weights = linear_form(dividend)
    by = 0 if divisor.variables else divisor.span[0]
    if by and all(weight % by == 0 for weight in weights.values()):
        return _sum(offset // by, {term: weight // by for term, weight in weights.items()})
    return _operation("//", None, dividend, divisor)


def modulo(dividend: Term, divisor: Term) -> Term:
    return _operation("%", None, dividend, divisor)


def maximum(left: Term, right: Term) -> Term:
    left, right = sorted((left, right), key=_serial)
    test = at_most(right, left)
    return _operation("max", None, test, left, right) if test.variables else when(test, left, right)


def minimum(left: Term, right: Term) -> Term:
    return negative(maximum(negative(left), negative(right)))


def negative(term: Term) -> Term:
    return add(FALSE, term, -1)


def apply(function: Callable[[int, int], int], left: Term, right: Term) -> Term:
    """Nothing is known of the result, but that it fits 64 bits, until both operands are fixed."""
    return _operation("apply", function, left, right)


def when(test: Term, then: Term, otherwise: Term) -> Term:
    if not test.variables or then is otherwise:
        return otherwise if test is FALSE else then
    if then.is_condition and otherwise.is_condition:
        if otherwise is FALSE or then is TRUE:
            return all_of(test, then) if otherwise is FALSE else any_of(test, otherwise)
        return any_of(all_of(test, then), all_of(not_(test), otherwise))
    return _operation("if", None, test, then, otherwise)


@_remembered
def at_most(left: Term, right: Term) -> Term:
    offset, weight, core = _primitive(*linear_form(add(left, right, -1)))
    if core is None:
        return constant(offset <= 0)
    if weight > 0:
        return _operation("<=", -offset // weight, core)
    return not_(_operation("<=", (offset - 1) // -weight, core))


@_remembered
def equal(left: Term, right: Term) -> Term:
    offset, weight, core = _primitive(*linear_form(add(left, right, -1)))
    if core is None or offset % weight:
        return constant(core is None and not offset)
    if core.is_condition and -offset // weight in (0, 1):
        return core if offset else not_(core)
    return _operation("==", -offset // weight, core)


def within(term: Term, least: int, most: int) -> Term:
    return all_of(at_most(constant(least), term), at_most(term, constant(most)))


def truth(term: Term) -> Term:
    return term if term.is_condition else not_(equal(term, FALSE))


def not_(condition: Term) -> Term:
    return add(TRUE, condition, -1)


@_remembered
def all_of(*conditions: Term) -> Term:
    kept = set(conditions) - {TRUE}
    if FALSE in kept or any(not_(one) in kept for one in kept):
        return FALSE
    if len(kept) < 2:
        return kept.pop() if kept else TRUE
    return _operation("and", None, *sorted(kept, key=_serial))


def any_of(*conditions: Term) -> Term:
    return not_(all_of(*map(not_, conditions)))


def conjuncts(condition: Term) -> list[Term]:
    if condition.kind != "and":
        return [] if condition is TRUE else [condition]
    return [one for operand in condition.operands for one in conjuncts(operand)]


def _primitive(offset: int, weights: Mapping[Term, int]) -> tuple[int, int, Term | None]:
    """Writes a sum as `offset + weight * core`. Multiples of one sum get the same core."""
    terms = sorted((term for term in weights if weights[term]), key=_serial)
    if not terms:
        return offset, 0, None
    weight = math.gcd(*weights.values()) * (1 if weights[terms[0]] > 0 else -1)
    if len(terms) == 1:
        return offset, weight, terms[0]
    shares = tuple(weights[term] // weight for term in terms)
    return offset, weight, _operation("sum", (0, shares), *terms)


def _sum(offset: int, weights: Mapping[Term, int]) -> Term:
    offset, weight, core = _primitive(offset, weights)
    if core is None:
        return constant(offset)
    return core if (offset, weight) == (0, 1) else _operation("sum", (offset, (weight,)), core)


def _operation(kind: Kind, data: Any, *operands: Term) -> Term:
    values = bounds(kind, data, [operand.span for operand in operands])
    return _made(kind, data, operands, values) if values[2] else constant(values[0])


def _made(kind: Kind, data: Any, operands: tuple[Term, ...], values: Span) -> Term:
    key = (kind, data, operands, values)
    if (term := _terms.get(key)) is None:
        term = _terms[key] = Term(kind, data, operands, values)
    return term


FALSE, TRUE = constant(0), constant(1)
