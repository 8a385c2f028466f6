"""A `[launch.NAME]` table: the workspaces and kernels of one call, checked against the binaries."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from kernel_meta import expression, limits
from kernel_meta.errors import BinaryError, InputError, RequestError
from kernel_meta.expression import Node
from kernel_meta.launch.call import Signature
from kernel_meta.launch.params import Param, as_stored, read_params
from kernel_meta.launch.scope import (
    Check,
    Columns,
    Scope,
    Written,
    check_count,
    in_order,
    integer_tree,
)
from kernel_meta.model import Json, Kernel, Row
from kernel_meta.userfiles import parse_record


class Workspace(NamedTuple):
    name: str
    bytes: Written
    zeroed: bool = False


class KernelLaunch(NamedTuple):
    """Where a size is None, the binary's own serves."""

    grid: tuple[Written, ...]
    params: list[Any]
    """In a launch from `read_launch`, each is a `Param`."""
    block: tuple[Written, ...] | None = None
    cluster: tuple[Written, ...] | None = None
    shared_bytes: Written | None = None
    when: Written = 1
    cooperative: bool = False
    programmatic: bool = False


class _HostCall(NamedTuple):
    """A function of a host module chooses its own grids."""

    args: list[Any]
    when: Written = 1


class Launch(NamedTuple):
    kernels: list[KernelLaunch]
    let: Mapping[str, Written] = MappingProxyType({})
    checks: list[Check | Written] = []  # noqa: RUF012
    workspaces: list[Workspace] = []  # noqa: RUF012


class EntryTrees:
    """A launch's expressions as one entry has them: what its columns decide is worked out."""

    def __init__(self, lets: Mapping[str, Written], values: Mapping[str, int | str]) -> None:
        self._constants = {name: expression.as_integer(value) for name, value in values.items()}
        self._shares = {"sm_count"}
        self.lets: dict[str, Node] = {}
        trees = {name: integer_tree(value) for name, value in lets.items()}
        for name in in_order(trees, "let"):
            tree = self.lets[name] = self.specialize(trees[name])
            if isinstance(tree, int):
                self._constants.setdefault(name, tree)
            elif expression.is_share(tree, self._shares):
                self._shares.add(name)

    def specialize(self, tree: Node) -> Node:
        return expression.specialize(tree, self._constants, self._shares)

    def fixed(self, sizes: Sequence[Written] | None) -> list[int] | None:
        """Their values, unless one depends on the call."""
        try:
            return [expression.evaluate(integer_tree(one), self._constants) for one in sizes or ()]
        except KeyError:
            return None
        except RequestError as error:
            raise InputError(f"{sizes}: {error}") from None


def read_launch(written: Any, signature: Signature, where: str) -> Launch:
    launch = parse_record(Launch, _with_host_call_as_kernel(written, where), where, ".")
    scope = signature.scope.for_launch(signature.columns)
    check_count(launch.let, f"{where}.let")
    for name in launch.let:
        scope.declare(name, "int", f"{where}.let")
    trees = {name: scope.integer(one, f"{where}.let.{name}") for name, one in launch.let.items()}
    in_order(trees, where)
    scope.conditions(launch.checks, f"{where}.checks")
    check_count(launch.workspaces, f"{where}.workspaces")
    for at, workspace in enumerate(launch.workspaces):
        scope.integer(workspace.bytes, f"{where}.workspaces[{at}].bytes")
        scope.declare(workspace.name, None, f"{where}.workspaces[{at}]")
        scope.workspaces.add(workspace.name)
    check_count(launch.kernels, f"{where}.kernels", limits.OP_KERNELS, allow_empty=False)
    kernels = [
        kernel._replace(params=_read_kernel(kernel, scope, f"{where}.kernels[{at}]"))
        for at, kernel in enumerate(launch.kernels)
    ]
    return launch._replace(kernels=kernels)


def check_launch(written: Any, call: Json | None, columns: Columns, where: str) -> dict[str, Any]:
    """Returns the description as a table stores it."""
    if call is None:
        raise InputError(f"{where} needs a [call] table that names the arguments")
    launch = read_launch(written, Signature(call, columns, "call"), where)
    kernels = list(map(dict, written["kernels"]))
    for at, (kernel, read) in enumerate(zip(kernels, launch.kernels, strict=True)):
        for key in kernel.keys() & {"grid", "block", "cluster"}:
            kernel[key] = list(getattr(read, key))
        if "params" in kernel:
            params, place = enumerate(kernel["params"]), f"{where}.kernels[{at}].params"
            kernel["params"] = [as_stored(param, f"{place}[{n}]") for n, param in params]
    return {**written, "kernels": kernels}


