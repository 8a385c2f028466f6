"""The kernel tables in FlashInfer's and TensorRT-LLM's headers, as columns and rows.

An attention table's columns are the fields of its struct. A GEMM table's struct is elsewhere,
and its options are named by the comment before each value.
"""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Iterable, Sequence

from kernel_meta import expression, limits
from kernel_meta.columns import Column, Value
from kernel_meta.dtypes import dtype_name
from kernel_meta.errors import InputError, RequestError
from kernel_meta.importers import roles
from kernel_meta.importers.cpp_arrays import Array, Braces, preprocess, read_arrays
from kernel_meta.importers.drafting import ListedRow, Listing
from kernel_meta.importers.trees import Tree, check_limit
from kernel_meta.names import parse_digest

EnumNames = dict[str, dict[int, str]]
"""The key is the enum's own name, without namespaces."""

_ENUM = re.compile(r"\benum\s++class\s++(\w++)[\w\s:]{0,64}\{([^{}]*+)\}")
_ENUMERATOR = re.compile(r"(\w+)(?:\s*=\s*([0-9]{1,9})u?)?")
_ENCODED_DTYPE = re.compile(r"\b(\w++)\s*+=\s*+TLLM_ENCODE_DTYPE\(([^()]*+)\)")
# The fields are block format, signed, integer, width and id.
_DTYPE_SHIFTS = (24, 20, 16, 8, 0)
_FP32 = 0x0102008

# These serve releases that ship no headers.
_COMMON_DTYPES = {
    0x0101000: "bf16",
    0x1100402: "e2m1",
    0x0100805: "e4m3",
    0x0100806: "e5m2",
    0x0101007: "fp16",
    _FP32: "fp32",
    0x0110809: "int8",
    0x110040C: "mxe2m1",
    0x110080D: "mxe4m3",
    0x111040E: "mxint4",
}
_GEMM_FACTS = ("cubin", "cubin_size", "shared_mem_bytes", "func_name", "threads_per_cta", "sha256")
_NOT_COLUMNS = {*_GEMM_FACTS, "sm", "launcher"}
_NULL = ("nullptr", "NULL", "0")
_CAST = re.compile(r"(?:\w++::)*+(\w++)\s*+\(\s*+(-?[0-9]{1,18})u?\s*+\)")


def source_of(header: str) -> str:
    """Newer TensorRT-LLM releases declare a table in a header, and keep its rows in this file."""
    return f"{posixpath.splitext(header)[0]}.cpp"


def read_cpp_tables(tree: Tree, path: str, trusted: Iterable[str]) -> list[Listing]:
    """Of the `trusted` paths, the headers beside this one give the names of GEMM options.

    The `path` of each row is the C++ symbol that embeds its cubin, if it has one.
    """
    where, structs = tree.where(path), dict[str, list[str]]()
    arrays = list(read_arrays(tree.text(path), where, structs))
    if not any(array.rows for array in arrays) and (source := source_of(path)) in trusted:
        where = tree.where(source)
        arrays = list(read_arrays(tree.text(source), where, structs))
    tables: list[Listing] = []
    for array in arrays:
        check_limit(where, len(tables) + 1, limits.HEADER_TABLES, "tables")
        if array.rows and "mFuncName" in array.fields:
            tables.append(_attention_table(array, where))
        elif array.rows and array.type.endswith("Config"):
            folder = posixpath.join(posixpath.dirname(path), "")
            beside = [p for p in trusted if p.startswith(folder) and p.endswith(".h")]
            names = _enum_names(tree, set(beside) - {path})
            tables.append(_gemm_table(array, names, where))
        elif array.rows and "MetaInfo" in array.type:
            raise InputError(f"{where}: no struct {array.type} with an mFuncName precedes its rows")
    if not tables:
        raise InputError(f"{where} has no table of kernels")
    return tables


