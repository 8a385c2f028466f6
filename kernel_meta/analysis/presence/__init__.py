"""Presence checks: proof, with no GPU, that every promised request has a kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kernel_meta.analysis.presence.audit import Audit, audit_table
from kernel_meta.analysis.presence.axes import bind_axes
from kernel_meta.analysis.presence.requirements import Requirement, read_requirements
from kernel_meta.analysis.presence.verdicts import FAULTS, Box, Verdict
from kernel_meta.analysis.presence.walk import Subject, Walk
from kernel_meta.analysis.requests import chooses_tuning, guarded_sizes
from kernel_meta.analysis.subtables import Group
from kernel_meta.columns import Value
from kernel_meta.errors import InputError, KernelNotFound, RequestError
from kernel_meta.expression import text_of
from kernel_meta.resolve.resolver import Resolver

__all__ = ["Check", "Outcome", "Requirement", "read_requirements", "run_check", "selected_rows"]

ResolverOf = Callable[[str], Resolver]
"""Gives a family's resolver, or raises KernelNotFound."""


class Outcome:
    """The verdict on each cell of one requirement."""

    def __init__(self, requirement: Requirement, subject: Subject) -> None:
        self.requirement, self.resolver, self._subject = requirement, subject.resolver, subject
        try:
            self.walk = Walk(requirement, bind_axes(requirement, subject.resolver), subject)
        except RequestError as error:
            raise InputError(f"{requirement.where}: {error}") from None
        self.lengths = {axis.name: sum(map(len, axis.classes)) for axis in self.walk.trees.axes}
        self.counts: Counter[Verdict] = self.walk.trees.count(self.walk.tree)
        self.cells = self.counts.total() - self.counts[Verdict.EXCLUDED]
        self.failed_cells = sum(self.counts[one] for one in FAULTS if self.is_error(one))
        if not self.cells:
            raise InputError(f"{requirement.where}: its exclusions leave no cell")

    def is_error(self, verdict: Verdict) -> bool:
        """The library of an imported table names the tuning values, so no call of its ties."""
        return verdict is not Verdict.UNRANKED or chooses_tuning(self.resolver.table)

    def example(self, verdict: Verdict, cell: Mapping[str, Value]) -> tuple[dict[str, Value], str]:
        """Gives sizes that a cell leaves out and that earn it the verdict, and the reason."""
        alone = self.requirement._replace(axes={n: [v] for n, v in cell.items()}, exclusions=())
        walk = Walk(alone, bind_axes(alone, self.resolver), self._subject)
        if verdict not in walk.judge.examples:
            return {}, ""
        risk, example = walk.judge.examples[verdict]
        names = risk.conditions[0].variables & example.keys()
        sizes: dict[str, Value] = {name: example[name] for name in sorted(names)}
        if verdict is not Verdict.NOT_PROVED and not risk.why:
            columns = {name: cell[name] for name in cell if name in self.resolver.columns}
            guarded = guarded_sizes(
                Group(self._subject.whole, self.resolver.select(columns)[0]).guards
            )
            sizes |= risk.calls.sizes_at(example, guarded - cell.keys())
            for name, code in risk.calls.sizes_at(example, walk.judge.derived).items():
                column = self.resolver.table.columns[name]
                sizes[name] = column.coerce(
                    text_of(code) if column.type in ("str", "dtype") else code
                )
        return sizes, risk.why

    def boxes(self, verdict: Verdict) -> Iterator[Box]:
        for box in self.walk.trees.boxes(self.walk.tree, verdict):
            yield {name: box[name] for name in self.requirement.axes}


class Check(NamedTuple):
    outcomes: Sequence[Outcome]
    audits: Mapping[str, Audit]
    resolvers: Mapping[str, Resolver]

    def selected_rows(self) -> dict[str, list[int]]:
        """Gives each family's entries that fit one of its `require` cells."""
        selected: dict[str, set[int]] = {}
        for outcome in self.outcomes:
            if outcome.requirement.kind == "require":
                rows = selected.setdefault(outcome.requirement.family, set())
                rows |= outcome.walk.fitting_rows()
        return {family: sorted(rows) for family, rows in selected.items()}


def run_check(
    requirements: Iterable[Requirement], resolver_of: ResolverOf, audit: bool = True
) -> Check:
    """Raises InputError for a requirement that cannot be checked. A hole is no error."""
    subjects: dict[str, Subject] = {}
    outcomes = []
    for requirement in requirements:
        if requirement.family not in subjects:
            try:
                subjects[requirement.family] = Subject(resolver_of(requirement.family))
            except KernelNotFound as error:
                raise InputError(f"{requirement.where}: {error}") from None
        outcomes.append(Outcome(requirement, subjects[requirement.family]))
    audits = {name: audit_table(subject.whole) for name, subject in subjects.items() if audit}
    return Check(outcomes, audits, {name: one.resolver for name, one in subjects.items()})


def selected_rows(
    requirements: Iterable[Requirement], resolver_of: ResolverOf
) -> dict[str, list[int]]:
    return run_check(requirements, resolver_of, audit=False).selected_rows()