def read_row(row: Row, signature: Signature) -> tuple[Launch, EntryTrees]:
    """Raises BinaryError where an entry's description and its binaries disagree."""
    launch = read_launch(row.launch, signature, f"the launch of {row.symbol}")
    if len(launch.kernels) != len(row.kernels):
        raise BinaryError(
            f"{row.symbol} has {len(row.kernels)} kernels, "
            f"but its launch describes {len(launch.kernels)}"
        )
    if bool(row.host) != is_host_call(row.launch):
        kind, keys = (
            ("a host module", "`args`") if row.host else ("GPU code", "`grid` and `params`")
        )
        raise BinaryError(f"{row.symbol} is {kind}, so its launch takes {keys}")
    trees = EntryTrees({**signature.lets, **launch.let}, row.values)
    for described, kernel in zip(launch.kernels, row.kernels, strict=True):
        _compare(described, kernel, trees)
    return launch, trees


def is_host_call(launch: Any) -> bool:
    kernels = launch.get("kernels") if isinstance(launch, Mapping) else None
    return isinstance(kernels, list) and any(isinstance(k, dict) and "args" in k for k in kernels)


def _with_host_call_as_kernel(written: Any, where: str) -> Any:
    """Its arguments are checked, proved and packed as those of a kernel of one thread are."""
    if not is_host_call(written):
        return written
    if len(written["kernels"]) > 1:
        raise InputError(f"{where} calls a host module, so it can have no other kernel")
    call = parse_record(_HostCall, written["kernels"][0], f"{where}.kernels[0]", ".")
    for at, one in enumerate(call.args):
        if isinstance(one, dict) and one.keys() & {"pointer", "tensor_map", "struct"}:
            raise InputError(f"{where}.kernels[0].args[{at}] must be a number or a tensor's name")
    kernel = {"grid": [1], "block": [1], "params": call.args, "when": call.when}
    return {**written, "kernels": [kernel]}


def _read_kernel(kernel: KernelLaunch, scope: Scope, where: str) -> list[Param]:
    for key in ("grid", "block", "cluster"):
        if (sizes := getattr(kernel, key)) is not None:
            scope.integers(sizes, f"{where}.{key}", limit=3)
    if 0 in kernel.grid:
        raise InputError(f"{where}.grid is always empty")
    if kernel.shared_bytes is not None:
        scope.integer(kernel.shared_bytes, f"{where}.shared_bytes")
    scope.integer(kernel.when, f"{where}.when")
    return read_params(kernel.params, scope, f"{where}.params")


def _compare(described: KernelLaunch, kernel: Kernel, trees: EntryTrees) -> None:
    declared = [param.size for param in described.params]
    has_maps = any(f.kind == "tensor_map" for param in described.params for f in param.fields)
    if kernel.params is not None and declared != list(kernel.params):
        hint = "; a tensor map in a struct is aligned to 128 unless `at` and `size` say otherwise"
        raise BinaryError(
            f"{kernel.symbol} takes parameters of {list(kernel.params)} bytes, "
            f"but its launch declares {declared}{hint * has_maps}"
        )
    if described.block is None and not kernel.threads:
        raise BinaryError(f"{kernel.symbol} does not state its block size; give `block`")
    block, limit = trees.fixed(described.block), kernel.threads or 1024
    if block and (min(block) < 1 or math.prod(block) > limit):
        raise BinaryError(
            f"{kernel.symbol} runs 1 to {limit} threads a block, but its launch declares {block}"
        )
    cluster = trees.fixed(described.cluster)
    if cluster and kernel.cluster and [*cluster, 1, 1][:3] != [*kernel.cluster, 1, 1][:3]:
        raise BinaryError(
            f"{kernel.symbol} was compiled for clusters of {list(kernel.cluster)}, "
            f"but its launch declares {cluster}"
        )
    if kernel.kind == "hsaco" and (has_maps or described.cluster or math.prod(kernel.cluster) > 1):
        raise BinaryError(
            f"{kernel.symbol} is for an AMD GPU, where the runner has no clusters or tensor maps"
        )
