"""What decides a Triton binary, and how that appears in a table. It does not import Triton.

A recipe is JSON that holds the functions, signature, constants, options, environment and version.
Beside it and the target, a binary depends only on its assumptions, which are words such as `n%16`
and `stride=1`. A binary serves every call that has its recipe and meets its assumptions.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kernel_meta.columns import Column, Value
from kernel_meta.errors import ArtifactError
from kernel_meta.model import Json

NOT_MEASURED = "not measured"
COLUMNS = (
    *(Column(name, "str") for name in ("function", "dtypes", "constants")),
    Column("warps", "int"),
    *(Column(name, "str") for name in ("options", "assumes")),
    Column("fallback", "bool"),
    *(Column(name, "str") for name in ("config", "tuned_for", "tuned_on", "launch")),
    *(Column(name, "str") for name in ("module", "triton", "source", "key")),
)
LAUNCH_DEFAULTS: Json = {
    "num_ctas": 1,
    "launch_cooperative_grid": False,
    "launch_pdl": False,
    "global_scratch_size": 0,
    "global_scratch_align": 1,
    "tensordesc_meta": None,
    "tmem_size": 0,
}
"""What a launch needs of Triton's metadata. The `launch` column holds those that differ."""

_DIGEST_CHARS = 32
_UNSTATED_TYPES = ("constexpr", "i32", "fp32")
_USUAL_OPTIONS = {"enable_fp_fusion": True}


class Unsupported(ArtifactError):
    """A kernel cannot be keyed or launched safely, so it is neither recorded nor served."""


class Winner(NamedTuple):
    """An autotuner's choice. Its fields are columns, and are empty where there is no autotuner."""

    config: str = ""
    tuned_for: str = ""
    tuned_on: str = ""

    @classmethod
    def of(cls, values: Mapping[str, Value]) -> Winner:
        return cls(*(str(values[name]) for name in cls._fields))


class Wanted(NamedTuple):
    """One kernel that a program asked for. As a dict, it is the facts of a note."""

    recipe: Json
    assumes: str
    arch: str
    module: str
    function: str
    winner: Winner = Winner()

    @property
    def family(self) -> str:
        return family_name(self.module)

    def columns(self) -> dict[str, Value]:
        """All but `fallback` and `launch`, which come with a binary."""
        recipe = self.recipe
        options = {**recipe["options"], **recipe["environment"]}
        usual = {**_USUAL_OPTIONS, "num_warps": options["num_warps"]}
        return {
            "function": self.function,
            "dtypes": " ".join(f"{p}={t}" for p, t in leaves(recipe) if t not in _UNSTATED_TYPES),
            "constants": words(recipe["constants"]),
            "warps": options["num_warps"],
            "options": words({k: v for k, v in options.items() if (k, v) not in usual.items()}),
            "assumes": self.assumes,
            **self.winner._asdict(),
            "module": self.module,
            "triton": recipe["triton"],
            "source": digest(recipe["functions"]),
            "key": digest(recipe),
        }


def family_name(module: str) -> str:
    return "triton." + re.sub(r"\W", "_", module.partition(".")[0], flags=re.ASCII)


def target_of(capability: int) -> str:
    return f"sm_{capability}{'a' * (capability >= 90)}"


def encode(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest(value: object) -> str:
    return hashlib.sha256(encode(value)).hexdigest()[:_DIGEST_CHARS]


def recipe_path(key: Value) -> str:
    """Where a table keeps a recipe among its files."""
    return f"recipes/{key}.json"


def leaves(recipe: Json) -> Iterator[tuple[str, str]]:
    """Each argument and its type. The items of a tuple `shape` are `shape.0` and `shape.1`."""

    def walk(path: str, kind: Any) -> Iterator[tuple[str, str]]:
        if isinstance(kind, str):
            yield path, kind
        else:
            for at, item in enumerate(kind.get("tuple") or kind.get("args", ())):
                yield from walk(f"{path}.{at}", item)

    for name, kind in recipe["signature"]:
        yield from walk(name, kind)


def launch_text(metadata: Json) -> str:
    needed = {name: metadata.get(name) or usual for name, usual in LAUNCH_DEFAULTS.items()}
    for layout in needed["tensordesc_meta"] or ():
        if layout["fp4_padded"] or layout.get("is_im2col"):
            raise Unsupported("it takes a padded fp4 or an im2col tensor descriptor")
    stated = {name: value for name, value in needed.items() if value != LAUNCH_DEFAULTS[name]}
    return encode(stated).decode() if stated else ""


def words(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={_text(value)}" for name, value in sorted(values.items()))


def changed_names(old: Sequence[Json], new: Sequence[Json]) -> list[str]:
    """The functions and globals in which two descriptions of a source differ."""

    def facts(functions: Sequence[Json]) -> dict[str, bytes]:
        found = {}
        for function in functions:
            found[function["name"]] = encode({**function, "names": None})
            for name, value in function["names"].items():
                if isinstance(value, dict) and "function" in value:
                    value = functions[value["function"]]["name"]
                found[f"{name} in {function['name']}"] = encode(value)
        return found

    before, after = facts(old), facts(new)
    return [name for name, value in after.items() if before.get(name, value) != value]


def _text(described: Any) -> str:
    match described:
        case {"kernel": [first, *_] as functions}:
            return f"{first['name']}#{digest(functions)[:8]}"
        case {"import": name}:
            return str(name).replace(":", ".")
        case {"member": member}:
            return str(member)
        case {"call": {"import": "triton.language.core:dtype"}, "args": [name]}:
            return str(name)
        case {"call": {"import": "triton.language.core:constexpr"}, "args": [value]}:
            return _text(value)
        case {"tuple": items} | {"list": items} | {"args": items}:
            return f"({','.join(map(_text, items))})"
    return json.dumps(described, separators=(",", ":")).replace(" ", "\\u0020")
