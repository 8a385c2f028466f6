"""Compiles one entry's launch description to the plan that include/artifact_loader/op.hpp reads."""

from __future__ import annotations

from collections.abc import Sequence

from kernel_meta.columns import format_value
from kernel_meta.errors import InputError
from kernel_meta.expression import as_integer
from kernel_meta.launch.call import dimension_name
from kernel_meta.launch.call_plan import CallPlan
from kernel_meta.launch.description import KernelLaunch, read_row
from kernel_meta.launch.params import INTEGER_BYTES, Integer, Param, Real, TensorMap, integer_bounds
from kernel_meta.launch.program import Item, Program, encode
from kernel_meta.launch.scope import Written
from kernel_meta.model import Kernel, Row


def launch_plan(call: CallPlan, row: Row) -> str:
    """The description is checked first, so it may come from anywhere."""
    if row.launch is None:
        raise InputError(f"{row.symbol} has no launch description")
    return _Compiler(call, row).encode()


def host_params(call: CallPlan, row: Row) -> list[tuple[str, int]]:
    """Gives the arguments of a host module's function, as csrc/host_function.hpp reads them."""
    return _Compiler(call, row).host_params()


class _Compiler:
    def __init__(self, call: CallPlan, row: Row) -> None:
        self._call, self._row = call, row
        self._launch, self._trees = read_row(row, call.signature)
        self._program = Program(call.program, self._trees.specialize)
        self._workspaces = sorted(self._launch.workspaces, key=lambda one: not one.zeroed)
        self._memories = [*call.tensors, *(workspace.name for workspace in self._workspaces)]

    def encode(self) -> str:
        program, row = self._program, self._row
        sm_count = program.names["sm_count"] = program.zero()
        columns: list[Item] = []
        for name in sorted(self._call.signature.columns):
            value = row.values[name]
            program.names[name] = program.constant(value)
            columns.append(
                (self._call.variables.index(name), as_integer(value), format_value(value))
            )
        if row.guard:
            self._call.guard(row.guard)
        checks = program.checks([row.guard] if row.guard else [], "this entry needs")
        for name, tree in self._trees.lets.items():
            if name in self._launch.let:
                program.names[name] = program.tree(tree)
        checks += program.checks(self._launch.checks, "the call must have")
        workspaces: list[Item] = [
            (program.labelled(one.bytes, f"workspace {one.name}"), one.zeroed)
            for one in self._workspaces
        ]
        kernels: list[Item] = list(map(self._kernel, self._launch.kernels, row.kernels))
        return encode(program.item, sm_count, columns, checks, workspaces, kernels)

    def host_params(self) -> list[tuple[str, int]]:
        places: dict[object, int] = {name: at for at, name in enumerate(self._memories)}
        fields = (param.fields[0] for param in self._launch.kernels[0].params)
        return [(field.kind, places.get(field.param.value, -1)) for field in fields]

    def _kernel(self, described: KernelLaunch, kernel: Kernel) -> Item:
        cluster, shared = described.cluster or kernel.cluster, described.shared_bytes
        sizes: dict[str, Sequence[Written]] = {
            "the grid": _three(described.grid),
            "the block": _three(described.block or [kernel.threads]),
            "the cluster": _three(cluster) if cluster else [0, 0, 0],
            "shared_bytes": [kernel.shared_bytes if shared is None else shared],
        }
        return (
            kernel.symbol,
            self._program.labelled(described.when, "when"),
            [self._program.labelled(size, what) for what in sizes for size in sizes[what]],
            described.cooperative,
            described.programmatic,
            self._params(described.params),
        )

    def _params(self, params: list[Param]) -> Item:
        program = self._program
        integers: list[Item] = []
        reals: list[Item] = []
        pointers: list[Item] = []
        maps: list[Item] = []
        for number, param in enumerate(params):
            for offset, kind, field in param.fields:
                place = (number, offset)
                if isinstance(field, Integer):
                    value, rules = program.labelled(field.value), integer_bounds(kind)
                    integers.append((INTEGER_BYTES[kind], place, value, rules, field.multiple_of))
                elif isinstance(field, Real):
                    reals.append(
                        (kind == "f32", place, program.real(field.value), str(field.value))
                    )
                elif isinstance(field, TensorMap):
                    maps.append((len(field.box), place, self._tensor_map(field)))
                elif field.value != "null":
                    start = (program.integer(field.offset), field.value)
                    pointers.append((place, self._memories.index(field.value), start, field.align))
        return [param.size for param in params], integers, reals, pointers, maps

    def _tensor_map(self, field: TensorMap) -> Item:
        program, source = self._program, field.value
        if field.shape is None:
            own = self._call.signature.tensors[self._memories.index(source)].shape
            shape = [program.integer(dimension_name(size) or size) for size in own]
            strides = [program.names[f"{source}.stride[{axis}]"] for axis in range(len(own))]
        else:
            shape = [program.integer(size) for size in field.shape]
            strides = [program.integer(stride) for stride in field.strides or [1]]
            while len(strides) < len(shape):
                strides.insert(0, program.step("*", strides[0], shape[-len(strides)]))
        box = [program.integer(size) for size in field.box]
        return (
            self._memories.index(source),
            f"the tensor map of {source}",
            tuple([*reversed(slots)] for slots in (shape, strides, box)),
            program.integer(f"{source}.itemsize" if field.itemsize is None else field.itemsize),
            program.integer(field.swizzle),
            program.integer(field.l2_promotion),
            field.fill == "nan",
        )


def _three(sizes: Sequence[Written]) -> list[Written]:
    return [*sizes, 1, 1][:3]
