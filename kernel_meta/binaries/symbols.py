"""Finds a kernel by its name as C++ writes it."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable


def demangle(symbol: str) -> str:
    """Gives the symbol itself if it is no C++ name."""
    if not symbol.startswith("_Z"):
        return symbol
    function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    text = ctypes.c_char_p(function(symbol.encode(), None, None, None))
    signature = (text.value or b"").decode(errors="replace")
    ctypes.CDLL(None).free(text)
    return signature or symbol


def symbols_named(name: str, symbols: Iterable[str]) -> list[str]:
    """The name is `ns::kernel<float, 128>`, with its parameter types if it is overloaded."""
    wanted = _plain(name)
    return sorted(
        symbol
        for symbol in symbols
        if (found := _plain(demangle(symbol))) == wanted or found.startswith(f"{wanted}(")
    )


def _plain(name: str) -> str:
    """Drops the return type, spaces and the suffixes of numbers."""
    name = name.strip().removeprefix("void ").removeprefix("::")
    name = name.replace("(anonymous namespace)::", "")
    return re.sub(r"\b(\d+)[uUlL]+\b", r"\1", name).replace(" ", "")
