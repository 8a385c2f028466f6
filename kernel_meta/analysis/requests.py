"""The requests that a table can be asked: which devices, drivers and columns matter."""

from __future__ import annotations

from collections.abc import Iterable

from kernel_meta import expression
from kernel_meta.arch import KNOWN_CHIPS, Device, parse_device, runs_on
from kernel_meta.hosts import least_host
from kernel_meta.launch.call import Signature
from kernel_meta.table import Table


def devices_for(table: Table) -> list[Device]:
    """Each known device that can run one of the table's targets, and each that a target names."""
    names = {*KNOWN_CHIPS, *(parse_device(target).arch for target in table.targets)}
    devices = [Device(name) for name in sorted(names, key=lambda n: (n[0] == "g", len(n), n))]
    return [d for d in devices if any(runs_on(target, d) for target in table.targets)]


def drivers_for(*tables: Table) -> list[int | None]:
    """One driver for each choice that drivers can make, newest first. None is any new one."""
    versions = {version for table in tables for version in table.fields["min_driver"].values}
    return [None, *sorted(versions, reverse=True)[1:]]


def hosts_for(table: Table) -> list[str | None]:
    """The least host for each kind of host module. None is any host."""
    return [None, *map(least_host, table.hosts)]


def chooses_tuning(table: Table) -> bool:
    """If not, as in imported tables, the library's own dispatcher names every column."""
    preferred = any(column.prefer for column in table.columns.values())
    return table.call is not None or preferred or bool(table.guards)


def request_columns(table: Table, optional: bool = True) -> list[str]:
    """The columns that an ordinary request gives, or leaves to their defaults.

    A tuning column that is an argument with no default is `optional`: a call may leave it out.
    """
    if not chooses_tuning(table):
        return list(table.columns)
    from_call: set[str] = set()
    if table.call:
        signature = Signature(table.call, table.columns, table.name)
        from_call = set(signature.scope.kinds)
        if not optional:
            from_call -= {one.name for one in signature.scalars if one.default is None}
    return [name for name, c in table.columns.items() if not c.tuning or name in from_call]


def without_binary(table: Table) -> set[int]:
    """A table that was imported alone has no such rows, since it is taken at its word."""
    return set(table.rows_without_binary() if table.has_binaries else ())


def guarded_sizes(guards: Iterable[str]) -> set[str]:
    return {name for guard in guards if guard for name in expression.names(expression.parse(guard))}
