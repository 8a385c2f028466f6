"""Puts every cell of a requirement to the resolver, an axis at a time.

Cells that share their first values share the work for them, and once no row is left, all the cells
below have one verdict.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernel_meta.analysis.presence.axes import Axis
from kernel_meta.analysis.presence.judge import Judge
from kernel_meta.analysis.presence.requirements import Requirement
from kernel_meta.analysis.presence.verdicts import FAULTS, Tree, Trees, Verdict
from kernel_meta.analysis.proof.choices import Prover
from kernel_meta.analysis.requests import devices_for, request_columns
from kernel_meta.analysis.subtables import Group, Subtable
from kernel_meta.arch import Device
from kernel_meta.resolve.resolver import Resolver
from kernel_meta.resolve.rowsets import RowSet

# Past both, cutting the table into subtables costs less than working on its long sets of rows.
_MANY_ROWS = 16384
_MANY_CELLS = 1024


class Subject:
    """A family under check, with what all its requirements share."""

    def __init__(self, resolver: Resolver) -> None:
        table, self.resolver = resolver.table, resolver
        self.whole, self.prover = Subtable(table), Prover(table, contiguous=True)
        self.asked = request_columns(table, optional=False)
        self.is_plain = table.call is None and not table.guards and not self.prover.without_binary
        """Then any entry that fits a cell's columns serves all its sizes."""


class _Given(NamedTuple):
    """It stands for the value that a cell gives to a column."""

    name: str


class _View:
    """What a walk needs of one subtable again and again."""

    def __init__(self, subtable: Subtable, defaults: dict[str, object]) -> None:
        self.subtable = subtable
        self.by_default = subtable.select(defaults)[0]
        self.classes: dict[int, list[tuple[RowSet, int]]] = {}
        self.reached: dict[int, RowSet] = {}
        """It has the rows that fit a cell's columns, by the exclusions left for its sizes."""


class Walk:
    def __init__(self, requirement: Requirement, axes: Sequence[Axis], subject: Subject) -> None:
        self._axes, self._subject, self._host = axes, subject, requirement.on_host
        self._is_forbid = requirement.kind == "forbid"
        self._no_rows = Verdict.PASSED if self._is_forbid else Verdict.MISSING
        self.trees = Trees(axes)

        resolver, signature = subject.resolver, subject.prover.signature
        columns = resolver.table.columns
        given = {axis.name: _Given(axis.name) for axis in axes if axis.role == "column"}
        # A column that follows from the sizes takes every value that they give it.
        lets = (signature.lets.keys() & columns.keys() if signature else set()) - given.keys()
        derived = lets | {
            n for n in columns.keys() - given.keys() if columns[n].default_from in lets
        }
        stated = signature.column_defaults if signature else {}
        implied = resolver.with_defaults({**stated, **given})
        implied = {n: v for n, v in implied.items() if n not in given and n not in derived}
        self._followers = {n: v.name for n, v in implied.items() if isinstance(v, _Given)}
        self._defaults = {n: v for n, v in implied.items() if n not in self._followers}
        self._open = [name for name in subject.asked if name not in given and name not in derived]
        needed = self._open if signature else resolver.required - given.keys()
        self._is_request = "arch" in requirement.axes and implied.keys() >= set(needed)
        self.judge = Judge(self.trees, subject.prover, frozenset(derived))
        self._size_depth = self.judge.depth
        self._fitting_suffices = subject.is_plain and not (self._is_request or self._is_forbid)

        self._devices: list[Device] = []
        self._views = [_View(subject.whole, self._defaults)]
        # A newer driver may pick another build, and that must work too.
        drivers = [oldest := requirement.min_driver]
        if oldest is not None and not self._is_forbid:
            drivers += [v for v in resolver.table.fields["min_driver"].values if v > oldest]
        everyone = (1 << len(requirement.exclusions)) - 1
        trees = (self._over_devices(everyone, driver) for driver in drivers)
        self.tree = functools.reduce(functools.partial(self.trees.merged, 0, True), trees)

    def fitting_rows(self) -> set[int]:
        """The entries that fit one of the cells."""
        found: set[int] = set()
        for view in self._views:
            for exclusions, rows in view.reached.items():
                for guard, having in view.subtable.fields["guard"].split(rows, str).items():
                    counts = self.trees.count(
                        self.judge.forbidden([guard], exclusions), self.judge.depth
                    )
                    if any(counts[verdict] for verdict in FAULTS):
                        found.update(view.subtable.numbers_of(having))
        return found

    def _over_devices(self, exclusions: int, driver: int | None) -> Tree:
        top = self._views[0]
        if not self._axes or (axis := self._axes[0]).role != "arch":
            self._devices = devices_for(top.subtable.table)
            return self._over_columns(0, exclusions, top, top.subtable.everything)
        children = []
        for (arch,), mask in zip(axis.classes, axis.exclusions, strict=True):
            self._devices = [Device(str(arch), driver, self._host)]
            usable = top.subtable.device_rows(self._devices[0]).usable
            children.append(self._over_columns(1, exclusions & mask, top, usable))
        return self.trees.join(0, tuple(children))

    def _over_columns(self, depth: int, exclusions: int, view: _View, rows: RowSet) -> Tree:
        if not rows or (exclusions and exclusions & self.trees.settled[depth]):
            return self.trees.uniform(depth, exclusions, self._no_rows)
        if depth == self._size_depth:
            view.reached[exclusions] = view.reached.get(exclusions, 0) | rows
            if self._fitting_suffices and not exclusions:
                return Verdict.PASSED
            return self._over_sizes(depth, exclusions, view, rows)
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
        views = {subtable: _View(subtable, self._defaults) for subtable in subtables}
        children = []
        for values, mask in zip(axis.classes, axis.exclusions, strict=True):
            group = groups.get(values[0])
            inner, left = (views[group.subtable], group.rows) if group else (view, 0)
            children.append(self._over_columns(depth + 1, exclusions & mask, inner, left))
        self._views += views.values()
        return self.trees.join(depth, tuple(children))

    def _over_sizes(self, depth: int, exclusions: int, view: _View, rows: RowSet) -> Tree:
        trees, subtable = self.trees, view.subtable
        if self._is_forbid:
            return self.judge.forbidden(Group(subtable, rows).guards, exclusions)
        if self._is_request:
            rows &= view.by_default
            for name, source in self._followers.items():
                if rows:
                    value = subtable.columns[source].field.at(rows.bit_length() - 1)
                    rows &= subtable.columns[name][value]
            if not rows:
                return trees.uniform(depth, exclusions, Verdict.NOT_BY_DEFAULT)
            return self.judge.required(Group(subtable, rows), self._devices[0], exclusions, True)
        passed = trees.uniform(depth, exclusions, Verdict.PASSED)
        if self._fitting_suffices:
            return passed
        tree = trees.uniform(depth, exclusions, Verdict.MISSING)
        for group, device in self._requests(subtable, rows):
            tree = trees.merged(
                depth, False, tree, self.judge.required(group, device, exclusions, False)
            )
            if tree is passed:
                break
        return tree

    def _requests(self, subtable: Subtable, rows: RowSet) -> Iterator[tuple[Group, Device]]:
        """Each way to fill in the columns and the device that a cell leaves out."""
        while rows:
            alike, place = rows, rows.bit_length() - 1
            for by_value in map(subtable.columns.__getitem__, self._open):
                alike &= by_value[by_value.field.at(place)]
            rows ^= alike
            for device in self._devices:
                if usable := alike & subtable.device_rows(device).usable:
                    yield Group(subtable, usable), device
