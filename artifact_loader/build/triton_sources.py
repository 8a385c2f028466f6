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


class Sources(NamedTuple):
    module: str
    texts: dict[str, str]
    """Of that module and each that it imports, by module name."""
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
    functions = {
        node.name: _arguments(node.args)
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


def _arguments(written: ast.arguments) -> list[Argument]:
    first_default = len(written.args) - len(written.defaults)
    return [
        Argument(
            argument.arg,
            constexpr=bool(argument.annotation and "constexpr" in ast.unparse(argument.annotation)),
            has_default=at >= first_default,
        )
        for at, argument in enumerate(written.args)
    ]
