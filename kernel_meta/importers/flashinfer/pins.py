"""FlashInfer's chain of trust: `artifacts.py` pins each folder's `checksums.txt`.

Its Python files are parsed and never run.
"""

from __future__ import annotations

import ast
import codecs
import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernel_meta import limits
from kernel_meta.errors import InputError
from kernel_meta.importers.drafting import check_hash
from kernel_meta.importers.provenance import package_of
from kernel_meta.importers.trees import (
    FolderTree,
    check_limit,
    decode_text,
    open_tree,
    relative_path,
)
from kernel_meta.names import parse_digest

CHECKSUMS = "checksums.txt"

_FAMILIES = {"fmha": "fmha", "gemm": "gemm", "bmm": "batched_gemm", "deepgemm": "deep_gemm"}
_DEFAULT_REPOSITORY = rb'"FLASHINFER_CUBINS_REPOSITORY",\s*"(https?://[!#-~]+)"'
_NESTED_SUFFIX = "_CHECKSUMS"


class Literal(NamedTuple):
    """`source[start:end]` is this string's bytes, quotes included."""

    value: str
    line: int
    start: int
    end: int


class Pin(NamedTuple):
    """A pin names one folder of a FlashInfer store, and the sha256 of its `checksums.txt`."""

    name: str
    """The folders of one nested pin share a name, such as `DSL_FMHA`, and a path literal."""
    family: str
    folder: str
    """It is the path literal and then the keys of a nested pin, with no slash at its end."""
    sha256: str
    path_literal: Literal
    sha256_literal: Literal


class Pins(NamedTuple):
    folders: Sequence[Pin]
    kernel_map: str | None
    """The sha256 of deep-gemm's `kernel_map.json` is pinned in `deep_gemm.py`."""
    provenance: Mapping[str, str]
    """It names the FlashInfer package that has these pins, if they came as one."""
    repository: str
    """That release downloads from here by default, if it says."""

    def for_families(self, names: Collection[str]) -> Sequence[Pin]:
        """All are needed if some name is no pin's, as that of a folder's second table is."""
        exact = [pin for pin in self.folders if pin.family in names]
        return exact if names and len(exact) == len(set(names)) else self.folders


def load_pins(flashinfer: str | os.PathLike[str]) -> Pins:
    """Reads an `artifacts.py` and the files beside it, or those of a wheel or folder."""
    path, main = Path(flashinfer), "artifacts.py"
    if is_package := path.is_dir() or path.suffix == ".whl":
        tree = open_tree(path)
        folder = "flashinfer/" * (f"flashinfer/{main}" in tree)
        if folder + main not in tree:
            raise InputError(f"{path} has no flashinfer/{main}; name flashinfer-python")
    else:
        tree, folder, main = FolderTree(path.resolve().parent), "", path.resolve().name

    def read(name: str) -> tuple[bytes, str]:
        wanted = name == main or folder + name in tree
        source = tree.read(folder + name, limits.PYTHON_SOURCE_BYTES) if wanted else b""
        return source, tree.where(folder + name)

    folders, kernel_map = read_pins(*read(main)), None
    source, where = read("deep_gemm.py")
    module = _Module(source or b"pass", where)
    if value := dict(module.attributes("KernelMap")).get("KERNEL_MAP_HASH"):
        kernel_map = parse_digest(module.literal(value).value, where)
    default = re.search(_DEFAULT_REPOSITORY, read("jit/cubin_loader.py")[0])
    package = package_of(tree) if is_package else None
    provenance = package.provenance if package else {}
    return Pins(folders, kernel_map, provenance, default[1].decode() if default else "")


def read_pins(source: bytes, where: str) -> list[Pin]:
    module = _Module(source, where)
    paths = dict(module.attributes("ArtifactPath"))
    pins = []
    for attribute, value in module.attributes("CheckSumHash"):
        name = attribute.removesuffix(_NESTED_SUFFIX)
        if not attribute.isupper():  # `map_checksums` is computed from the others.
            continue
        if name not in paths:
            raise InputError(f"{where}:{value.lineno}: ArtifactPath has no {name} for this hash")
        path = module.literal(paths[name])
        for keys, sha256 in module.leaves(value):
            written = "/".join([path.value.strip().rstrip("/"), *keys])
            folder = relative_path(written, f"{where}:{path.line}")
            digest = parse_digest(sha256.value, f"{where}:{sha256.line}")
            pins.append(Pin(name, _family(name, folder), folder, digest, path, sha256))
    if not pins:
        raise InputError(f"{where} has no pins: expected the classes ArtifactPath and CheckSumHash")
    return pins