def _attention_table(array: Array, header: str) -> Listing:
    fields = roles.column_names(array.fields, header)
    if "sm" not in fields:
        raise InputError(f"{header}: {array.type} has no mSM")
    for row in array.rows:
        if len(row.values) != len(fields):
            raise InputError(
                f"{header}:{row.line}: the row has {len(row.values)} values, "
                f"but {array.type} has {len(fields)} fields"
            )
    written = _by_name(fields, array.rows)
    read_cell = functools.cache(_cell)
    declared = [
        roles.declare_column(name, list(map(read_cell, cells)), roles.ATTENTION, header)
        for name, cells in written.items()
        if name not in _NOT_COLUMNS
    ]
    if {"data_type_k", "data_type_v"} <= written.keys():
        declared = [
            (column._replace(tuning=True) if column.name == "data_type_kv" else column, cells)
            for column, cells in declared
        ]
    facts = (dict(zip(fields, map(_flat, row.values), strict=True)) for row in array.rows)
    return _table(array, header, declared, facts)


def _gemm_table(array: Array, names: EnumNames, header: str) -> Listing:
    blocks = [_options(row, header) for row in array.rows]
    for block in blocks:
        if block.labels != blocks[0].labels:
            differing = sorted(map(str, set(block.labels) ^ set(blocks[0].labels))) or ["order"]
            raise InputError(
                f"{header}:{block.line}: its options differ from the first row's in "
                f"{', '.join(differing)}"
            )
    options = _by_name(roles.column_names(list(map(str, blocks[0].labels)), header), blocks)
    if "Dtype" not in names:
        casts = map(_CAST.fullmatch, set().union(*options.values()))
        names = names | {"Dtype": _common_dtypes(int(c[2]) for c in casts if c and c[1] == "Dtype")}
    declared = [
        _option_column(name, cells, names, header)
        for name, cells in options.items()
        if any(cells)  # `{}` in every row is a member that is filled in at run time.
    ]
    return _table(array, header, declared, map(_gemm_facts, array.rows))


def _gemm_facts(row: Braces) -> dict[str, str]:
    named = dict(zip(_GEMM_FACTS, map(_flat, row.values), strict=False))
    if not named.get("sha256", "").startswith('"'):  # The oldest tables have no hash.
        named.pop("sha256", None)
    return named | {"sm": _flat(row.values[-1])}


def _options(row: Braces, header: str) -> Braces:
    block = _with_base_options(row.values[-2]) if len(row.values) >= 7 else None
    if not block or not block.values or not all(block.labels):
        raise InputError(
            f"{header}:{row.line}: a GEMM row must end with its options, each after a comment "
            "that names it, and then its architecture"
        )
    return block


def _with_base_options(block: str | Braces) -> Braces | None:
    """The options of a base class come first, in braces of their own that have no name."""
    if isinstance(block, str):
        return None
    base = _with_base_options(block.values[0]) if block.labels[:1] == [None] else None
    if base is None:
        return block
    return Braces(block.line, base.values + block.values[1:], base.labels + block.labels[1:])


def _option_column(
    name: str, written: Sequence[str], names: EnumNames, header: str
) -> tuple[Column, Sequence[Value]]:
    casts = {text: _CAST.fullmatch(text) for text in set(written)}
    enums = {cast[1] for cast in casts.values() if cast}
    known = names.get(min(enums), {}) if len(enums) == 1 else {}
    readable: dict[str, Value] = {}
    for text, cast in casts.items():
        if cast and known:
            readable[text] = known.get(int(cast[2]), f"{cast[1]}({cast[2]})")
        else:
            readable[text] = int(cast[2]) if cast else _cell(text)
    cells = [readable[text] for text in written]
    column, held = roles.declare_column(name, cells, roles.GEMM, header)
    if isinstance(default := roles.GEMM.defaults.get(name), int) and default in known:
        column = column._replace(default=known[default])
    return column, held


def _table(
    array: Array,
    header: str,
    declared: Sequence[tuple[Column, Sequence[Value]]],
    row_facts: Iterable[dict[str, str]],
) -> Listing:
    rows = []
    for at, (row, facts) in enumerate(zip(array.rows, row_facts, strict=True)):
        where = f"{header}:{row.line}"
        sha256, cubin = facts.get("sha256", "0"), facts.get("cubin", "0")
        rows.append(
            ListedRow(
                where,
                _target(facts["sm"], where),
                {column.name: cells[at] for column, cells in declared},
                _string(facts["func_name"], where),
                "" if cubin in _NULL else cubin,
                "" if sha256 in (*_NULL, '""') else parse_digest(_string(sha256, where), where),
                _count(facts.get("threads_per_cta", "0"), where),
                _count(facts.get("shared_mem_bytes", "0"), where),
            )
        )
    return Listing(_family_name(array.name), [column for column, _ in declared], rows)


