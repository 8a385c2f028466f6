"""A `[launch.NAME]` table: the workspaces and kernels of one call, checked against the binaries."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from kernel_meta import expression, limits
from kernel_meta.errors import BinaryError, InputError, RequestError
from kernel_meta.launch.call import Signature
from kernel_meta.launch.params import check_params, layout
from kernel_meta.launch.scope import (
    Columns,
    Scope,
    bounded_list,
    bounded_table,
    check_flags,
    column_kind,
    in_order,
    integer_tree,
)
from kernel_meta.model import Json, Kernel, Row
from kernel_meta.userfiles import as_list, check_keys

_FLAGS = ("cooperative", "programmatic")


def check_launch(launch: Any, call: Json | None, columns: Columns, where: str) -> dict[str, Any]:
    if call is None:
        raise InputError(f"{where} needs a [call] table that names the arguments")
    check_keys(launch, where, ["kernels"], ["let", "checks", "workspaces"])
    scope = _launch_scope(Signature(call, columns, "call"))
    lets = bounded_table(launch.get("let", {}), f"{where}.let")
    for name in lets:
        scope.declare(name, "int", f"{where}.let")
    in_order({name: scope.integer(lets[name], f"{where}.let.{name}") for name in lets}, where)
    scope.conditions(launch.get("checks", []), f"{where}.checks")
    workspaces = bounded_list(launch.get("workspaces", []), f"{where}.workspaces")
    for at, workspace in enumerate(workspaces):
        _check_workspace(workspace, scope, f"{where}.workspaces[{at}]")
    kernels = bounded_list(launch["kernels"], f"{where}.kernels", limits.OP_KERNELS)
    if not kernels:
        raise InputError(f"{where}.kernels is empty")
    checked = [_check_kernel(k, scope, f"{where}.kernels[{at}]") for at, k in enumerate(kernels)]
    return {**launch, "kernels": checked}


def check_row(row: Row, call: Json | None, columns: Columns) -> None:
    """Raises BinaryError where an entry's description and its binaries disagree."""
    if row.launch is None:
        return
    launch = check_launch(row.launch, call, columns, f"the launch of {row.symbol}")
    if len(launch["kernels"]) != len(row.kernels):
        raise BinaryError(
            f"{row.symbol} has {len(row.kernels)} kernels, "
            f"but its launch describes {len(launch['kernels'])}"
        )
    known = _fixed_names(row, launch)
    for described, kernel in zip(launch["kernels"], row.kernels, strict=True):
        _compare_params(described, kernel)
        _compare_shape(described, kernel, known)
        if kernel.kind == "hsaco":
            _refuse_nvidia_features(described, kernel)


def constant_shared_bytes(row: Row) -> list[int]:
    """Each kernel's dynamic shared memory, or 0 where it depends on the call. For a checked row."""
    if row.launch is None:
        return [kernel.shared_bytes for kernel in row.kernels]
    known = _fixed_names(row, row.launch)
    return [
        (_fixed_values([described.get("shared_bytes", kernel.shared_bytes)], known) or [0])[0]
        for described, kernel in zip(row.launch["kernels"], row.kernels, strict=True)
    ]


def _fixed_names(row: Row, launch: Json) -> dict[str, int | str]:
    known: dict[str, int | str] = dict(row.values)
    lets = {name: integer_tree(value) for name, value in launch.get("let", {}).items()}
    for name in in_order(lets, "let"):
        if fixed := _fixed_values([launch["let"][name]], known):
            known[name] = fixed[0]
    return known


def _launch_scope(signature: Signature) -> Scope:
    scope = signature.scope
    scope.kinds.update({name: column_kind(column) for name, column in signature.columns.items()})
    scope.kinds["sm_count"] = "int"
    for name in scope.ranks:
        scope.expose_tensor(name)
    return scope


def _check_workspace(workspace: Any, scope: Scope, where: str) -> None:
    check_keys(workspace, where, ["name", "bytes"], ["zeroed"])
    check_flags(workspace, ["zeroed"], where)
    scope.integer(workspace["bytes"], f"{where}.bytes")
    scope.declare(workspace["name"], "int", where)
    del scope.kinds[workspace["name"]]  # It is memory, not a number.
    if workspace["name"] in scope.workspaces:
        raise InputError(f"{where}: the name {workspace['name']!r} is already in use")
    scope.workspaces.add(workspace["name"])


def _check_kernel(kernel: Any, scope: Scope, where: str) -> dict[str, Any]:
    optional = ["block", "cluster", "shared_bytes", "when", *_FLAGS]
    checked = dict(check_keys(kernel, where, ["grid", "params"], optional))
    check_flags(checked, _FLAGS, where)
    for key in checked.keys() & {"grid", "block", "cluster"}:
        checked[key] = as_list(checked[key])
        scope.integers(checked[key], f"{where}.{key}", most=3)
    if 0 in checked["grid"]:
        raise InputError(f"{where}.grid is always empty")
    for key in ("shared_bytes", "when"):
        scope.integer(checked.get(key, 0), f"{where}.{key}")
    check_params(checked["params"], scope, f"{where}.params")
    return checked


def _fixed_values(values: list[Any], known: Mapping[str, int | str]) -> list[int] | None:
    """Their values, unless one depends on the call."""
    try:
        return [expression.evaluate(integer_tree(value), known) for value in values]
    except KeyError:
        return None
    except RequestError as error:
        raise InputError(f"{values}: {error}") from None


def _compare_params(described: Json, kernel: Kernel) -> None:
    declared = tuple(layout(param).size for param in described["params"])
    if kernel.params is not None and declared != tuple(kernel.params):
        raise BinaryError(
            f"{kernel.symbol} takes parameters of {list(kernel.params)} bytes, "
            f"but its launch declares {list(declared)}"
        )


def _compare_shape(described: Json, kernel: Kernel, known: Mapping[str, int | str]) -> None:
    if "block" not in described:
        if not kernel.threads:
            raise BinaryError(f"{kernel.symbol} does not state its block size; give `block`")
    elif block := _fixed_values(described["block"], known):
        most = kernel.threads or 1024
        if min(block) < 1 or math.prod(block) > most:
            raise BinaryError(
                f"{kernel.symbol} runs 1 to {most} threads a block, but its launch declares {block}"
            )
    cluster = _fixed_values(described.get("cluster", []), known)
    if cluster and kernel.cluster and [*cluster, 1, 1][:3] != [*kernel.cluster, 1, 1][:3]:
        raise BinaryError(
            f"{kernel.symbol} was compiled for clusters of {list(kernel.cluster)}, "
            f"but its launch declares {cluster}"
        )


def _refuse_nvidia_features(described: Json, kernel: Kernel) -> None:
    kinds = {field.kind for param in described["params"] for field in layout(param).fields}
    if "tensor_map" in kinds or "cluster" in described or math.prod(kernel.cluster) > 1:
        raise BinaryError(
            f"{kernel.symbol} is for an AMD GPU, where the runner has no clusters or tensor maps"
        )
