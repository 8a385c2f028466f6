"""Kernel parameters: pointers, numbers, tensor maps and structs of these, and their sizes."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from kernel_meta import limits
from kernel_meta.errors import InputError, suggestion
from kernel_meta.launch.scope import Scope, Written, check_alignment
from kernel_meta.model import Json
from kernel_meta.userfiles import parse_record, parse_value

INTEGER_BYTES = {"bool": 1} | {f"{s}{bits}": bits // 8 for s in "iu" for bits in (8, 16, 32, 64)}
REAL_BYTES = {"f32": 4, "f64": 8}
FIELD_BYTES = {"pointer": 8, "tensor_map": 128, **INTEGER_BYTES, **REAL_BYTES}
# CUDA 13's cuda.h aligns a tensor map to 128. Tables mean 64 wherever they give no offset.
_MAP_ALIGNMENT, _STORED_MAP_ALIGNMENT = 128, 64
_TENSOR_MAP_RANK = 5


# In these records, `value` stands for the key that names the kind, as in `{ i32 = "rows" }`.
class Integer(NamedTuple):
    value: Written
    multiple_of: int = 1
    at: int | None = None


class Real(NamedTuple):
    value: float | str
    at: int | None = None


class Pointer(NamedTuple):
    value: str
    offset: Written = 0
    align: int = 1
    at: int | None = None


class TensorMap(NamedTuple):
    value: str
    box: list[Written]
    shape: list[Written] | None = None
    strides: list[Written] | None = None
    itemsize: Written | None = None
    swizzle: Written = 0
    l2_promotion: Written = 128
    fill: Literal["zero", "nan"] = "zero"
    at: int | None = None


class _Struct(NamedTuple):
    value: list[Any]
    size: int | None = None
    at: int | None = None


_RECORDS: dict[str, Any] = {"pointer": Pointer, "tensor_map": TensorMap, "struct": _Struct}
_RECORDS |= dict.fromkeys(INTEGER_BYTES, Integer) | dict.fromkeys(REAL_BYTES, Real)


class Field(NamedTuple):
    offset: int
    kind: str
    param: Integer | Real | Pointer | TensorMap


class Param(NamedTuple):
    size: int
    alignment: int
    at: int | None
    fields: list[Field]
    """These are all but its structs, with offsets from the start of the parameter."""


def expand(param: Any) -> Any:
    """A bare name is short for a pointer."""
    return {"pointer": param} if isinstance(param, str) else param


def kind_of(param: Json, where: str = "a parameter") -> str:
    kinds = [key for key in param if key in _RECORDS]
    if len(kinds) != 1:
        raise InputError(
            f"{where} needs exactly one of the keys {', '.join(FIELD_BYTES)} and struct"
        )
    return kinds[0]


def integer_bounds(kind: str) -> tuple[int, int]:
    bits = 1 if kind == "bool" else 8 * INTEGER_BYTES[kind]
    least = -(1 << bits - 1) if kind.startswith("i") else 0
    return least, min(least + (1 << bits), 1 << 63) - 1


def read_param(
    written: Any,
    where: str = "a parameter",
    depth: int = 0,
    map_alignment: int = _STORED_MAP_ALIGNMENT,
) -> Param:
    """A struct's fields follow C's rules unless they say where they are."""
    table = dict(parse_value(dict, expand(written), where))
    kind = kind_of(table, where)
    if "value" in table:
        raise InputError(f"{where} has an unknown key 'value'")
    table["value"] = table.pop(kind)
    record = parse_record(_RECORDS[kind], table, where, ".")
    for key in table.keys() & {"at", "size", "multiple_of"}:
        if not (key != "at") <= table[key] < 1 << 31:
            raise InputError(f"{where}.{key} is out of range: {table[key]}")
    if kind != "struct":
        alignment = min(FIELD_BYTES[kind], map_alignment)
        return Param(FIELD_BYTES[kind], alignment, record.at, [Field(0, kind, record)])
    if depth >= limits.STRUCT_DEPTH:
        raise InputError(f"{where} nests over the limit of {limits.STRUCT_DEPTH}")
    end, alignment = 0, 1
    fields: list[Field] = []
    for at, member in enumerate(record.value):
        place = f"{where}.struct[{at}]"
        inner = read_param(member, place, depth + 1, map_alignment)
        start = _round_up(end, inner.alignment) if inner.at is None else inner.at
        if start < end:
            raise InputError(f"{place} is at {start}, but the field before ends at {end}")
        fields += [field._replace(offset=start + field.offset) for field in inner.fields]
        end, alignment = start + inner.size, max(alignment, inner.alignment)
        if end > limits.PARAMETER_BYTES:
            break
    size = record.size or _round_up(end, alignment)
    if not max(end, 1) <= size <= limits.PARAMETER_BYTES:
        raise InputError(
            f"{where} has size {size}; its fields end at {end} and the limit is "
            f"{limits.PARAMETER_BYTES}"
        )
    return Param(size, alignment, record.at, fields)


def as_stored(written: Any, where: str) -> Any:
    """An author's parameter, with its offsets spelt out if a table would imply others."""
    meant, implied = read_param(written, where, map_alignment=_MAP_ALIGNMENT), read_param(written)
    if (meant.size, meant.fields) == (implied.size, implied.fields):
        return written
    fields = []
    for offset, kind, param in meant.fields:
        stated = {key: value for key, value in param._asdict().items() if value is not None}
        fields.append({kind: stated.pop("value"), **stated, "at": offset})
    return {"struct": fields, "size": meant.size}


