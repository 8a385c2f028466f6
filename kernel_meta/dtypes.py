"""Element types, under one name each however a user or a framework spells them."""

from __future__ import annotations

_OTHER_SPELLINGS = {
    "fp16": ("float16", "half", "f16"),
    "bf16": ("bfloat16",),
    "fp32": ("float32", "float", "f32"),
    "fp64": ("float64", "double", "f64"),
    "e4m3": ("float8_e4m3fn", "fp8_e4m3", "e4m3fn"),
    "e5m2": ("float8_e5m2", "fp8_e5m2"),
    "e8m0": ("float8_e8m0fnu", "ue8m0"),
    "e2m1": ("float4_e2m1fn_x2", "float4_e2m1fn", "fp4_e2m1"),
    "int8": ("i8",),
    "int16": ("i16",),
    "int32": ("i32",),
    "int64": ("i64",),
    "uint8": ("u8",),
    "uint16": ("u16",),
    "uint32": ("u32",),
    "uint64": ("u64",),
    "bool": (),
}
DTYPES = tuple(_OTHER_SPELLINGS)
ITEM_BYTES = {
    **dict.fromkeys((*DTYPES, "float8_e4m3fnuz", "float8_e5m2fnuz"), 1),
    **{name: bits // 8 for bits in (16, 32, 64) for name in DTYPES if name.endswith(str(bits))},
}
"""The size of an element, for each dtype that a tensor may have."""
_NAMES = {other: name for name, others in _OTHER_SPELLINGS.items() for other in others}


def dtype_name(dtype: object) -> str:
    """Our name for a string or a torch, NumPy or CuPy dtype. An unknown one is only lowered."""
    spelling = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    spelling = spelling.strip().lower().removeprefix("torch.")
    return _NAMES.get(spelling, spelling)
