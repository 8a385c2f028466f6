"""One HTML page that shows what some tables cover. It needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
import html
import io
import json
import string
from collections.abc import Sequence
from importlib import resources
from typing import Any

from kernel_meta import expression
from kernel_meta.analysis.requests import devices_for, guarded_sizes, without_binary
from kernel_meta.arch import KNOWN_CHIPS, Device
from kernel_meta.columns import format_value
from kernel_meta.formatting import has_phrases, one_line
from kernel_meta.resolve.resolver import Resolver
from kernel_meta.resolve.rowsets import RowSet, row_set
from kernel_meta.table import Field


def render_report(
    title: str, families: Sequence[tuple[str, Resolver]], devices: Sequence[Device] = ()
) -> str:
    """`families` are pins with their resolvers. With no devices, it shows every known one."""
    data = [_family(pin, resolver, devices) for pin, resolver in families]
    files = resources.files(__name__)
    script = files.joinpath("page.js").read_text("utf-8")
    return string.Template(files.joinpath("page.html").read_text("utf-8")).substitute(
        title=html.escape(title),
        # With no `<`, nothing in a table can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _family(pin: str, resolver: Resolver, devices: Sequence[Device]) -> dict[str, Any]:
    """Which rows a device can run is settled here, by the resolver."""
    table = resolver.table

    def bits(rows: RowSet) -> str:
        return _base64(rows.to_bytes((len(table) + 7) // 8, "little"))

    alike: dict[tuple[RowSet, RowSet], list[str]] = {}
    for device in devices or dict.fromkeys([*devices_for(table), *map(Device, KNOWN_CHIPS)]):
        rows = resolver.device_rows(device)
        alike.setdefault((rows.usable, rows.arch), []).append(device.arch)
    blobs = table.blobs
    places = {blob.sha256: at for at, blob in enumerate(blobs)}
    # A line of text for each entry takes far less memory than a list would.
    symbols, used = io.StringIO(), io.StringIO()
    for kernels in map(table.kernels, range(len(table))):
        for kernel in kernels:
            symbols.write(f"{one_line(kernel.symbol)} ")
            used.write(f"{places.get(kernel.sha256, '')} ")
        symbols.write("\n")
        used.write("\n")
    return {
        "name": table.name,
        "pin": pin,
        "entries": len(table),
        "hasPhrases": has_phrases(table),
        "columns": [
            {
                "name": name,
                "type": column.type,
                "tuning": column.tuning,
                **_field(table.fields[name]),
            }
            for name, column in table.columns.items()
        ],
        "target": {"name": "target", **_field(table.fields["arch"])},
        "guard": {"name": "guard", **_field(table.fields["guard"])},
        "guardTrees": [_tree(expression.parse(g or "1")) for g in table.fields["guard"].values],
        "sizes": sorted(guarded_sizes(table.guards)),
        "devices": [
            {"names": names, "rows": bits(usable), "targetRows": bits(runnable)}
            for (usable, runnable), names in alike.items()
        ],
        "withoutBinary": bits(row_set(without_binary(table), len(table))),
        "blobBytes": [blob.size for blob in blobs],
        "blobs": used.getvalue(),
        "symbols": symbols.getvalue(),
    }


def _tree(node: expression.Node) -> Any:
    """Numbers go as text, since JSON in a browser holds only 53 bits."""
    if isinstance(node, expression.Operation):
        return [node.operator, *map(_tree, node.operands)]
    return ["size", node] if isinstance(node, str) else ["number", str(int(node))]


def _field(field: Field) -> dict[str, Any]:
    return {"values": [*map(format_value, field.values)], "planes": [*map(_base64, field.planes)]}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
