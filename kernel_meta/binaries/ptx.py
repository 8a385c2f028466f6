"""The entries of a PTX module. Registers and static shared memory are settled only by the JIT."""

from __future__ import annotations

import math
import re
from collections import defaultdict

from kernel_meta.arch import Target
from kernel_meta.binaries.image import Image, Member, Traits, describe_undefined, nvidia_compiler
from kernel_meta.errors import BinaryError
from kernel_meta.model import Kernel

_STRING_OR_COMMENT = r'"[^"\n]*"?|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)'
_HEADER = r"\s*\.version\s+(\d\d?)\.(\d)\s+\.target\s+sm_(\d{2,3})([af]?)\b"
_ENTRY = r"\s*([\w$%]+)\s*+(?:\(([^)]*)\))?([^{]*)\{"
_EXTERN = r"\.extern\s+\.(func|global|const|shared)\b([^;{]*+);?"
_PROTOTYPE = r"\.entry\b[^;{.]*+(?:\.(?!entry\b)[^;{.]*+)*+;"
_NAME = r"(?<![\w$%.])[A-Za-z_$][\w$]*+"
_COMMENT_BYTES = 1024
_PARAM = r"\.[bsuf](8|16|32|64|128)\b"


def read_ptx(data: bytes) -> Image:
    text = re.sub(_STRING_OR_COMMENT, " ", data.decode(errors="replace"))
    header = re.match(_HEADER, text)
    if header is None:
        raise BinaryError(
            f"it is not a cubin, fatbin, PTX or AMD code object; it starts with {data[:16]!r}"
        )
    if text.count("{") != text.count("}"):
        raise BinaryError("it is truncated: its braces do not balance")
    externs = {_declared(rest): space for space, rest in re.findall(_EXTERN, text)}
    _, *parts = re.split(r"\.(entry|func)\b", re.sub(f"{_EXTERN}|{_PROTOTYPE}", "", text))
    bodies = list(zip(parts[::2], parts[1::2], strict=True))
    users = defaultdict(list)
    for _, body in bodies:
        function = _declared(body)
        for name in set(re.findall(_NAME, body)):
            users[name].append(function)
    dynamic, unseen = set[str](), [name for name, space in externs.items() if space == "shared"]
    while unseen:
        callers = set(users[unseen.pop()]) - dynamic
        dynamic |= callers
        unseen += callers
    read = [_read_kernel(body, dynamic) for kind, body in bodies if kind == "entry"]
    return Image(
        Target(f"sm_{header[3]}", header[4], ptx=True),
        {kernel.symbol: kernel for kernel, _ in read},
        {kernel.symbol: traits for kernel, traits in read},
        _first_driver(int(header[1]), int(header[2])),
        nvidia_compiler(data[:_COMMENT_BYTES]),
        describe_undefined(n for n, space in externs.items() if space != "shared" and users[n]),
    )


def _declared(text: str) -> str:
    """Gives the name that a declaration introduces, which follows a function's results."""
    name = re.search(_NAME, re.sub(r"\A\s*+(?:\.attribute\s*\([^)]*\)\s*)?\([^)]*\)", "", text))
    return name[0] if name else ""


def _read_kernel(text: str, dynamic: set[str]) -> tuple[Kernel, Traits]:
    entry = re.match(_ENTRY, text, re.ASCII) if "{" in text else None
    if entry is None:
        raise BinaryError(f"it is truncated or damaged at `.entry{text[:60]}`")
    symbol, params, directives = entry.groups("")
    block = _dims(directives, "reqntid") or _dims(directives, "maxntid")
    cluster = _dims(directives, "reqnctapercluster")
    declarations = [param for param in params.split(",") if param.strip()]
    kernel = Kernel(
        symbol,
        sha256="",
        kind="ptx",
        params=tuple(map(_param_bytes, declarations)),
        threads=math.prod(block or [0]),
        cluster=(*cluster, 1, 1)[:3] if cluster else (),
    )
    members = list(map(_members, declarations))
    return kernel, Traits(_dims(directives, "reqntid"), symbol in dynamic, members)


def _members(declaration: str) -> list[Member]:
    """A struct is declared as bytes, and a pointer often as an integer."""
    typed = re.search(r"\.([suf])(8|16|32|64)\b", declaration)
    if typed is None or "[" in declaration:
        return []
    size = int(typed[2]) // 8
    if ".ptr" in declaration:
        return [Member(0, size, "pointer")]
    return [Member(0, size, "float" if typed[1] == "f" else "integer")]


def _param_bytes(declaration: str) -> int:
    bits = re.search(_PARAM, declaration)
    if bits is None:
        raise BinaryError(f"the size of `{declaration.strip()[:60]}` is not known")
    length = re.search(r"\[\s*(\d{1,9})\s*\]", declaration)
    return int(bits[1]) // 8 * (int(length[1]) if length else 1)


def _dims(directives: str, name: str) -> list[int]:
    found = re.search(rf"\.{name}\s([\d\s,]+)", directives)
    return [int(size) for size in re.findall(r"\d{1,9}", found[1])[:3]] if found else []


def _first_driver(major: int, minor: int) -> int:
    """PTX 7.0 came with CUDA 11.0 and they rise together, but CUDA 12.6 brought no new PTX."""
    return (major + 4) * 1000 + (minor + (major == 8 and minor >= 6)) * 10
