"""Gives the verdicts on the cells that share a device and columns, and differ in their sizes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kernel_meta.analysis.presence.verdicts import Tree, Trees, Verdict
from kernel_meta.analysis.proof import terms as t
from kernel_meta.analysis.proof.calls import Calls
from kernel_meta.analysis.proof.choices import Prover
from kernel_meta.analysis.proof.solver import Example, solve
from kernel_meta.analysis.proof.terms import FALSE, Span, Term
from kernel_meta.analysis.subtables import Group
from kernel_meta.arch import Device

Spans = Mapping[str, Span]

# Fewer values may be easier to prove, but each failed try costs the solver's whole budget.
_MAX_RETRIES = 8


class Risk(NamedTuple):
    """A cell gets the verdict if some call in it meets all the conditions."""

    verdict: Verdict
    conditions: tuple[Term, ...]
    calls: Calls
    why: str = ""
    is_absence: bool = False
    """If so, the cell gets the verdict if no call meets them."""


class Judge:
    def __init__(self, trees: Trees, prover: Prover, derived: frozenset[str]) -> None:
        self._trees, self._prover, self.derived = trees, prover, derived
        sizes = [axis for axis in trees.axes if axis.role == "size"]
        self.depth = len(trees.axes) - len(sizes)
        self._values = {axis.name: [int(values[0]) for values in axis.classes] for axis in sizes}
        self._listed = {name: t.hull(values) for name, values in self._values.items()}
        self._free = Calls(None, {}, self._listed)
        self._retries = _MAX_RETRIES
        self._known: dict[object, Tree] = {}
        self._decide = functools.cache(self._tree)
        self.examples: dict[Verdict, tuple[Risk, Example]] = {}

    def required(self, group: Group, device: Device, exclusions: int, must_settle: bool) -> Tree:
        """Unless the request `must_settle`, its caller may add tuning values to break a tie."""
        key = (device, exclusions, *map(self._prover.likeness().__getitem__, group.numbers))
        if key not in self._known:
            risks = (
                r for r in self._risks(group, device, must_settle) if FALSE not in r.conditions
            )
            self._known[key] = self._decide(exclusions, tuple(dict.fromkeys(risks)))
        return self._known[key]

    def forbidden(self, guards: Sequence[str], exclusions: int) -> Tree:
        fits = t.any_of(*map(self._free.guard, guards))
        return self._decide(exclusions, (Risk(Verdict.FORBIDDEN, (fits,), self._free),))

    def _risks(self, group: Group, device: Device, must_settle: bool) -> Iterator[Risk]:
        """They come in the order in which a live call would meet them."""
        prover = self._prover
        calls = prover.calls(group.number, self.derived, tuple(self._listed.items()))

        def risk(verdict: Verdict, *conditions: Term, why: str = "") -> Risk:
            return Risk(verdict, (*conditions, calls.assumed_by(*conditions)), calls, why)

        why = "the checks and lets of [call] allow no call with these values"
        yield Risk(Verdict.REFUSED, (calls.well_formed,), calls, why, is_absence=True)
        for demand in calls.demands:
            conditions = demand.broken, calls.assumed_by(demand.broken, with_demands=False)
            yield Risk(Verdict.REFUSED, conditions, calls, f"the call needs {demand.text}")
        choice = prover.choose(group, device, calls, self.derived)
        yield risk(Verdict.MISSING, t.not_(choice.fits))
        for tier, ties in choice.ties:
            # A call has no further column to give, and none tells overlapping guards apart.
            if prover.signature or not group.subtable.varying(tier):
                yield risk(Verdict.AMBIGUOUS, ties)
            elif must_settle:
                yield risk(Verdict.UNRANKED, ties)
            elif prover.without_binary.issuperset(group.subtable.numbers_of(tier)):
                yield risk(Verdict.NO_BINARY, ties)
        for number, chosen in choice.chosen.items():
            if number in prover.without_binary:
                yield risk(Verdict.NO_BINARY, chosen)
            for demand in prover.demands(number, device, calls):
                if demand.is_exact and solve(demand.broken) != "none":
                    why = f"the launch needs {demand.text}"
                    yield risk(Verdict.REFUSED, demand.broken, chosen, why=why)

    def _tree(self, exclusions: int, risks: Sequence[Risk]) -> Tree:
        tree = self._over_sizes(self.depth, exclusions, risks, self._listed)
        assert tree is not None  # A single cell always gets a verdict.
        return tree

    def _over_sizes(
        self, depth: int, exclusions: int, risks: Sequence[Risk], box: Spans
    ) -> Tree | None:
        """Gives None unless one tree is right for all the values of earlier axes in the box."""
        trees = self._trees
        verdict, risks = self._verdict(risks, box)
        if verdict or depth == len(trees.axes):
            return verdict and trees.uniform(depth, exclusions, verdict)
        axis, children = trees.axes[depth], list[Tree]()
        values = self._values[axis.name]
        waiting = [(0, len(values))]
        while waiting:
            start, end = waiting.pop()
            narrowed = {**box, axis.name: t.hull(values[start:end])}
            masks = [exclusions & mask for mask in axis.exclusions[start:end]]
            below = {
                mask: self._over_sizes(depth + 1, mask, risks, narrowed) for mask in set(masks)
            }
            if None not in below.values():
                children += filter(None, map(below.get, masks))
            elif end - start > 1:
                waiting += [((start + end) // 2, end), (start, (start + end) // 2)]
            else:
                return None
        return trees.join(depth, tuple(children))

    def _verdict(self, risks: Sequence[Risk], box: Spans) -> tuple[Verdict | None, Sequence[Risk]]:
        """The verdict on every cell of a box, or else the risks that its parts may still run."""
        for at, risk in enumerate(risks):
            answer, goal = solve(*risk.conditions, box=box), t.all_of(*risk.conditions)
            is_spread = any(box[name][2] for name in goal.variables & box.keys())
            if answer == "unknown" and is_spread and self._retries > 0:
                self._retries -= 1
                return None, risks[at:]
            if is_spread and not isinstance(answer, str):
                # An example stands for all cells if it holds there with the same other sizes.
                fixed = {**{name: (v, v, 0) for name, v in answer.items()}, **box}
                if solve(t.not_(goal), box=fixed) != "none":
                    return None, risks[at:]
            if answer == "unknown" or (answer == "none") == risk.is_absence:
                verdict = Verdict.NOT_PROVED if answer == "unknown" else risk.verdict
                self.examples.setdefault(verdict, (risk, {} if isinstance(answer, str) else answer))
                return verdict, ()
        return Verdict.PASSED, ()
