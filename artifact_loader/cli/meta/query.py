"""List the entries that fit a request, or with --resolve the one that a call would get."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from artifact_loader.cli.output import (
    UsageError,
    add_manifest_option,
    parse_assignments,
    parse_device_word,
    print_json,
)
from artifact_loader.family import Entry, Family
from artifact_loader.registry import Registry
from kernel_meta.arch import Device
from kernel_meta.columns import Value, format_value, format_values
from kernel_meta.formatting import counted

_MAX_SHOWN = 40
_MAX_VALUES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifest_option(parser)
    parser.add_argument("family", nargs="?", help="leave it out to list the families")
    parser.add_argument("values", nargs="*", metavar="COLUMN=VALUE")
    parser.add_argument("--arch", help="a device, such as sm_90")
    parser.add_argument("--resolve", action="store_true", help="apply defaults and preferences")
    parser.add_argument("--all", action="store_true", help=f"show more than {_MAX_SHOWN} entries")


def run(args: argparse.Namespace) -> int:
    request = parse_assignments(args.values)
    word = request.pop("arch", args.arch)
    arch = None if word is None else parse_device_word(word)
    if args.resolve and not arch:
        raise UsageError("--resolve needs --arch")
    registry = Registry(args.manifest)
    if args.family is None:
        _show_families(list(registry.values()), arch, args.json)
        return 0
    family = registry[args.family]
    entries = (
        [family.resolve(arch=arch, **request)] if args.resolve else family.select(arch, **request)
    )
    if not entries:
        from kernel_meta.resolve.misses import not_found

        raise not_found(family.resolver, arch, request)
    if args.json:
        print_json({"family": family.name, "entries": list(map(_as_json, entries))})
    else:
        _show_entries(family, entries, len(entries) if args.all else _MAX_SHOWN)
    return 0


def _show_families(families: Sequence[Family], arch: Device | None, as_json: bool) -> None:
    summaries: list[dict[str, Any]] = []
    for family in families:
        entries = family.select(arch)
        columns = _values_among(family, entries)
        del columns["guard"]
        summaries.append(
            {
                "family": family.name,
                "pin": family.pin,
                "entries": len(entries),
                "targets": columns.pop("arch"),
                "columns": columns,
                "sizes": family.table.sizes,
            }
        )
    if as_json:
        print_json({"families": summaries})
        return
    for summary in summaries:
        count = counted(summary["entries"], "entry")
        print(f"{summary['family']}: {count}", *summary["targets"], sep="  ")
        _show_values(summary["columns"])


def _show_entries(family: Family, entries: Sequence[Entry], most: int) -> None:
    """Values that all entries share stand once, above the table."""
    among = _values_among(family, entries)
    varying = {name: values for name, values in among.items() if len(values) > 1}
    print(format_values({n: v[0] for n, v in among.items() if n not in varying and v[0] != ""}))
    shown = [{"arch": e.arch, **e.values, "guard": e.row.guard} for e in entries[:most]]
    lines = [[*varying, "sha256", "symbol"]] + [
        [*(format_value(row[name]) for name in varying), entry.sha256[:12], entry.symbol]
        for row, entry in zip(shown, entries, strict=False)
    ]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    if len(entries) <= most:
        print(counted(len(entries), "entry"))
        return
    print(f"{counted(len(entries), 'entry')}. --all shows them all, or narrow them by:")
    _show_values({name: values for name, values in varying.items() if name != "guard"})


def _values_among(family: Family, entries: Sequence[Entry]) -> dict[str, list[Value]]:
    numbers, among = [entry.number for entry in entries], {}
    for name in ("arch", *family.table.columns, "guard"):
        field = family.table.fields[name]
        codes = set(map(field.codes().__getitem__, numbers))
        among[name] = [field.values[code] for code in sorted(codes)]
    return among


def _show_values(columns: Mapping[str, Sequence[Value]]) -> None:
    for name, values in columns.items():
        if values:
            more = ["..."] * (len(values) > _MAX_VALUES)
            print(f"  {name}:", *map(format_value, values[:_MAX_VALUES]), *more)


def _as_json(entry: Entry) -> dict[str, Any]:
    row = entry.row
    return {
        "arch": row.arch,
        "symbol": row.symbol,
        "sha256": row.sha256,
        "values": row.values,
        "guard": row.guard,
        "min_driver": row.min_driver,
        "kernels": [kernel._asdict() for kernel in row.kernels],
    }
