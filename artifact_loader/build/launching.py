"""Refuses an entry that no call could launch, by the rules that `check` proves for each call."""

from __future__ import annotations

from collections.abc import Iterator

from kernel_meta.analysis.proof.calls import Calls, names_in
from kernel_meta.analysis.proof.launches import Chip, EntryLaunch, launch_facts
from kernel_meta.arch import parse_device, parse_target
from kernel_meta.columns import format_values
from kernel_meta.errors import BinaryError
from kernel_meta.launch.call import Signature
from kernel_meta.launch.description import read_launch
from kernel_meta.model import Contents, Row


def check_launches(contents: Contents, signature: Signature) -> None:
    rows = [row for row in contents.rows if not row.host]
    used = names_in([contents.call, *{id(row.launch): row.launch for row in rows}.values()])
    used &= signature.columns.keys()
    unlike = {
        (id(r.launch), r.arch, *map(r.values.get, used), *map(launch_facts, r.kernels)): r
        for r in rows
    }
    for row in unlike.values():
        for need in _never_met(row, signature):
            where = f"{contents.name} {row.arch} {format_values(row.values)}".rstrip()
            raise BinaryError(f"{where}: no call could launch it, since it needs {need}")


def _never_met(row: Row, signature: Signature) -> Iterator[str]:
    given = {name: value for name, value in row.values.items() if name in signature.scope.kinds}
    launch = read_launch(row.launch, signature, row.symbol)
    entry = EntryLaunch(Calls(signature, given, {}), launch, row.values)
    target = parse_target(row.arch)
    # These may be meant for a later chip that has more.
    is_portable = target.ptx or target.suffix == "f"
    return entry.never_met(row.kernels, Chip() if is_portable else Chip.of(parse_device(row.arch)))
