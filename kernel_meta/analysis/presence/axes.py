"""A requirement's names and values as one table understands them.

Values that must get the same verdict form one class, which is then looked at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from kernel_meta import expression, limits
from kernel_meta.analysis.presence.requirements import Requirement, value_counts
from kernel_meta.analysis.requests import guarded_sizes
from kernel_meta.arch import parse_device
from kernel_meta.columns import Column, Value
from kernel_meta.dtypes import DTYPES
from kernel_meta.errors import InputError, RequestError, suggestion
from kernel_meta.resolve.resolver import Resolver

Role = Literal["size", "arch", "column"]
_ORDER: tuple[Role, ...] = ("arch", "column", "size")


class Axis(NamedTuple):
    name: str
    role: Role
    classes: Sequence[Sequence[Value]]
    exclusions: Sequence[int]
    """For each class, it has a mask of the exclusions that it does not escape."""
    named_by: int
    """This is the mask of the exclusions that name this axis."""


def bind_axes(requirement: Requirement, resolver: Resolver) -> list[Axis]:
    """Gives the device, the columns, then the sizes. A bad name or value raises RequestError."""
    for exclusion in requirement.exclusions:
        if not exclusion:
            raise InputError(f"{requirement.where}: an empty exclude leaves no cell")
        for name in sorted(exclusion.keys() - requirement.axes.keys()):
            hint = suggestion(name, requirement.axes)
            raise InputError(
                f"{requirement.where}: exclude names {name!r}, which the block does not list{hint}"
            )
    guards = resolver.table.guards
    guarded = guarded_sizes(guards)
    listed = {name: values for name, values in requirement.axes.items() if name in guarded}
    _limit_guard_tests(sum(value_counts(listed)) * len(guards), requirement)
    axes = [_axis(name, requirement, resolver) for name in requirement.axes]
    cases = math.prod(len(axis.classes) for axis in axes if axis.role == "size")
    _limit_guard_tests(cases * max(len(guards), 1), requirement)
    if resolver.table.call is not None:
        # Checks, lets and launches can tell apart sizes that the guards cannot.
        axes = [_single_values(a) if a.role == "size" else a for a in axes]
    return sorted(axes, key=lambda axis: _ORDER.index(axis.role))


def _single_values(axis: Axis) -> Axis:
    pairs = zip(axis.classes, axis.exclusions, strict=True)
    masks = {value: mask for values, mask in pairs for value in values}
    return axis._replace(classes=[[value] for value in masks], exclusions=list(masks.values()))


def _limit_guard_tests(count: int, requirement: Requirement) -> None:
    if count > limits.GUARD_TESTS:
        raise InputError(
            f"{requirement.where} needs {count:,} tests of guards, over the limit of "
            f"{limits.GUARD_TESTS:,}; give the ranges a step"
        )


def _axis(name: str, requirement: Requirement, resolver: Resolver) -> Axis:
    role: Role = "arch" if name == "arch" else "column" if name in resolver.columns else "size"
    if role == "size":
        resolver.select({name: 0})  # It words the error for an unknown name.
    read, kind_of = _reader(name, role, resolver), _kind_of(name, role, resolver)
    masks: dict[Value, int] = {}
    named_by = 0
    for at, exclusion in enumerate(requirement.exclusions):
        named_by |= (name in exclusion) << at
        for value in _expanded(exclusion.get(name, ()), read):
            masks[value] = masks.get(value, 0) | 1 << at
    silent = ((1 << len(requirement.exclusions)) - 1) & ~named_by
    classes: dict[tuple[Hashable, int], list[Value]] = {}
    for value in dict.fromkeys(_expanded(requirement.axes[name], read)):
        classes.setdefault((kind_of(value), masks.get(value, 0) | silent), []).append(value)
    return Axis(name, role, list(classes.values()), [mask for _, mask in classes], named_by)


def _expanded(items: Sequence[Any], read: Callable[[Any], Value]) -> Iterator[Value]:
    for item in items:
        yield from map(read, item if isinstance(item, range) else [item])


def _reader(name: str, role: Role, resolver: Resolver) -> Callable[[Any], Value]:
    if role == "arch":
        return lambda written: parse_device(str(written)).arch
    column = resolver.table.columns.get(name, Column(name, "int"))
    if column.type in ("int", "bool"):
        # Python would take `true` for 1, though a column of numbers may mean anything by it.
        return lambda written: column.coerce(str(written) if type(written) is bool else written)
    held = resolver.table.fields[name].values
    by_lower = {value.lower(): value for value in held}

    def read(written: Any) -> Value:
        # A misspelt value has no kernel, so it would pass any `forbid`.
        value = str(column.coerce(str(written) if type(written) is int else written))
        if resolver.columns[name].code_of(value) is None:
            if column.type == "dtype" and value not in DTYPES:
                raise RequestError(f"{written!r} is no dtype{suggestion(value, [*held, *DTYPES])}")
            if value.lower() in by_lower:
                raise RequestError(f"{name} is spelt {by_lower[value.lower()]!r}, not {value!r}")
        return value

    return read


def _kind_of(name: str, role: Role, resolver: Resolver) -> Callable[[Value], Hashable]:
    if role == "arch":
        return lambda device: device
    if role == "column":
        return resolver.columns[name].code_of
    terms = {
        term for guard in resolver.table.guards for term in _terms_of(name, expression.parse(guard))
    }
    return lambda size: tuple([_outcome(term, name, size) for term in terms])


def _terms_of(name: str, node: expression.Node) -> Iterator[expression.Node]:
    """The largest parts of a guard that use this size alone. It acts only through them."""
    names = expression.names(node)
    if names == {name}:
        yield node
    elif name in names and isinstance(node, expression.Operation):
        for operand in node.operands:
            yield from _terms_of(name, operand)


def _outcome(term: expression.Node, name: str, size: Value) -> int | None:
    try:
        return expression.evaluate(term, {name: size})
    except RequestError:
        return None
