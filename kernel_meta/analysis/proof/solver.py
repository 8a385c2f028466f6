"""Finds values that meet some conditions, or proves that there are none.

Each term has a span, which narrows with those of its operands and its users. Where that settles
nothing, the search splits a condition, a remainder, a quotient or a variable into cases. An
example is always confirmed by evaluation, and "none" means that every case was refuted.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from kernel_meta import limits
from kernel_meta.analysis.proof import terms
from kernel_meta.analysis.proof.terms import FALSE, Span, Term, span

Example = Mapping[str, int]
Answer = Example | Literal["none", "unknown"]
Spans = dict[Term, Span]
_Inequality = tuple[int, dict[Term, int]]
"""It says that a constant plus some weighted terms is at least 0."""

_FEW_VALUES = 64
_MAX_INEQUALITIES = 400
_VISITS_PER_TERM = 20


class _Refuted(Exception):
    pass


def solve(*conditions: Term, box: Mapping[str, Span] | None = None) -> Answer:
    """`box` narrows variables. The first conditions are tried alone, so put the likeliest there."""
    if FALSE in conditions:
        return "none"
    answer: Answer = {}
    conditions = tuple(one for one in conditions if one is not terms.TRUE)
    for count in range(1, len(conditions) + 1):
        goal = terms.all_of(*conditions[:count])
        narrowed = tuple(item for item in (box or {}).items() if item[0] in goal.variables)
        steps = limits.SOLVER_STEPS // (1 if goal is terms.all_of(*conditions) else 50)
        if (answer := _solve(goal, narrowed, steps)) == "none":
            break
    return answer


def values_at(example: Example, asked: Iterable[Term]) -> dict[Term, int]:
    """A variable that the example leaves open takes its usual value."""
    return terms.evaluate(
        terms.in_order(asked), lambda v: example.get(v.data, _usual_value(v.span))
    )


def _usual_value(values: Span) -> int:
    """Examples read best with small sizes that are not 0."""
    first, last, step = values
    return min(first if first >= 1 else 1 + (first - 1) % (step or 1), last)


@functools.lru_cache(maxsize=1 << 14)
def _solve(goal: Term, box: tuple[tuple[str, Span], ...], steps: int) -> Answer:
    return _Search(goal, steps).run(dict(box))


class _Search:
    def __init__(self, goal: Term, steps: int) -> None:
        self._goal, self._terms = goal, terms.in_order([goal])
        # Many guards need many steps, but a small question that is not settled soon never will be.
        self._steps = min(steps, steps // 10 + len(self._terms) ** 2)
        self._variables = [term for term in self._terms if term.kind == "variable"]
        self._users: dict[Term, list[Term]] = {term: [term] for term in self._terms}
        for term in self._terms:
            for operand in set(term.operands):
                self._users[operand].append(term)

    def run(self, box: Mapping[str, Span]) -> Answer:
        start = [(v, box[v.data]) for v in self._variables if v.data in box]
        order = itertools.count(0, -1)
        # Cases with the fewest second choices come first, so that no endless one hides an example.
        cases = [(0, 0, {t: t.span for t in self._terms}, [*start, (self._goal, (1, 1, 0))], True)]
        while cases:
            if self._steps < 0:
                return "unknown"
            cost, _, spans, choices, is_new = heapq.heappop(cases)
            try:
                spans = self._narrowed(spans, choices)
            except _Refuted:
                continue
            values = terms.evaluate(self._terms, lambda v: _usual_value(spans[v]))  # noqa: B023
            self._steps -= len(values) // 4
            if values[self._goal]:
                return {variable.data: values[variable] for variable in self._variables}
            term = self._to_split(spans, values)
            if term is None or (is_new and not term.is_condition and self._is_infeasible(spans)):
                continue
            for extra, piece in _pieces(spans[term], values[term]):
                case = (cost + extra, next(order), spans, [(term, piece)], term.is_condition)
                heapq.heappush(cases, case)
        return "none"

    def _narrowed(self, before: Spans, choices: list[tuple[Term, Span]]) -> Spans:
        spans, waiting, queued = dict(before), deque[Term](), set[Term]()

        def narrow(term: Term, values: Span) -> None:
            if (common := _common(spans[term], values)) != spans[term]:
                if common[0] > common[1]:
                    raise _Refuted
                spans[term] = common
                waiting.extend(user for user in self._users[term] if user not in queued)
                queued.update(self._users[term])

        for choice in choices:
            narrow(*choice)
        # `a < b and b < a` would narrow by one at a time for ever.
        for _ in range(_VISITS_PER_TERM * len(spans)):
            if not waiting:
                break
            queued.remove(term := waiting.popleft())
            if term.operands:
                self._steps -= 1 + len(term.operands) // 16
                operands = [spans[operand] for operand in term.operands]
                narrow(term, terms.bounds(term.kind, term.data, operands))
                for at, values in _implied(term, spans[term], operands):
                    narrow(term.operands[at], values)
        return spans

    def _to_split(self, spans: Spans, values: Mapping[Term, int]) -> Term | None:
        """Finds something open under a term that the guess puts outside its span."""
        wrong = {t for t in self._terms if not _holds(spans[t], values[t])}
        waiting = [t for t in self._terms if t in wrong and wrong.isdisjoint(t.operands)]
        seen, open_terms = set(waiting), []
        for term in waiting:
            operands = term.operands
            if term.kind in ("if", "max") and not (test := spans[operands[0]])[2]:
                operands = (operands[1 if test[0] else 2],)
            for operand in operands:
                if operand.is_condition and spans[operand][2]:
                    return operand
                if operand not in seen and not operand.is_condition:
                    seen.add(operand)
                    waiting.append(operand)
            if count := spans[term][2] and (spans[term][1] - spans[term][0]) // spans[term][2]:
                is_case = term.kind == "%" and count < _FEW_VALUES and term not in wrong
                open_terms += [(count, term)] if term.kind in ("variable", "//") or is_case else []
        if open_terms:
            return min(open_terms, key=lambda counted: counted[0])[1]
        return next((variable for variable in self._variables if spans[variable][2]), None)

    def _is_infeasible(self, spans: Spans) -> bool:
        """Eliminates terms from the linear facts one by one (Fourier-Motzkin)."""
        facts = [fact for fact in _linear_facts(spans) if len(fact[1]) > 1]
        involved = sorted(
            {term for _, weights in facts for term in weights}, key=lambda t: t.serial
        )
        for term in involved:
            facts += [(-spans[term][0], {term: 1}), (spans[term][1], {term: -1})]
        for term in reversed(involved):
            lower = [fact for fact in facts if fact[1].get(term, 0) > 0]
            upper = [fact for fact in facts if fact[1].get(term, 0) < 0]
            facts = [fact for fact in facts if term not in fact[1]]
            if len(facts) + len(lower) * len(upper) > _MAX_INEQUALITIES:
                continue
            self._steps -= len(lower) * len(upper)
            for (low, lows), (high, highs) in itertools.product(lower, upper):
                a, b = -highs[term], lows[term]
                weights = {t: a * lows.get(t, 0) + b * highs.get(t, 0) for t in lows | highs}
                if common := math.gcd(*weights.values()):
                    weights = {t: weight // common for t, weight in weights.items() if weight}
                    facts.append(((a * low + b * high) // common, weights))
                elif a * low + b * high < 0:
                    return True
        return False


def _linear_facts(spans: Spans) -> Iterator[_Inequality]:
    def between(least: int, term: Term, most: int) -> Iterator[_Inequality]:
        offset, weights = terms.linear_form(term)
        yield offset - least, weights
        yield most - offset, {one: -weight for one, weight in weights.items()}

    for term, (first, last, _) in spans.items():
        if term.kind == "sum" and len(term.operands) > 1:
            yield from between(first, term, last)
        elif term.kind in ("if", "max") and not (test := spans[term.operands[0]])[2]:
            yield from between(0, terms.add(term, term.operands[1 if test[0] else 2], -1), 0)
        elif term.kind == "max":
            yield from (terms.linear_form(terms.add(term, one, -1)) for one in term.operands[1:])
        elif term.kind == "//" and not (by := spans[term.operands[1]])[2] and by[0] > 0:
            offset, weights = terms.linear_form(term.operands[0])
            yield offset, weights | {term: -by[0]}
            yield by[0] - 1 - offset, {t: -weight for t, weight in weights.items()} | {term: by[0]}


def _implied(term: Term, result: Span, operands: list[Span]) -> Iterator[tuple[int, Span]]:
    """Gives spans that the operands must lie in, by place, for the term to lie in `result`."""
    first, last, step = result
    low, high, stride = operands[0]
    match term.kind:
        case "sum":
            yield from _implied_by_sum(term, result, operands)
        case "and":
            undecided = [at for at, values in enumerate(operands) if values != (1, 1, 0)]
            if first or (not last and len(undecided) == 1):
                yield from ((at, result) for at in undecided)
        case "<=" if not step:
            yield 0, span(low, term.data) if first else span(term.data + 1, high)
        case "==" if not step:
            other = span(low + (low == term.data), high - (high == term.data))
            yield 0, (term.data, term.data, 0) if first else other
        case "if" | "max":
            if not stride:
                yield 1 if low else 2, result
            for at in 1, 2:
                if (common := _common(operands[at], result))[0] > common[1]:
                    yield 0, (at - 1, at - 1, 0)
                if term.kind == "max":
                    yield at, span(operands[at][0], last)
        case "*" if all(values[0] >= 0 or values[1] <= 0 for values in operands):
            sizes = [sorted(map(abs, values[:2])) for values in operands]
            smallest, largest = sorted(map(abs, result[:2]))
            for at, (least, most) in enumerate(reversed(sizes)):
                near, far = -(-smallest // (most or 1)), largest // least if least else sizes[at][1]
                yield at, span(near, far) if operands[at][0] >= 0 else span(-far, -near)
        case "//" if operands[1][0] > 0:
            least, most, _ = operands[1]
            ends = (last + 1) * least, (last + 1) * most
            yield 0, span(min(first * least, first * most), max(ends) - 1)
            if low >= 0 and first >= 0:
                yield 1, span(low // (last + 1) + 1, high // first if first else most)
        case "%" if operands[1][0] > 0:
            yield 0, span(low, high, math.gcd(step, operands[1][0], operands[1][2]), first)


def _implied_by_sum(term: Term, result: Span, operands: list[Span]) -> Iterator[tuple[int, Span]]:
    total = terms.bounds("sum", term.data, operands)
    if total == result:
        return
    weights = term.data[1]
    for at, (weight, (low, high, _)) in enumerate(zip(weights, operands, strict=True)):
        own = sorted((weight * low, weight * high))
        first, last = result[0] - total[1] + own[1], result[1] - total[0] + own[0]
        others = (
            w * s[2] for n, (w, s) in enumerate(zip(weights, operands, strict=True)) if n != at
        )
        size = abs(weight)
        first, last, step = _common(
            span(first, last, math.gcd(result[2], *others)), span(own[0], own[1], size)
        )
        ends = (first, last) if weight > 0 else (-last, -first)
        yield at, (ends[0] // size, ends[1] // size, step // size) if first <= last else (1, 0, 0)


def _common(one: Span, other: Span) -> Span:
    (a, b, step), (c, d, stride) = one, other
    first, last = max(a, c), min(b, d)
    if first > last or step == 1 == stride:
        return first, last, int(first < last)
    if not (step and stride):
        return span(first, last, step or stride, a if step else c)
    common = math.gcd(step, stride)
    if (c - a) % common:
        return 1, 0, 0
    through = a + step * ((c - a) // common * pow(step // common, -1, stride // common))
    return span(first, last, step * stride // common, through)


def _holds(values: Span, value: int) -> bool:
    return values[0] <= value <= values[1] and (value - values[0]) % (values[2] or 1) == 0


def _pieces(values: Span, guess: int) -> Iterator[tuple[int, Span]]:
    """Cuts a span around the guess, and says how much of a second choice each piece is."""
    first, last, step = values
    if last - first == step:
        yield from ((int(value == guess), (value, value, 0)) for value in (first, last))
        return
    guess = guess if _holds(values, guess) else first
    low, high = (guess + 1, last) if guess < last else (first, guess - 1)
    middle = math.isqrt(low * high) if 0 < 4 * low < high else (low + high) // 2
    ranges = [(0, guess, guess), (1, low, middle), (2, middle + 1, high)]
    for cost, *ends in ranges + [(1, first, guess - 1)] * (guess < last):
        if (piece := span(ends[0], ends[1], step, first))[0] <= piece[1]:
            yield cost, piece