def read_params(written: list[Any], scope: Scope, where: str) -> list[Param]:
    params, total = [], 0
    for at, one in enumerate(written):
        params.append(param := read_param(one, f"{where}[{at}]"))
        if param.at is not None:
            raise InputError(f"{where}: only a struct's fields can have 'at'")
        if (total := total + param.size) > limits.PARAMETER_BYTES:
            raise InputError(f"{where} take {total} bytes; the limit is {limits.PARAMETER_BYTES}")
        for field in param.fields:
            inside = f" at byte {field.offset}" if len(param.fields) > 1 else ""
            _check_field(field.param, scope, f"{where}[{at}]{inside}")
    return params


def _check_field(field: Integer | Real | Pointer | TensorMap, scope: Scope, where: str) -> None:
    if isinstance(field, Integer):
        scope.integer(field.value, where)
    elif isinstance(field, Real):
        scope.real(field.value, where)
    else:
        known = [*scope.ranks, *sorted(scope.workspaces), *["null"] * isinstance(field, Pointer)]
        if (name := field.value) not in known:
            hint = suggestion(name, known) or f'; write a number as {{ i32 = "{name}" }}'
            raise InputError(f"{where}: {name!r} is not a tensor or a workspace{hint}")
        if isinstance(field, TensorMap):
            _check_tensor_map(field, scope, where)
        else:
            scope.integer(field.offset, f"{where}.offset")
            check_alignment(field.align, f"{where}.align")


def _check_tensor_map(field: TensorMap, scope: Scope, where: str) -> None:
    if field.value in scope.workspaces and None in (field.shape, field.itemsize):
        raise InputError(f"{where} maps a workspace, so it needs shape and itemsize")
    if field.shape is None and (field.strides, field.itemsize) != (None, None):
        raise InputError(f"{where} needs shape beside strides or itemsize")
    rank = scope.ranks[field.value] if field.shape is None else len(field.shape)
    for key in ("shape", "strides", "box"):
        if (sizes := getattr(field, key)) is not None:
            scope.integers(sizes, f"{where}.{key}", _TENSOR_MAP_RANK)
            if len(sizes) != rank:
                raise InputError(f"{where}.{key} has {len(sizes)} items for {rank} dimensions")
    for key in ("itemsize", "swizzle", "l2_promotion"):
        if (value := getattr(field, key)) is not None:
            scope.integer(value, f"{where}.{key}")


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
