"""Puts every cell of a requirement to the resolver, an axis at a time.

Cells that share their first values share the work for them, and once no row is left, all the cells
below have one verdict.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from operator import or_
from typing import NamedTuple

from kernel_meta.analysis.presence.axes import Axis
from kernel_meta.analysis.presence.requirements import Requirement
from kernel_meta.analysis.presence.verdicts import Tree, Trees, Verdict
from kernel_meta.analysis.requests import choose, request_columns, rows_without_binary
from kernel_meta.analysis.subtables import Subtable
from kernel_meta.arch import Device
from kernel_meta.resolve.resolver import GuardRows, Resolver
from kernel_meta.resolve.rowsets import RowSet, row_numbers, row_set

# Past both, cutting the table into subtables costs less than working on its long sets of rows.
_MANY_ROWS = 16384
_MANY_CELLS = 1024


class Subject:
    """A family under check, with what all its requirements share."""

    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self.whole = Subtable(resolver.table)
        self.without_binary = set(row_numbers(rows_without_binary(resolver.table)))
        self.needed = resolver.required
        """With these columns, a cell is a request that could be made as it stands."""
        if resolver.table.call is not None:
            columns = resolver.table.columns
            self.needed |= {n for n in request_columns(resolver.table) if columns[n].tuning}


class _Given(NamedTuple):
    """Stands for the value that a cell gives to a column."""

    name: str


class _View:
    """What a walk needs of one subtable again and again."""

    def __init__(self, subtable: Subtable, subject: Subject, implied: dict[str, object]) -> None:
        self.subtable = subtable
        self.by_default = subtable.select(implied)[0]
        lacking = subject.without_binary
        places = [at for at, n in enumerate(subtable.numbers) if n in lacking] if lacking else []
        self.without_binary = row_set(places, len(subtable.numbers))
        self.classes: dict[int, list[tuple[RowSet, int]]] = {}
        self.fitting: RowSet = 0
        self.sizes: dict[str, int] | None = None
        self.guards = GuardRows(0, 0)


class Walk:
    def __init__(self, requirement: Requirement, axes: Sequence[Axis], subject: Subject) -> None:
        self._axes, self._subject, self._driver = axes, subject, requirement.min_driver
        self._is_forbid = requirement.kind == "forbid"
        self._no_rows = Verdict.PASSED if self._is_forbid else Verdict.MISSING
        self.trees = Trees(axes)
        everyone = (1 << len(requirement.exclusions)) - 1
        to_come = accumulate((axis.named_by for axis in reversed(axes)), or_, initial=0)
        self._settled = [everyone & ~mask for mask in reversed(list(to_come))]
        """For each depth, the exclusions that name no further axis."""

        given = {axis.name: _Given(axis.name) for axis in axes if axis.role == "column"}
        self._is_request = given.keys() >= subject.needed and "arch" in requirement.axes
        implied = {n: v for n, v in subject.resolver.with_defaults(given).items() if n not in given}
        self._followers = {n: v.name for n, v in implied.items() if isinstance(v, _Given)}
        self._defaults = {n: v for n, v in implied.items() if n not in self._followers}
        self._open = [n for n in subject.resolver.columns if n not in given and n not in implied]

        self._sizes: dict[str, int] = {}
        self._device: Device | None = None
        self._by_guards: dict[tuple[GuardRows, int], Tree] = {}
        self._without_rows: dict[tuple[int, int], Tree] = {}
        self._top = _View(subject.whole, subject, self._defaults)
        self._fitting: set[int] = set()
        self.tree = self._over_sizes(0, everyone, {})

    def fitting_rows(self) -> set[int]:
        """The entries that fit one of the cells."""
        return self._fitting.union(self._top.subtable.numbers_of(self._top.fitting))

    def _over_sizes(self, depth: int, exclusions: int, sizes: dict[str, int]) -> Tree:
        if exclusions & self._settled[depth]:
            return Verdict.EXCLUDED
        if depth < len(self._axes) and (axis := self._axes[depth]).role == "size":
            children = [
                self._over_sizes(depth + 1, exclusions & mask, {**sizes, axis.name: int(values[0])})
                for values, mask in zip(axis.classes, axis.exclusions, strict=True)
            ]
            return self.trees.join(depth, tuple(children))
        guards = self._top.subtable.guard_rows(sizes, self._top.subtable.everything)
        if (guards, exclusions) not in self._by_guards:
            self._sizes = sizes
            rows = guards.passing | guards.undecided
            self._by_guards[guards, exclusions] = self._over_devices(depth, exclusions, rows)
        return self._by_guards[guards, exclusions]

    def _over_devices(self, depth: int, exclusions: int, rows: RowSet) -> Tree:
        if depth == len(self._axes) or (axis := self._axes[depth]).role != "arch":
            return self._over_columns(depth, exclusions, self._top, rows)
        children = []
        for (arch,), mask in zip(axis.classes, axis.exclusions, strict=True):
            self._device = Device(str(arch), self._driver)
            usable = rows & self._top.subtable.device_rows(self._device).usable
            children.append(self._over_columns(depth + 1, exclusions & mask, self._top, usable))
        return self.trees.join(depth, tuple(children))

    def _over_columns(self, depth: int, exclusions: int, view: _View, rows: RowSet) -> Tree:
        if exclusions & self._settled[depth]:
            return Verdict.EXCLUDED
        if not rows:
            return self._over_nothing(depth, exclusions)
        if depth == len(self._axes):
            return self._judge(view, rows)
        classes = view.classes.get(depth)
        if classes is None:
            axis = self._axes[depth]
            is_large = len(view.subtable.numbers) > _MANY_ROWS and len(axis.classes) > 1
            if is_large and self.trees.cells_from[depth] > _MANY_CELLS:
                return self._over_subtables(depth, exclusions, view, rows)
            sets = [view.subtable.columns[axis.name][values[0]] for values in axis.classes]
            classes = view.classes[depth] = list(zip(sets, axis.exclusions, strict=True))
        children = [
            self._over_columns(depth + 1, exclusions & mask, view, left)
            if (left := rows & having) or exclusions
            else self._no_rows
            for having, mask in classes
        ]
        return self.trees.join(depth, tuple(children))

    def _over_subtables(self, depth: int, exclusions: int, view: _View, rows: RowSet) -> Tree:
        axis = self._axes[depth]
        field = self._subject.resolver.table.fields[axis.name]
        groups = {
            field.at(group.number): group for group in view.subtable.groups([axis.name], rows)
        }
        subtables = {group.subtable for group in groups.values()}
        views = {subtable: _View(subtable, self._subject, self._defaults) for subtable in subtables}
        children = []
        for values, mask in zip(axis.classes, axis.exclusions, strict=True):
            group = groups.get(values[0])
            inner, left = (views[group.subtable], group.rows) if group else (view, 0)
            children.append(self._over_columns(depth + 1, exclusions & mask, inner, left))
        for subtable, inner in views.items():
            self._fitting.update(subtable.numbers_of(inner.fitting))
        return self.trees.join(depth, tuple(children))

    def _over_nothing(self, depth: int, exclusions: int) -> Tree:
        if not exclusions:
            return self._no_rows
        if (depth, exclusions) not in self._without_rows:
            masks = self._axes[depth].exclusions
            children = [self._over_columns(depth + 1, exclusions & m, self._top, 0) for m in masks]
            self._without_rows[depth, exclusions] = self.trees.join(depth, tuple(children))
        return self._without_rows[depth, exclusions]

    def _judge(self, view: _View, rows: RowSet) -> Verdict:
        """For a cell that some rows fit."""
        if self._is_forbid:
            return Verdict.FORBIDDEN
        view.fitting |= rows
        if view.without_binary and not self._has_binary(view, rows):
            return Verdict.NO_BINARY
        if not self._is_request or self._device is None:
            return Verdict.PASSED
        subtable, guards = view.subtable, self._guards(view)
        rows &= view.by_default
        for name, source in self._followers.items():
            if rows:
                rows &= subtable.columns[name][
                    subtable.columns[source].field.at(rows.bit_length() - 1)
                ]
        if not rows:
            return Verdict.NOT_BY_DEFAULT
        if rows & guards.undecided:
            return Verdict.PASSED
        rows = subtable.best(rows, self._device, guards)
        if rows.bit_count() == 1:
            return Verdict.NO_BINARY if rows & view.without_binary else Verdict.PASSED
        # A call has no further column to give, and none tells overlapping guards apart.
        if subtable.table.call is None and any(
            subtable.columns[n].varies_in(rows) for n in self._open
        ):
            return Verdict.UNRANKED
        return Verdict.AMBIGUOUS

    def _has_binary(self, view: _View, rows: RowSet) -> bool:
        """An entry with no binary also hides those that it is chosen over."""
        subtable, having = view.subtable, rows & ~view.without_binary
        if having == rows or self._device is None:
            return bool(having)
        while having:
            variant, place = rows, having.bit_length() - 1
            for by_value in subtable.columns.values():
                variant &= by_value[by_value.field.at(place)]
            if choose(subtable, variant, self._device, self._guards(view)) & having:
                return True
            having &= ~variant
        return False

    def _guards(self, view: _View) -> GuardRows:
        if view.sizes is not self._sizes:
            view.sizes, view.guards = (
                self._sizes,
                view.subtable.guard_rows(self._sizes, view.subtable.everything),
            )
        return view.guards
