"""The half of the Triton builder that runs in a child process, beside Triton itself.

Triton sees only copies of the sources and emits no line information, so the folder that a family
lives in cannot reach a binary.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from artifact_loader.build.triton_signature import TEXT_DTYPES, TRITON_TYPES, Dtype
from artifact_loader.extras import needing
from artifact_loader.store.verify import sha256_of
from kernel_meta.errors import BuildError
from kernel_meta.model import Json

_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
# These are prefixes of the variables that triton.knobs and its passes read.
_COMPILER_VARIABLES = (
    *("TRITON_", "MLIR_", "LLVM_", "PTXAS_", "NVPTX_", "AMDGCN_", "OPTIMIZE_EPILOGUE"),
    *("DISABLE_LLVM_OPT", "DISABLE_PTXAS_OPT", "DISABLE_MMA_", "USE_IR_LOC", "STORE_TMEM_"),
    *("ALLOW_LHS_TMEM_", "DISABLE_FAST_REDUCTION"),
)


def fingerprint(request: Json) -> object:
    """Triton's first IR holds every constant that the sources worked out, from wherever."""
    triton = _triton()
    with _source(request) as (source, target):
        backend = triton.compiler.make_backend(target)
        options = backend.parse_options(dict(request["options"]))
        ir = triton._C.libtriton.ir
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        tools = backend.get_codegen_implementation(options), backend.get_module_map()
        text = source.make_ir(target, options, *tools, context).str_nodebug()
        # A source may set Triton's variables itself.
        variables = sorted(v for v in os.environ.items() if v[0].startswith(_COMPILER_VARIABLES))
    return [_toolchain(), sha256_of(text.encode()), target, request["options"], variables]


def compile_kernel(request: Json) -> tuple[bytes, Json]:
    triton = _triton()
    with (
        _source(request) as (source, target),
        tempfile.TemporaryDirectory() as triton.knobs.cache.dir,
    ):
        kernel = triton.compile(source, target, dict(request["options"]))
        facts = json.loads(json.dumps(kernel.metadata._asdict(), default=str))
        return kernel.kernel, facts


@contextlib.contextmanager
def imported(texts: Mapping[str, str], module: str) -> Iterator[Any]:
    """Gives a module made from these texts, and leaves no trace on later imports."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, f"{name}.py").write_text(text, encoding="utf-8")
        hidden = {name: sys.modules.pop(name) for name in texts.keys() & sys.modules.keys()}
        sys.path.insert(0, folder)
        try:
            yield importlib.import_module(module)
        finally:
            sys.path.remove(folder)
            for name in texts:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)


def constant(value: Any) -> Any:
    """Gives a constant of a signature as the kernel receives it."""
    import triton.language as tl

    return _named_dtypes(tl)[value.triton_name] if isinstance(value, Dtype) else value


@functools.cache
def _named_dtypes(tl: Any) -> dict[str, Any]:
    """Also lets a dtype equal our name for it, or `dtype == "e4m3"` would be false in silence."""
    dtypes = {name: tl.str_to_ty(name, None) for name in TRITON_TYPES.values()}
    equals = tl.dtype.__eq__

    def equals_dtype_or_name(self: Any, other: Any) -> Any:
        name = getattr(other, "value", other)
        is_name = isinstance(name, str) and name in TRITON_TYPES.keys() - TEXT_DTYPES
        return equals(self, dtypes[TRITON_TYPES[name]] if is_name else other)

    tl.dtype.__eq__ = equals_dtype_or_name
    return dtypes


@functools.cache
def _triton() -> Any:
    for name in [name for name in os.environ if name.startswith(_COMPILER_VARIABLES)]:
        del os.environ[name]
    os.environ.update(TRITON_DISABLE_LINE_INFO="1", TRITON_STORE_BINARY_ONLY="1")
    with needing("triton", "this family"):
        import triton
    if not triton.__version__.startswith(_RELEASES):
        raise BuildError(
            f"Triton {triton.__version__} may pass parameters in a way that this release does not "
            "know; install artifact-loader with its `triton` extra"
        )
    return triton


@functools.cache
def _toolchain() -> str:
    """Triton's own key covers its code, but not the assemblers and libraries that it comes with."""
    from triton.runtime.cache import triton_key

    backends = Path(_triton().__file__).with_name("backends")
    files = sorted([*backends.glob("*/bin/ptxas*"), *backends.glob("*/lib/*.bc")])
    hashes = [triton_key(), *(sha256_of(path.read_bytes()) for path in files)]
    return sha256_of(repr(hashes).encode())


@contextlib.contextmanager
def _source(request: Json) -> Iterator[tuple[Any, Any]]:
    """Gives the kernel and its target in Triton's terms, and undoes what its module sets."""
    triton, environment = _triton(), dict(os.environ)
    # ptxas picks the registers of tcgen05 operands in an order that varies from run to run.
    os.environ["DISABLE_MMA_V5"] = "0" if request["tcgen05"] else "1"
    with imported(request["texts"], request["module"]) as module:
        function = getattr(module, request["function"])
        while not isinstance(function, triton.JITFunction):
            if not hasattr(function, "fn"):
                raise TypeError(f"{request['function']} is not decorated with triton.jit")
            function = function.fn  # It is under an autotuner or heuristics.
        defaults = {(p.num,): p.default for p in function.params if p.is_constexpr}
        source = triton.compiler.ASTSource(
            function,
            dict(request["types"]),
            defaults | {place: constant(value) for place, value in request["constants"]},
            {place: [["tt.divisibility", step]] for place, step in request["divisors"] if step > 1},
        )
        yield source, triton.backends.compiler.GPUTarget(*request["target"])
    os.environ.clear()
    os.environ.update(environment)