class Checksums(NamedTuple):
    hashes: Mapping[str, str]
    """The key is the path below the folder."""
    data: bytes
    """We publish the pinned bytes, or else the list in the form that FlashInfer uses."""


def read_checksums(data: bytes, where: str, pin: str = "") -> Checksums:
    as_pinned = hashlib.sha256(data).hexdigest() == pin
    try:
        hashes = _parse_checksums(decode_text(data, where), where)
    except InputError:
        check_hash(data, pin, where)
        raise
    clean = "".join(f"{sha256}  {path}\n" for path, sha256 in hashes.items()).encode()
    if not as_pinned and hashlib.sha256(clean).hexdigest() != pin:
        check_hash(data, pin, where)
    return Checksums(hashes, data if as_pinned else clean)


def _parse_checksums(text: str, where: str) -> dict[str, str]:
    hashes: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        place, parts = f"{where}:{number}", line.strip().split(maxsplit=1)
        if not parts or parts[0].startswith("#"):
            continue
        if len(parts) == 1:
            raise InputError(f"{place}: expected a sha256 and a path, not {parts[0][:80]!r}")
        sha256 = parse_digest(parts[0], place)
        path = relative_path(re.sub(r"^\*", "", parts[1]), place)
        if hashes.setdefault(path, sha256) != sha256:
            raise InputError(f"{place}: {path} is listed twice, with different hashes")
    # `sha256sum * > checksums.txt` lists the half-written file itself.
    hashes.pop(CHECKSUMS, None)
    return hashes


def family_of_folder(folder: str) -> str:
    """The folder's own words: `<id>/gemm-91e0ba0-2710384` is `gemm`."""
    words = re.sub(r"^[0-9a-f]{40}/|(-[0-9a-f]{7,40})+(?=/|$)", "", folder)
    return re.sub(r"[^A-Za-z0-9]+", "_", words).strip("_") or "cubins"


def _family(name: str, folder: str) -> str:
    kind, underscore, variant = name.lower().removeprefix("trtllm_gen_").partition("_")
    return _FAMILIES[kind] + underscore + variant if kind in _FAMILIES else family_of_folder(folder)


class _Module:
    def __init__(self, source: bytes, where: str) -> None:
        check_limit(where, len(source), limits.PYTHON_SOURCE_BYTES, "bytes")
        try:
            self._body = ast.parse(decode_text(source, where)).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(f"{where} is not valid Python: {error}") from None
        self._where = where
        first = len(codecs.BOM_UTF8) * source.startswith(codecs.BOM_UTF8)
        lines = source[first:].splitlines(keepends=True)
        self._line_starts = list(itertools.accumulate(map(len, lines), initial=first))

    def attributes(self, class_name: str) -> Iterator[tuple[str, ast.expr]]:
        classes = [n for n in self._body if isinstance(n, ast.ClassDef) and n.name == class_name]
        assigned: dict[str, ast.expr] = {}
        for statement in classes[-1].body if classes else ():
            match statement:
                case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    assigned[name] = value
                case ast.Assign([ast.Name(name)], value):
                    assigned[name] = value
        yield from assigned.items()

    def leaves(self, node: ast.expr, *keys: str) -> Iterator[tuple[tuple[str, ...], Literal]]:
        if not isinstance(node, ast.Dict):
            yield keys, self.literal(node)
            return
        for key, value in zip(node.keys, node.values, strict=True):
            yield from self.leaves(value, *keys, self.literal(key or node).value)

    def literal(self, node: ast.expr) -> Literal:
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
            raise InputError(f"{self._where}:{node.lineno}: a pin must be a plain string")
        start = self._line_starts[node.lineno - 1] + node.col_offset
        end = self._line_starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
        return Literal(node.value, node.lineno, start, end)
