"""One HTML page that shows what some tables cover. It needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import string
from collections.abc import Sequence
from importlib import resources
from typing import Any

from kernel_meta.analysis.requests import devices_for, probe_sizes, rows_without_binary
from kernel_meta.arch import Device
from kernel_meta.columns import format_value, format_values
from kernel_meta.resolve.resolver import Resolver
from kernel_meta.resolve.rowsets import RowSet
from kernel_meta.table import Field

_MAX_SIZE_CASES = 64


def render_report(
    title: str, families: Sequence[tuple[str, Resolver]], devices: Sequence[Device] = ()
) -> str:
    """`families` are pins with their resolvers. With no devices, it shows all that run an entry."""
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
    """Which rows a device or some sizes admit is settled here, by the resolver."""
    table = resolver.table

    def bits(rows: RowSet) -> str:
        return _base64(rows.to_bytes((len(table) + 7) // 8, "little"))

    alike: dict[RowSet, list[str]] = {}
    for device in devices or devices_for(table):
        alike.setdefault(resolver.device_rows(device).usable, []).append(device.arch)
    cases = probe_sizes(frozenset(table.guards))[:_MAX_SIZE_CASES] if table.guards else []
    blobs = table.blobs
    places = {blob.sha256: at for at, blob in enumerate(blobs)}
    return {
        "name": table.name,
        "pin": pin,
        "entries": len(table),
        "columns": [
            {
                "name": name,
                "type": column.type,
                "tuning": column.tuning,
                **_field(table.fields[name]),
            }
            for name, column in table.columns.items()
        ],
        "target": _field(table.fields["arch"]),
        "guard": _field(table.fields["guard"]),
        "devices": [{"names": names, "rows": bits(rows)} for rows, names in alike.items()],
        "sizes": [
            {
                "label": format_values(sizes),
                "rows": bits(resolver.guard_rows(sizes, resolver.everything).passing),
            }
            for sizes in cases
        ],
        "withoutBinary": bits(rows_without_binary(table)),
        "blobBytes": [blob.size for blob in blobs],
        "blobs": [
            [places[kernel.sha256] for kernel in table.kernels(number) if kernel.sha256 in places]
            for number in range(len(table))
        ],
    }


def _field(field: Field) -> dict[str, Any]:
    return {"values": [*map(format_value, field.values)], "planes": [*map(_base64, field.planes)]}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