def _by_name(names: Sequence[str], rows: Sequence[Braces]) -> dict[str, list[str]]:
    columns = zip(*(row.values for row in rows), strict=True)
    return {
        name: [cell if isinstance(cell, str) else _flat(cell) for cell in cells]
        for name, cells in zip(names, columns, strict=True)
    }


def _flat(value: str | Braces) -> str:
    return value if isinstance(value, str) else ",".join(map(_flat, value.values))


def _cell(text: str) -> Value:
    bare = "".join(text.split()).rpartition("::")[2].removeprefix("DATA_TYPE_")
    if re.fullmatch(r"[0-9]+[uUlL]+", bare):
        bare = bare.rstrip("uUlL")
    return roles.parse_cell(bare.strip('"'))


def _string(text: str, where: str) -> str:
    if not re.fullmatch(r'("[\w$.]++"\s*+)++', text, re.ASCII):
        raise InputError(f"{where}: {text[:80]} should be a name or a hash in quotes")
    return "".join(text.replace('"', " ").split())


def _count(text: str, where: str) -> int:
    number = _cell(text)
    try:
        if isinstance(number, str):
            number = expression.evaluate(expression.parse(text), {})
    except (InputError, RequestError, KeyError):
        number = -1
    if number not in range(1 << 31):
        raise InputError(f"{where}: {text[:80]} is not a count of threads or bytes")
    return int(number)


def _target(text: str, where: str) -> str:
    """`kSM_100` is for that very chip, as sm_100a is; a binary that we read may say otherwise."""
    found = re.fullmatch(r"(?:\w++::)*+(?:k?sm_?)?([1-9][0-9]{1,2})([af]?)", text.lower())
    if found is None:
        raise InputError(f"{where}: {text[:80]} is not an architecture")
    number = int(found[1])
    return f"sm_{number}{found[2] or ('a' if 90 <= number < 120 else '')}"


def _family_name(array: str) -> str:
    name = re.sub(r"^s(?=[A-Z])|[Tt]llmGen|KernelMetaInfos?|List$", "", array)
    return re.sub(r"^mha", "fmha", roles.column_name(name)) or "kernels"


def _enum_names(tree: Tree, headers: Iterable[str]) -> EnumNames:
    found: dict[str, list[dict[int, str]]] = {}
    for path in headers:
        code, _ = preprocess(tree.text(path), tree.where(path))
        for enum, body in _ENUM.findall(code):
            found.setdefault(enum, []).append(_dtypes(body) or _enumerators(body))
    # Two namespaces may give one name to different enums; those keep their numbers.
    return {
        enum: all_[0] if all_.count(all_[0]) == len(all_) else {} for enum, all_ in found.items()
    }


def _common_dtypes(used: Iterable[int]) -> dict[int, str]:
    """None are known if fp32 has another id than today, since the others have then moved too."""
    moved = any(number >> 8 == _FP32 >> 8 and number != _FP32 for number in used)
    return {} if moved else _COMMON_DTYPES


def _dtypes(body: str) -> dict[int, str]:
    names: dict[int, str] = {}
    for name, arguments in _ENCODED_DTYPE.findall(body):
        traits = re.findall(r"\b[0-9]{1,3}(?=u?\b)", arguments)
        if len(traits) == len(_DTYPE_SHIFTS):
            number = sum(int(t) << shift for t, shift in zip(traits, _DTYPE_SHIFTS, strict=True))
            names[number] = dtype_name(name)
    return names


def _enumerators(body: str) -> dict[int, str]:
    """None are known if one is computed, since those after it would be miscounted."""
    names: dict[int, str] = {}
    number = -1
    for written in filter(None, map(str.strip, body.split(","))):
        enumerator = _ENUMERATOR.fullmatch(written)
        if enumerator is None:
            return {}
        number = int(enumerator[2]) if enumerator[2] else number + 1
        names.setdefault(number, roles.column_name(enumerator[1]))
    return names
