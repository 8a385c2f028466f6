"""A Triton kernel's source files and argument list, read without running them."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernel_meta.errors import InputError, suggestion
from kernel_meta.userfiles import read_text

# Host code beside a kernel often imports these. Any other library could change a binary unseen.
_LIBRARIES = {"triton", "torch", "numpy", *sys.stdlib_module_names}


class Argument(NamedTuple):
    name: str
    constexpr: bool
    has_default: bool
    tested_for_none: bool


class Sources(NamedTuple):
    module: str
    texts: dict[str, str]
    """This holds that module and each that it imports, by module name."""
    functions: dict[str, list[Argument]]

    def arguments(self, function: str, where: str) -> list[Argument]:
        if function not in self.functions:
            hint = suggestion(function, self.functions)
            raise InputError(f"{where}: {self.module}.py defines no function {function!r}{hint}")
        return self.functions[function]


def read_sources(source: Path, folders: Sequence[Path]) -> Sources:
    texts: dict[str, str] = {}
    trees: dict[str, ast.Module] = {}
    unread = [source]
    while unread:
        path = unread.pop()
        if path.stem in texts:
            continue
        texts[path.stem] = read_text(path)
        try:
            trees[path.stem] = ast.parse(texts[path.stem], path.name)
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{path} is not valid Python: {error}") from None
        for name in _imports(trees[path.stem]):
            places = (folder / f"{name}.py" for folder in (source.parent, *folders))
            if found := next((place for place in places if place.is_file()), None):
                unread.append(found)
            elif name not in _LIBRARIES:
                raise InputError(
                    f"{path} imports {name!r}, but there is no {name}.py beside {source.name} "
                    "or in a folder that `include` names"
                )
    tested = _tested_for_none([node for tree in trees.values() for node in ast.walk(tree)])
    functions = {
        node.name: _arguments(node.args, tested[node])
        for node in trees[source.stem].body
        if isinstance(node, ast.FunctionDef)
    }
    return Sources(source.stem, texts, functions)


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "").partition(".")[0]


def _tested_for_none(nodes: list[ast.AST]) -> dict[ast.FunctionDef, set[str]]:
    """Finds each function's names that reach a comparison with None, through copies and calls."""
    tested = {node: set[str]() for node in nodes if isinstance(node, ast.FunctionDef)}
    aliases = {node.asname: node.name for node in nodes if isinstance(node, ast.alias)}

    def tested_parts(node: ast.AST, known: set[str]) -> Iterator[ast.AST]:
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            if any(isinstance(side, ast.Constant) and side.value is None for side in sides):
                yield from sides
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(_names(target) & known for target in targets):
                yield node.value
        elif isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            for callee in (one for one in tested if one.name == aliases.get(name, name)):
                given = [*zip((one.arg for one in callee.args.args), node.args, strict=False)]
                for parameter, value in [*given, *((k.arg, k.value) for k in node.keywords)]:
                    if parameter in tested[callee]:
                        yield value

    before = -1
    while before < (before := sum(map(len, tested.values()))):
        for function, known in tested.items():
            for node in ast.walk(function):
                known.update(*map(_names, tested_parts(node, known)))
    return tested


def _names(node: ast.AST) -> set[str]:
    """Gives the names whose value an expression may pass on unchanged."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Tuple | ast.List | ast.Subscript | ast.Starred | ast.IfExp):
        return set[str]().union(*map(_names, ast.iter_child_nodes(node)))
    return set()


def _arguments(written: ast.arguments, tested: set[str]) -> list[Argument]:
    first_default = len(written.args) - len(written.defaults)
    return [
        Argument(
            argument.arg,
            constexpr=bool(argument.annotation and "constexpr" in ast.unparse(argument.annotation)),
            has_default=at >= first_default,
            tested_for_none=argument.arg in tested,
        )
        for at, argument in enumerate(written.args)
    ]
