"""Compiles expressions to the numbered slots that include/artifact_loader/program.hpp fills."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kernel_meta import expression
from kernel_meta.expression import Node, Text
from kernel_meta.launch.scope import Check, Written, integer_tree, real_tree

PLAN_FORMAT = 2
OPCODES = (
    "constant",
    "unset",
    "if",
    "else",
    *expression.OPERATORS,
    "real",
    *expression.REAL_OPERATORS,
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
    """Equal steps are done once."""

    def __init__(
        self, base: Program | None = None, simplify: Callable[[Node], Node] = lambda tree: tree
    ) -> None:
        self._simplify = simplify
        self.names: dict[str, int] = dict(base.names) if base else {}
        """The slot of each name that expressions may use."""
        self.floats: set[str] = set(base.floats) if base else set()
        self.text_names: set[str] = set(base.text_names) if base else set()
        self.texts: set[str] = set()
        self._first: int = base._end if base else 0
        self._steps: list[Item] = []
        self._slot_of: dict[Item, int] = dict(base._slot_of) if base else {}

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

    def constant(self, value: int | str) -> int:
        value = expression.as_integer(value) if isinstance(value, str) else value
        if isinstance(value, Text):
            self.texts.add(value.text)
        return self._shared((OPCODES.index("constant"), int(value)))

    def integer(self, written: int | str) -> int:
        return self.tree(self._simplify(integer_tree(written)))

    def real(self, written: float | str) -> int:
        return self.tree(self._simplify(real_tree(written)))

    def tree(self, node: Node) -> int:
        if isinstance(node, int):
            return self.constant(node)
        if isinstance(node, str):
            return self.names[node]
        if node.operator == "bits" or (node.operator == "real" and node.operands[0] in self.floats):
            return self.tree(node.operands[0])
        return self.step(node.operator, *map(self.tree, node.operands))

    def step(self, operator: str, *operands: int) -> int:
        return self._shared((OPCODES.index(operator), *(operands * 3)[:3]))

    def labelled(self, written: int | str, what: str = "") -> tuple[int, str]:
        return self.integer(written), f"{what} ({written})" if what else str(written)

    def checks(self, checks: Iterable[Check | Written], wording: str) -> list[Item]:
        items: list[Item] = []
        for check in checks:
            that, message = check if isinstance(check, Check) else (check, f"{wording} {check}")
            shown = sorted(expression.names(integer_tree(that)) - self.text_names)
            items.append((self.integer(that), message, [(self.names[n], n) for n in shown]))
        return items

    def _shared(self, step: Item) -> int:
        if step not in self._slot_of:
            self._slot_of[step] = self._append(step)
        return self._slot_of[step]

    def _append(self, step: Item) -> int:
        self._steps.append(step)
        return self._end - 1
