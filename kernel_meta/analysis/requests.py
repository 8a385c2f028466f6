"""The requests that a table can be asked: which devices, which columns and which sizes matter."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from kernel_meta import expression
from kernel_meta.analysis.subtables import Group, Subtable
from kernel_meta.arch import KNOWN_CHIPS, Device, parse_device, runs_on
from kernel_meta.errors import RequestError
from kernel_meta.launch.call import Signature
from kernel_meta.resolve.matching import GuardRows, Matcher
from kernel_meta.resolve.rowsets import RowSet, row_set
from kernel_meta.table import Table

Sizes = Mapping[str, int]

_USUAL_SIZES = (1, 2, 3, 16, 128, 4096, 1 << 20)
_MAX_TESTS = 50_000


def devices_for(table: Table) -> list[Device]:
    """Each known device that can run one of the table's targets, and each that a target names."""
    names = {*KNOWN_CHIPS, *(parse_device(target).arch for target in table.targets)}
    devices = [Device(name) for name in sorted(names, key=lambda n: (n[0] == "g", len(n), n))]
    return [d for d in devices if any(runs_on(target, d) for target in table.targets)]


def drivers_for(*tables: Table) -> list[int | None]:
    """One driver for each choice that drivers can make, newest first. None is any new one."""
    versions = {version for table in tables for version in table.fields["min_driver"].values}
    return [None, *sorted(versions, reverse=True)[1:]]


def chooses_tuning(table: Table) -> bool:
    """If not, as in imported tables, the library's own dispatcher names every column."""
    preferred = any(column.prefer for column in table.columns.values())
    return table.call is not None or preferred or bool(table.guards)


def request_columns(table: Table) -> list[str]:
    """Those that an ordinary request gives, or leaves to their defaults."""
    if not chooses_tuning(table):
        return list(table.columns)
    from_call = Signature(table.call, table.columns, table.name).scope.kinds if table.call else {}
    return [name for name, c in table.columns.items() if not c.tuning or name in from_call]


def rows_without_binary(table: Table) -> RowSet:
    """A table that was imported alone has none, since its rows are taken at their word."""
    return row_set(table.rows_without_binary() if table.has_binaries else (), len(table))


def choose(matcher: Matcher, rows: RowSet, device: Device, guards: GuardRows) -> RowSet:
    """What the resolver picks among the rows that have a request's columns."""
    rows &= matcher.device_rows(device).usable & (guards.passing | guards.undecided)
    return matcher.best(rows, device, guards)


def size_cases(
    group: Group, more_guards: frozenset[str] = frozenset()
) -> Iterator[tuple[Sizes, GuardRows]]:
    guards = group.subtable.guards_of(group.rows)
    for sizes in probe_sizes(guards | more_guards):
        yield sizes, guard_rows(group.subtable, guards, *sizes.items())


@functools.lru_cache(maxsize=256)
def guard_rows(subtable: Subtable, guards: frozenset[str], *sizes: tuple[str, int]) -> GuardRows:
    """Remembered, since the groups of a subtable mostly have the same guards."""
    return subtable.guard_rows(dict(sizes), subtable.everything)


@functools.lru_cache(maxsize=1024)
def probe_sizes(guards: frozenset[str]) -> list[Sizes]:
    """Sizes for each way in which some guards were seen to pass and fail together.

    They are sought around the guards' own constants, so a way that needs rarer sizes can be missed.
    """
    trees = [expression.parse(guard) for guard in sorted(guards)]
    names = sorted({name for tree in trees for name in expression.names(tree)})
    found: dict[tuple[bool, ...], Sizes] = {}
    candidates = [_candidates(name, trees) for name in names]
    for values in _combinations(candidates, _MAX_TESTS // max(len(trees), 1) or 1):
        sizes = dict(zip(names, values, strict=True))
        # No call can have sizes that a guard cannot be worked out for.
        with suppress(RequestError):
            found.setdefault(tuple(bool(expression.evaluate(t, sizes)) for t in trees), sizes)
    return list(found.values())


def _candidates(name: str, trees: Iterable[expression.Node]) -> list[int]:
    constants = {
        node
        for tree in trees
        if name in expression.names(tree)
        for node in expression.walk(tree)
        if isinstance(node, int)
    }
    near = {size for c in constants for size in (c - 1, c, c + 1, 2 * c) if size > 0}
    return [*sorted(near.union(_USUAL_SIZES)), 0]


def _combinations(candidates: Sequence[Sequence[int]], most: int) -> Iterator[Sequence[int]]:
    if math.prod(map(len, candidates)) <= most:
        return itertools.product(*candidates)
    seeded = random.Random(0)
    return ([seeded.choice(values) for values in candidates] for _ in range(most))
