"""TensorRT-LLM's kernel folders: a header with a table, and each cubin packed for embedding."""

from __future__ import annotations

import functools
import io
import posixpath
import re
import tarfile
from array import array
from collections.abc import Iterator

import zstandard

from kernel_meta import limits
from kernel_meta.binaries import describe_impostor
from kernel_meta.errors import BinaryError, InputError
from kernel_meta.importers.cpp_tables import read_cpp_tables, source_of
from kernel_meta.importers.drafting import ListedFile, Listing, Note
from kernel_meta.importers.trees import Tree

FORMAT = "tensorrt-llm"
XQA_HEADER = "xqa_kernel_cubin.h"

_HEADERS = ("kernelmetainfo.h", "fmha_cubin.h", XQA_HEADER)
_PACKED = re.compile(r"(.+?)(?:[._]cu)?[._]cubin(?:\.tar\.zst|\.cpp)?")
_EMBEDDED = re.compile(r"(?:cubin_)?(.+?)(?:_cu)?(?:_cubin)?", re.DOTALL)
_C_ARRAY = re.compile(rb"\]\s*+=\s*+\{((?:\s*+0x[0-9a-fA-F]{2}\s*+,?)++)\s*+\}")
_WORD_ARRAY = re.compile(
    rb"\]\s*+=\s*+\{((?:\s*+0x[0-9a-fA-F]{16}ULL\s*+,?)++)\s*+\}[^=]*+=\s*+([0-9]{1,9})"
)


def find_headers(tree: Tree) -> list[str]:
    return sorted(path for path in tree.paths if posixpath.basename(path).lower() in _HEADERS)


def list_families(tree: Tree, note: Note) -> list[Listing]:
    listings: list[Listing] = []
    for header in find_headers(tree):
        rows = source_of(header)
        if rows in tree and (impostor := describe_impostor(tree.read(rows))):
            note(f"{tree.where(header)} is skipped: its rows are in {rows}, which is {impostor}")
        else:
            listings += list_header(tree, header)
    return listings


def list_header(tree: Tree, header: str) -> Iterator[Listing]:
    folder = posixpath.join(posixpath.dirname(header), "")
    # Of two forms of one cubin, the archive is the one that git tracks, and it sorts last.
    files = {
        f"{packed[1]}.cubin": ListedFile(tree.where(path), functools.partial(_unpack, tree, path))
        for path in sorted(set(tree.paths) - {source_of(header)})
        if path.startswith(folder) and (packed := _PACKED.fullmatch(posixpath.basename(path)))
    }
    tables = [
        table._replace(rows=[row._replace(path=_cubin_name(row.path)) for row in table.rows])
        for table in read_cpp_tables(tree, header, tree)
    ]
    unused = files.keys() - {row.path for table in tables for row in table.rows}
    for table in tables:
        names = {row.path for row in table.rows if row.path} | unused
        listed = {name: files.get(name) or ListedFile(tree.where(name), None) for name in names}
        yield table._replace(files=listed, about={"format": FORMAT})
        unused = set()


def _cubin_name(embedded_symbol: str) -> str:
    """The name is empty for a kernel that TensorRT-LLM compiles from source."""
    stem = _EMBEDDED.fullmatch(embedded_symbol)
    return f"{stem[1]}.cubin" if stem else ""


def _unpack(tree: Tree, path: str) -> bytes:
    data, where = tree.read(path, limits.PACKED_CUBIN_BYTES), tree.where(path)
    if impostor := describe_impostor(data):
        hint = "; run `git lfs pull`, or import with --table-only" if "LFS" in impostor else ""
        raise BinaryError(f"{where} is {impostor}{hint}")
    if path.endswith(".tar.zst"):
        return _from_archive(data, where)
    return _from_c_array(data, where) if path.endswith(".cpp") else data


def _from_archive(data: bytes, where: str) -> bytes:
    try:
        reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
        archive = reader.read(limits.PACKED_CUBIN_BYTES + 1)
        if len(archive) > (limit := limits.PACKED_CUBIN_BYTES):
            raise InputError(f"{where} unpacks to over the limit of {limit} bytes")
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
            cubins = [member for member in tar if member.name.endswith(".cubin")]
            if len(cubins) != 1 or cubins[0].issparse() or not cubins[0].isfile():
                raise BinaryError(f"{where} must hold exactly one cubin, as a plain file")
            return tar.extractfile(cubins[0]).read()  # type: ignore[union-attr]
    except (zstandard.ZstdError, tarfile.TarError, ValueError, OverflowError) as error:
        raise BinaryError(f"{where} is not a whole .tar.zst archive: {error}") from None


def _from_c_array(source: bytes, where: str) -> bytes:
    if words := _WORD_ARRAY.search(source):  # XQA's are 64 bits wide, and the length follows them.
        packed = array("Q", bytes.fromhex(re.sub(rb"0x|ULL|,", b"", words[1]).decode()))
        packed.byteswap()
        if 0 <= 8 * len(packed) - int(words[2]) < 8:
            return packed.tobytes()[: int(words[2])]
    found = _C_ARRAY.search(source)
    if found is None:
        raise BinaryError(f"{where} should hold a whole array of bytes or words, in hexadecimal")
    return bytes.fromhex(found[1].replace(b"0x", b"").replace(b",", b"").decode())
