"""Explains why a request found no entry, or more than one."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import Any, NamedTuple

from kernel_meta import expression
from kernel_meta.arch import Device, driver_version_text
from kernel_meta.columns import format_value, format_values
from kernel_meta.errors import AmbiguousRequest, KernelNotFound, suggestion
from kernel_meta.formatting import one_line
from kernel_meta.hosts import unmet_needs
from kernel_meta.model import Row
from kernel_meta.resolve.matching import Matcher, Request
from kernel_meta.resolve.rowsets import RowSet, failing_fewest, row_numbers
from kernel_meta.table import HOST_FIELD

_MAX_NEAREST = 5
_MAX_VALUES = 8


class Mismatch(NamedTuple):
    column: str
    """A column, or one of `arch`, `guard`, `min_driver`, `host needs` and `shared_kib`."""
    wanted: Any
    found: Any

    def __str__(self) -> str:
        if self.column == HOST_FIELD:
            return "; ".join(unmet_needs(self.found, self.wanted))
        match self.column:
            case "arch":
                return f"arch is {self.found}, which {self.wanted} cannot run"
            case "guard":
                return f"needs {self.found}, but {format_values(self.wanted)}"
            case "min_driver":
                needed, present = driver_version_text(self.found), driver_version_text(self.wanted)
                return f"needs a driver for CUDA {needed}, but this one is for CUDA {present}"
            case "shared_kib":
                return f"needs {self.found} KiB of shared memory, but the device has {self.wanted}"
        return f"{self.column} is {format_value(self.found)}, not {format_value(self.wanted)}"


class NearMiss(NamedTuple):
    row: Row
    mismatches: tuple[Mismatch, ...]

    def __str__(self) -> str:
        return f"{'; '.join(map(str, self.mismatches))}  ({self.row.arch} {self.row.symbol})"


class _Demand(NamedTuple):
    field: str
    wanted: Any
    rows: RowSet


def not_found(matcher: Matcher, device: Device | None, request: Request) -> KernelNotFound:
    table = matcher.table
    found = nearest(matcher, device, request)
    lines = [f"{table.name} has no kernel for {_describe(matcher, device, request)}"]
    if device is not None and table.targets and not matcher.device_rows(device).arch:
        lines.append(f"It is built for {', '.join(table.targets)} only.")
    for name, value in _column_values(matcher, request).items():
        if not matcher.columns[name][value]:
            values = table.fields[name].values
            hint = suggestion(value, values) if isinstance(value, str) else ""
            lines.append(
                f"No entry has {name}={format_value(value)}{hint or '.'} "
                f"Its values are {_listed(values)}."
            )
    if found:
        lines += ["Nearest entries:", *(f"  {miss}" for miss in found)]
    return KernelNotFound("\n".join(map(one_line, lines)), found)


def nearest(matcher: Matcher, device: Device | None, request: Request) -> list[NearMiss]:
    """Gives entries that fail the fewest demands, each for a different reason."""
    demands = _demands(matcher, device, request)
    closest = failing_fewest(matcher.everything, [demand.rows for demand in demands])
    fields, found = matcher.table.fields, list[NearMiss]()
    by_value = {**matcher.columns, **matcher.fields}
    # Take turns between the demands, so that one column's many values do not fill the list.
    while closest and len(found) < _MAX_NEAREST:
        before = closest
        for demand in demands:
            number = _closest_values(matcher, demand, closest & ~demand.rows).bit_length() - 1
            if number < 0 or len(found) == _MAX_NEAREST:
                continue
            failed = [other for other in demands if not other.rows >> number & 1]
            reasons = [Mismatch(d.field, d.wanted, fields[d.field].at(number)) for d in failed]
            found.append(NearMiss(matcher.table.row(number), tuple(reasons)))
            alike = closest
            for reason in reasons:
                alike &= by_value[reason.column][reason.found]
            closest &= ~alike
        if closest == before:
            break
    return found


def ambiguous(matcher: Matcher, device: Device, request: Request, rows: RowSet) -> AmbiguousRequest:
    table = matcher.table
    asked = f"{table.name} {_describe(matcher, device, request)}"
    missing = [name for name in table.columns if name in matcher.required - request.keys()]
    if names := missing or matcher.varying(rows):
        options = [f"{name} ({_listed(_values_in(matcher, name, rows))})" for name in names]
        why = (
            "leaves out columns that change the result"
            if missing
            else f"fits {rows.bit_count()} entries"
        )
        return AmbiguousRequest(one_line(f"{asked} {why}; add {', '.join(options)}"), names)
    guards = sorted(set(map(table.fields["guard"].at, row_numbers(rows))))
    sizes = sorted({n for g in guards for n in expression.names(expression.parse(g))} - {*request})
    advice = f"add {', '.join(sizes)}" if sizes else "they overlap, which is a fault of the family"
    message = f"{asked} fits entries that differ only in their guards ({_listed(guards, '; ')})"
    return AmbiguousRequest(one_line(f"{message}; {advice}"), sizes)


def _demands(matcher: Matcher, device: Device | None, request: Request) -> list[_Demand]:
    sizes = matcher.select(request)[1]
    guards = matcher.guard_rows(sizes, matcher.everything)
    demands = [_Demand("guard", sizes, guards.passing | guards.undecided)]
    if device is not None:
        on_device = matcher.device_rows(device)
        demands += [
            _Demand("arch", device.arch, on_device.arch),
            _Demand("min_driver", device.driver, on_device.driver),
            _Demand(HOST_FIELD, device.host, on_device.host),
            _Demand(
                "shared_kib", (device.shared_limit_bytes or 0) // 1024, on_device.shared_memory
            ),
        ]
    for name, value in _column_values(matcher, request).items():
        demands.append(_Demand(name, value, matcher.columns[name][value]))
    return demands


def _closest_values(matcher: Matcher, demand: _Demand, rows: RowSet) -> RowSet:
    """Keeps the rows whose number in this column is next to the wanted one, if any is near."""
    if rows and type(demand.wanted) is int and demand.field in matcher.columns:
        by_value = matcher.columns[demand.field]
        at = bisect.bisect(by_value.field.values, demand.wanted)
        around = by_value.field.values[max(at - _MAX_VALUES, 0) : at + _MAX_VALUES]
        for value in sorted(around, key=lambda value: abs(value - demand.wanted)):
            if near := rows & by_value[value]:
                return near
    return rows


def _column_values(matcher: Matcher, request: Request) -> Mapping[str, Any]:
    columns = matcher.table.columns
    return {name: columns[name].coerce(request[name]) for name in columns if name in request}


def _values_in(matcher: Matcher, name: str, rows: RowSet) -> list[Any]:
    by_value, values = matcher.columns[name], list[Any]()
    while rows and len(values) <= _MAX_VALUES:
        values.append(by_value.field.at(rows.bit_length() - 1))
        rows &= ~by_value[values[-1]]
    return sorted(values)


def _describe(matcher: Matcher, device: Device | None, request: Request) -> str:
    values = {**request, **_column_values(matcher, request)}
    stated = {name: v for name, v in values.items() if matcher.defaults.get(name) != v}
    return format_values({"arch": device.arch, **stated} if device else stated)


def _listed(values: Any, separator: str = ", ") -> str:
    shown = separator.join(map(format_value, values[:_MAX_VALUES]))
    return f"{shown}{separator}..." if len(values) > _MAX_VALUES else shown
