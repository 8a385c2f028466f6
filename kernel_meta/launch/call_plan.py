"""Compiles `[call]` to the plans that include/artifact_loader/signature.hpp reads."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable

from kernel_meta import expression
from kernel_meta.columns import Column
from kernel_meta.errors import InputError
from kernel_meta.launch.call import Signature, dimension_name, folded_axes, is_tensor
from kernel_meta.launch.program import Item, Program, encode
from kernel_meta.launch.scope import Columns
from kernel_meta.model import Json

_TYPES = {"int": 0, "bool": 1, "float": 2, "str": 3, "dtype": 3}
_STRIDES = {False: 0, True: 1, "any": 2}
INT64_BOUNDS = (-(1 << 63), (1 << 63) - 1)


class CallPlan:
    def __init__(
        self, family: str, call: Json, columns: Columns, values: Iterable[str] = ()
    ) -> None:
        """`values` are the texts of a table's columns, which a C++ host may then pass."""
        signature = self.signature = Signature(call, columns, f"{family}: call")
        self.program = Program()
        self._scalars = {scalar["name"]: scalar for scalar in signature.scalars}
        self.variables = [*self._scalars, *sorted(signature.columns.keys() - self._scalars.keys())]
        """Scalar arguments, then the other columns."""
        self.tensors = [tensor["name"] for tensor in signature.tensors]
        self._given = {
            name: self.program.unset()
            for name in dict.fromkeys(self.variables + signature.dimensions)
        }
        self._name_tensor_facts()
        checks = self._define_names()
        checks += self.program.checks(call.get("checks", []), "the call must have")
        variables: list[Item] = [self._variable(name) for name in self.variables]
        tensors: list[Item] = [self._tensor(tensor) for tensor in signature.tensors]
        arguments: list[Item] = [
            (
                is_tensor(one),
                (self.tensors if is_tensor(one) else self.variables).index(one["name"]),
            )
            for one in signature.arguments
        ]
        arguments += [(False, at) for at in range(len(self._scalars), len(self.variables))]
        sizes: list[Item] = [(self.program.names[name], name) for name in signature.sizes]
        known = sorted({*self.program.texts, *values})
        texts: list[Item] = [(text, expression.Text(text)) for text in known]
        self.text = encode(
            family,
            self.program.item,
            texts,
            variables,
            tensors,
            arguments,
            len(signature.arguments),
            checks,
            sizes,
        )

    def guard_plan(self, guards: Iterable[str]) -> str:
        program = Program(self.program)
        results: list[Item] = [self.guard(program, guard) for guard in guards]
        return encode(program.item, results)

    def guard(self, program: Program, guard: str) -> int:
        tree = expression.parse(guard)
        for name in sorted(expression.names(tree) - program.names.keys()):
            raise InputError(f"the guard {guard!r} uses {name!r}, which the call does not have")
        return program.tree(tree)

    def _name_tensor_facts(self) -> None:
        for tensor in self.tensors:
            for name in self.signature.scope.facts_of(tensor):
                self.program.names[name] = self.program.zero()

    def _define_names(self) -> list[Item]:
        """Returns the checks that keywords agree with derived columns."""
        program, signature = self.program, self.signature
        columns = signature.columns
        program.floats = {name for name, s in self._scalars.items() if s.get("type") == "float"}
        program.text_names = {name for name, c in columns.items() if c.type in ("str", "dtype")}
        for name, given in self._given.items():
            default = signature.column_defaults.get(name)
            if default is None and name in signature.dimensions:
                default = 0  # Only optional tensors name it, and they were left out.
            if default is None or name in signature.definitions:
                program.names[name] = given
            else:
                program.names[name] = program.step("else", given, program.constant(default))
        conflicts: list[Item] = []
        for name, tree in signature.definitions.items():
            slot = program.tree(tree)
            if name in columns and columns[name].type == "bool":
                slot = program.step("!=", slot, program.constant(0))
            if name not in self._given:
                program.names[name] = slot
                continue
            program.names[name] = program.step("else", self._given[name], slot)
            if name in signature.lets and not columns[name].tuning:
                message = f"{name} follows from the other arguments, which give it another value"
                conflicts.append((program.step("==", program.names[name], slot), message, []))
        return conflicts

    def _variable(self, name: str) -> Item:
        signature, scalar = self.signature, self._scalars.get(name, {})
        column: Column | None = signature.columns.get(name)
        kind = column.type if column else scalar["type"]
        derived = name in signature.lets or name in signature.dimensions
        if kind == "float":
            reals = struct.pack("2d", scalar.get("min", -math.inf), scalar.get("max", math.inf))
            least, most = struct.unpack("2q", reals)
        else:
            least, most = (0, 1) if kind == "bool" else INT64_BOUNDS
            least, most = scalar.get("min", least), scalar.get("max", most)
        return (
            name,
            _TYPES[kind],
            self._given[name],
            self.program.names[name],
            column is not None,
            column is not None and (column.tuning or not derived),
            column is None and "default" not in scalar,
            "min" in scalar or "max" in scalar,
            least,
            most,
        )

    def _tensor(self, tensor: Json) -> Item:
        program, name, dtype = self.program, tensor["name"], tensor["dtype"]
        output = tensor.get("output", False)
        if dtype in self.signature.columns:
            dtype_slots = (program.names[dtype], dtype, self._given[dtype])
        else:
            dtype_slots = (program.constant(dtype), "its declared dtype", program.constant(dtype))
        shape: list[Item] = []
        for axis, size in enumerate(tensor["shape"]):
            named = dimension_name(size)
            binds = not output and named in self.signature.dimensions
            given = self._given[named] if named and binds else 0
            stride = program.names[f"{name}.stride[{axis}]"]
            shape.append((program.integer(named or size), str(size), binds, given, stride))
        return (
            name,
            output or tensor.get("optional", False),
            output,
            output or tensor.get("inplace", False),
            tensor.get("zeroed", False),
            _STRIDES[tensor.get("strided", False)],
            tensor.get("align", 1),
            dtype_slots,
            tuple(program.names[name + fact] for fact in ("", ".itemsize", ".ndim")),
            program.labelled(tensor.get("when", 1)),
            shape,
            (folded_axes(tensor) or [-1])[0],
        )
