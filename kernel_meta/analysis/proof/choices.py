"""The condition under which the resolver chooses each entry of a group."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from kernel_meta import expression
from kernel_meta.analysis.proof import terms as t
from kernel_meta.analysis.proof.calls import Calls, Demand, names_in
from kernel_meta.analysis.proof.launches import Chip, EntryLaunch, launch_facts
from kernel_meta.analysis.proof.terms import FALSE, TRUE, Span, Term
from kernel_meta.analysis.requests import without_binary
from kernel_meta.analysis.subtables import Group
from kernel_meta.arch import Device
from kernel_meta.launch.call import Signature
from kernel_meta.launch.description import Launch, read_launch
from kernel_meta.resolve.matching import GuardRows
from kernel_meta.resolve.rowsets import RowSet, row_numbers
from kernel_meta.table import HOST_FIELD, ROW_FIELDS, Table

Listed = tuple[tuple[str, Span], ...]


class Choice(NamedTuple):
    chosen: dict[int, Term]
    """It has the condition for each usable row, by the row's number in the table."""
    fits: Term
    """Some entry fits."""
    ties: list[tuple[RowSet, Term]]
    """Each tier of several rows comes with the condition under which they tie."""


class Prover:
    """Works out terms for one table, and shares them between the groups that are alike."""

    def __init__(self, table: Table, contiguous: bool = False, use_signature: bool = True) -> None:
        self.table, self._contiguous = table, contiguous
        self.without_binary = without_binary(table)
        call = table.call if use_signature else None
        self.signature = Signature(call, table.columns, table.name) if call else None
        self._launches = {
            id(one): one for one in map(table.launch, range(len(table) if call else 0))
        }
        used = names_in([call, *self._launches.values()]) if call else set()
        self._used = [name for name in table.columns if name in used]
        self._in_call = []
        if self.signature:
            named = names_in(call)
            named |= {table.columns[name].default_from or "" for name in named & {*table.columns}}
            self._in_call = [
                n for n in table.columns if n in named and n in self.signature.scope.kinds
            ]
        self.likeness = functools.cache(self._likeness)
        self._calls = functools.cache(self._make_calls)
        self._read = functools.cache(self._read_launch)
        self._demands = functools.cache(self._make_demands)

    def calls(
        self, number: int, derived: frozenset[str] = frozenset(), listed: Listed = ()
    ) -> Calls:
        """The calls that have an entry's columns, but for those that they are left to derive."""
        given = (name for name in self._in_call if name not in derived)
        return self._calls(tuple((n, self.table.fields[n].at(number)) for n in given), listed)

    def guard(self, number: int) -> str:
        return str(self.table.fields["guard"].at(number))

    def _likeness(self, with_tuning: bool = True) -> list[int]:
        """Numbers the entries, such that equal numbers mean equal rank, guard, binary and launch.

        Tuning values do not rank the entries of a request that names them all.
        """
        table, numbers = self.table, range(len(self.table))
        names = [*ROW_FIELDS, *self._used, *self._in_call]
        for name, column in table.columns.items():
            if (with_tuning and column.tuning) or (self.signature and column.default_from):
                names.append(name)
        parts: list[Any] = [table.fields[name].codes() for name in dict.fromkeys(names)]
        parts.append(map(self.without_binary.__contains__, numbers))
        if self.signature:
            parts += [(id(table.launch(n)) for n in numbers), map(self.kernel_facts, numbers)]
        return list(map(dict[object, int]().setdefault, zip(*parts, strict=True), numbers))

    def choose(
        self, group: Group, device: Device, calls: Calls, derived: frozenset[str] = frozenset()
    ) -> Choice:
        subtable, fields = group.subtable, self.table.fields
        chosen, earlier, ties = dict[int, Term](), FALSE, []
        for tier in subtable.tiers(group.rows & subtable.device_rows(device).usable, device):
            fits = {}
            for place in row_numbers(tier):
                number = subtable.numbers[place]
                fits[place] = calls.guard(self.guard(number))
                for name in derived:
                    term, defined = calls.named(name)
                    value = t.constant(expression.as_integer(fields[name].at(number)))
                    fits[place] = t.all_of(fits[place], defined, t.equal(term, value))
            alone = {
                subtable.numbers[place]: t.all_of(fits[place], t.not_(rival), t.not_(earlier))
                for place, rival in _rivals(Group(subtable, tier), device, fits).items()
            }
            chosen |= alone
            leads = t.all_of(t.any_of(*fits.values()), t.not_(earlier))
            if len(fits) > 1:
                ties.append((tier, t.all_of(leads, t.not_(t.any_of(*alone.values())))))
            earlier = t.any_of(earlier, *fits.values())
        return Choice(chosen, earlier, ties)

    def demands(self, number: int, device: Device, calls: Calls) -> tuple[Demand, ...]:
        if calls.signature is None or (launch := self.table.launch(number)) is None:
            return ()
        values = tuple((name, self.table.fields[name].at(number)) for name in self._used)
        return self._demands(calls, id(launch), values, self.kernel_facts(number), Chip.of(device))

    def kernel_facts(self, number: int) -> tuple[Any, ...]:
        """What a launch depends on in an entry's kernels."""
        return tuple(map(launch_facts, self.table.kernels(number)))

    def _make_calls(self, values: tuple[Any, ...], listed: Listed) -> Calls:
        return Calls(self.signature, dict(values), dict(listed), self._contiguous)

    def _make_demands(
        self, calls: Calls, launch: int, values: Any, kernels: Any, chip: Chip
    ) -> tuple[Demand, ...]:
        return EntryLaunch(calls, self._read(launch), dict(values)).demands(kernels, chip)

    def _read_launch(self, key: int) -> Launch:
        assert self.signature
        return read_launch(self._launches[key], self.signature, f"{self.table.name}: launch")


def _rivals(group: Group, device: Device, fits: Mapping[int, Term]) -> dict[int, Term]:
    """Gives, for each row of a tier, the condition that another fits which it does not beat."""
    subtable, tier = group
    if all(fit is TRUE for fit in fits.values()):
        best = subtable.best(tier, device, GuardRows(tier, 0))
        return {place: FALSE if best == 1 << place else TRUE for place in fits}
    if any(subtable.fields[name].varies_in(tier) for name in ("min_driver", HOST_FIELD)):

        def beats(one: int, other: int) -> bool:
            pair = 1 << one | 1 << other
            return subtable.best(pair, device, GuardRows(pair, 0)) == 1 << one

        return {one: t.any_of(*(fits[o] for o in fits if not beats(one, o))) for one in fits}
    before = list(accumulate(fits.values(), t.any_of, initial=FALSE))
    after = list(accumulate(reversed(list(fits.values())), t.any_of, initial=FALSE))
    return {place: t.any_of(before[at], after[~at - 1]) for at, place in enumerate(fits)}
