"""What the check can say of a cell, and a compact record of what it said of each.

The record is a tree with a level for each axis, in which equal subtrees are one. So it is as large
as the holes are irregular, however many cells there are, and it folds into few lines.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from itertools import accumulate
from operator import or_

from kernel_meta.analysis.presence.axes import Axis
from kernel_meta.columns import Value

Box = Mapping[str, Sequence[Value]]
"""The cells that are the cross product of some values."""


class Verdict(Enum):
    MISSING = "no kernel"
    NO_BINARY = "entry has no binary"
    AMBIGUOUS = "ambiguous"
    FORBIDDEN = "forbidden, but has a kernel"
    UNRANKED = "ambiguous without more columns"
    NOT_BY_DEFAULT = "no kernel with the default values"
    REFUSED = "the call is refused"
    NOT_PROVED = "not proved"
    PASSED = "passed"
    EXCLUDED = "excluded"

    __hash__ = object.__hash__  # Enum's own is written in Python, and this is a hot path.


FAULTS = tuple(one for one in Verdict if one not in (Verdict.PASSED, Verdict.EXCLUDED))


class Branch:
    """One child for each class of the axis at its depth. A verdict stands for all below it."""

    __slots__ = ("children",)

    def __init__(self, children: tuple[Tree, ...]) -> None:
        self.children = children


Tree = Verdict | Branch


class Trees:
    """Makes trees over some axes, such that equal trees are the same object."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = axes
        self._made: list[dict[tuple[Tree, ...], Tree]] = [{} for _ in axes]
        lengths = [sum(map(len, axis.classes)) for axis in axes]
        self.cells_from = [math.prod(lengths[depth:]) for depth in range(len(axes) + 1)]
        to_come = accumulate((axis.named_by for axis in reversed(axes)), or_, initial=0)
        self.settled = [~mask for mask in reversed(list(to_come))]
        """For each depth, it has the mask of the exclusions that name no further axis."""
        self.uniform = functools.cache(self._uniform)
        self.merged = functools.cache(self._merged)

    def join(self, depth: int, children: tuple[Tree, ...]) -> Tree:
        made = self._made[depth]
        tree = made.get(children)
        if tree is None:
            first = children[0]
            is_uniform = isinstance(first, Verdict) and children.count(first) == len(children)
            tree = made[children] = first if is_uniform else Branch(children)
        return tree

    def _uniform(self, depth: int, exclusions: int, verdict: Verdict) -> Tree:
        """Gives one verdict to every cell that escapes the exclusions."""
        if exclusions & self.settled[depth]:
            return Verdict.EXCLUDED
        if not exclusions:
            return verdict
        masks = self.axes[depth].exclusions
        return self.join(
            depth, tuple(self.uniform(depth + 1, exclusions & m, verdict) for m in masks)
        )

    def _merged(self, depth: int, needs_both: bool, one: Tree, other: Tree) -> Tree:
        """A cell passes if it does in both trees, or else if it does in either."""
        if isinstance(one, Verdict) and isinstance(other, Verdict):
            if needs_both:
                return other if one is Verdict.PASSED else one
            return other if one is Verdict.MISSING or other is Verdict.PASSED else one
        count = len(self.axes[depth].classes)
        sides = (s.children if isinstance(s, Branch) else [s] * count for s in (one, other))
        return self.join(
            depth, tuple(map(functools.partial(self.merged, depth + 1, needs_both), *sides))
        )

    def count(self, tree: Tree, start: int = 0) -> Counter[Verdict]:
        counts = Counter[Verdict]()
        ways: dict[Tree, int] = {tree: 1}
        for depth, cells in enumerate(self.cells_from[start:], start):
            below: dict[Tree, int] = {}
            for node, paths in ways.items():
                if isinstance(node, Verdict):
                    counts[node] += paths * cells
                    continue
                for values, child in zip(self.axes[depth].classes, node.children, strict=True):
                    below[child] = below.get(child, 0) + paths * len(values)
            ways = below
        return counts

    def boxes(self, tree: Tree, verdict: Verdict) -> Iterator[Box]:
        """Gives boxes that do not overlap and hold just the cells with this verdict."""
        kept = [list(range(len(axis.classes))) for axis in self.axes]
        # A value that fails everywhere gets a line of its own, and so splits no other.
        for depth, mixed in enumerate(self._mixed_classes(tree, verdict)):
            if whole := [at for at in kept[depth] if at not in mixed]:
                yield self._box([*kept[:depth], whole, *kept[depth + 1 :]])
                kept[depth] = sorted(mixed)
                if not mixed:
                    return
        reduced, other = Trees(self.axes), next(one for one in Verdict if one is not verdict)

        @functools.cache
        def reduce(node: Tree, depth: int) -> Tree:
            if isinstance(node, Verdict):
                return node if node is verdict else other
            children = [reduce(node.children[at], depth + 1) for at in kept[depth]]
            return reduced.join(depth, tuple(children))

        def paths(node: Tree, above: list[list[int]]) -> Iterator[Box]:
            if node is verdict:
                yield self._box(above + kept[len(above) :])
            elif isinstance(node, Branch):
                leading: dict[Tree, list[int]] = {}
                for at, child in zip(kept[len(above)], node.children, strict=True):
                    leading.setdefault(child, []).append(at)
                for child in sorted(leading, key=lambda child: child is not verdict):
                    yield from paths(child, [*above, leading[child]])

        yield from paths(reduce(tree, 0), [])

    def _mixed_classes(self, tree: Tree, verdict: Verdict) -> Iterator[set[int]]:
        """Gives each axis's classes that hold a cell with another verdict."""
        nodes = {tree}
        for axis in self.axes:
            nodes.discard(verdict)
            branches = [node for node in nodes if isinstance(node, Branch)]
            leaves = nodes.difference(branches)
            yield (
                set(range(len(axis.classes)))
                if leaves
                else {
                    at
                    for b in branches
                    for at, child in enumerate(b.children)
                    if child is not verdict
                }
            )
            nodes = leaves.union(*(branch.children for branch in branches))

    def _box(self, chosen: Sequence[Sequence[int]]) -> Box:
        return {
            axis.name: [value for at in classes for value in axis.classes[at]]
            for axis, classes in zip(self.axes, chosen, strict=True)
        }
