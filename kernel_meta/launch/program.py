"""Compiles expressions to the numbered slots that include/artifact_loader/program.hpp fills."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from kernel_meta import expression
from kernel_meta.errors import RequestError
from kernel_meta.expression import Node, Operation, Text
from kernel_meta.launch.scope import integer_tree, real_tree
from kernel_meta.model import Json

PLAN_FORMAT = 2
_INTEGER_OPCODES = (
    "+",
    "-",
    "*",
    "//",
    "%",
    "cdiv",
    "min",
    "max",
    "<",
    "<=",
    ">",
    ">=",
    "==",
    "!=",
)
OPCODES = (
    "constant",
    "unset",
    "if",
    "else",
    *_INTEGER_OPCODES,
    "real",
    "+.",
    "-.",
    "*.",
    "/.",
    "sqrt",
)

Item = int | str | tuple["Item", ...] | list["Item"]
"""A tuple is written as its parts, and a list as its length and then its parts."""


def encode(*items: Item) -> str:
    return "".join(map(_encode_item, (PLAN_FORMAT, *items)))


def _encode_item(item: Item) -> str:
    if isinstance(item, int):
        return f"{int(item)} "
    if isinstance(item, str):
        return f"{len(item.encode())}:{item} "
    return "".join(map(_encode_item, (len(item), *item) if isinstance(item, list) else item))


class Program:
    """Equal steps are done once, and steps on constants are done here."""

    def __init__(self, base: Program | None = None) -> None:
        self.names: dict[str, int] = dict(base.names) if base else {}
        """The slot of each name that expressions may use."""
        self.floats: set[str] = set(base.floats) if base else set()
        self.text_names: set[str] = set(base.text_names) if base else set()
        self.texts: set[str] = set()
        self._first: int = base._end if base else 0
        self._steps: list[Item] = []
        self._slot_of: dict[Item, int] = dict(base._slot_of) if base else {}
        self._constants: dict[int, int] = dict(base._constants) if base else {}
        self._sm_shares: set[int] = set()

    @property
    def item(self) -> Item:
        return self._first, self._steps

    @property
    def _end(self) -> int:
        return self._first + len(self._steps)

    def unset(self) -> int:
        """A slot that the call may set."""
        return self._append((OPCODES.index("unset"),))

    def zero(self) -> int:
        """A slot that the runner may overwrite."""
        return self._append((OPCODES.index("constant"), 0))

    def sm_count(self) -> int:
        slot = self.names["sm_count"] = self.zero()
        self._sm_shares.add(slot)
        return slot

    def constant(self, value: int | str) -> int:
        value = expression.as_integer(value) if isinstance(value, str) else value
        if isinstance(value, Text):
            self.texts.add(value.text)
        slot = self._shared((OPCODES.index("constant"), int(value)))
        self._constants[slot] = int(value)
        return slot

    def integer(self, written: int | str) -> int:
        return self.tree(integer_tree(written))

    def real(self, written: float | str) -> int:
        return self.tree(real_tree(written))

    def tree(self, node: Node) -> int:
        if isinstance(node, int):
            return self.constant(node)
        if isinstance(node, str):
            return self.names[node]
        if node.operator == "bits" or (node.operator == "real" and node.operands[0] in self.floats):
            return self.tree(node.operands[0])
        operands = [self.tree(operand) for operand in node.operands]
        slot = self.step(node.operator, *operands)
        if node.operator == "//" and operands[0] in self._sm_shares:
            # A persistent grid that rounded down to zero would silently skip the work.
            slot = self.step("max", slot, self.step("min", operands[0], self.constant(1)))
            self._sm_shares.add(slot)
        elif self._sm_shares.intersection(operands) and all(
            operand in self._sm_shares or operand in self._constants for operand in operands
        ):
            self._sm_shares.update({slot} - self._constants.keys())
        return slot

    def step(self, operator: str, *operands: int) -> int:
        if operator == "if" and operands[0] in self._constants:
            return operands[1 if self._constants[operands[0]] else 2]
        if operator in _INTEGER_OPCODES and self._constants.keys() >= set(operands):
            known = Operation(operator, tuple(self._constants[operand] for operand in operands))
            with contextlib.suppress(RequestError):  # It is an error only if a call needs it.
                return self.constant(expression.evaluate(known, {}))
        return self._shared((OPCODES.index(operator), *(operands * 3)[:3]))

    def labelled(self, written: int | str, what: str = "") -> tuple[int, str]:
        return self.integer(written), f"{what} ({written})" if what else str(written)

    def checks(self, checks: Iterable[Json | int | str], wording: str) -> list[Item]:
        items: list[Item] = []
        for check in checks:
            if isinstance(check, int | str):
                check = {"that": check, "message": f"{wording} {check}"}
            tree = integer_tree(check["that"])
            shown = sorted(expression.names(tree) - self.text_names)
            values: list[Item] = [(self.names[name], name) for name in shown]
            items.append((self.tree(tree), check["message"], values))
        return items

    def _shared(self, step: Item) -> int:
        if step not in self._slot_of:
            self._slot_of[step] = self._append(step)
        return self._slot_of[step]

    def _append(self, step: Item) -> int:
        self._steps.append(step)
        return self._end - 1
