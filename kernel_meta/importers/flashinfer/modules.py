"""FlashInfer's compiled modules, which its jit-cache wheels and its cache keep as NAME/NAME.so."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

from kernel_meta.binaries import read_module
from kernel_meta.columns import Column
from kernel_meta.errors import InputError
from kernel_meta.importers.trees import Tree
from kernel_meta.model import Blob, Contents, Draft, Kernel, Row

FORMAT = "flashinfer-modules"
COLUMNS = tuple(Column(n, "str") for n in ("module", "flashinfer", "targets", "flags", "source"))
"""The last two are digests, and are empty for a module whose build was not seen."""

# A module with no GPU code suits every GPU that FlashInfer does.
_ANY_GPU = "compute_75"
_MODULE = re.compile(r"/([^/]+)/\1\.so$")
_VERSION_IN_CACHE = re.compile(r"/flashinfer/(\d[^/]*)/[^/]*/cached_ops/")


def find_modules(tree: Tree) -> list[str]:
    return sorted(path for path in tree if path.endswith(".so") and _MODULE.search(f"/{path}"))


def draft_modules(tree: Tree, name: str, provenance: Mapping[str, str]) -> Draft:
    rows: dict[object, Row] = {}
    paths, blobs = {}, []
    for path in find_modules(tree):
        in_cache = _VERSION_IN_CACHE.search(f"{tree.location.resolve()}/{path}")
        # A wheel's version ends in its CUDA release, as in 0.6.13+cu130.
        version = in_cache[1] if in_cache else provenance.get("version", "").partition("+")[0]
        if not version:
            raise InputError(
                f"{tree.location} does not say which FlashInfer its modules are of; "
                "give --flashinfer installed, or --provenance version=VERSION"
            )
        data = tree.read(path)
        values = {"module": path.split("/")[-2], "flashinfer": version}
        for row in module_rows(data, tree.where(path), values):
            if rows.setdefault(identity(row), row) is row:
                paths[row.sha256] = path
                blobs.append(Blob(row.sha256, len(data), row.arch))
    about = {"format": FORMAT, **({"provenance": provenance} if provenance else {})}
    contents = Contents(name, COLUMNS, list(rows.values()), blobs, about=about)
    return Draft(contents, lambda sha256: tree.read(paths[sha256]))


def module_rows(data: bytes, where: str, values: Mapping[str, str]) -> list[Row]:
    """Gives a row for each target. Those of the binary stand in if `values` states none."""
    module = read_module(data, where)
    stated = {"targets": " ".join(module.targets), "flags": "", "source": "", **values}
    kernel = Kernel(module.functions[0], hashlib.sha256(data).hexdigest(), kind="host")
    return [
        Row(target, stated, (kernel,), min_driver=module.min_driver, host=module.needs)
        for target in stated["targets"].split() or [_ANY_GPU]
    ]


def identity(row: Row) -> object:
    """No request can tell two rows apart that have the same."""
    return row.arch, row.host, *(row.values[column.name] for column in COLUMNS)
