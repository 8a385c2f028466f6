"""Turns what Triton is about to compile into a recipe and assumptions, and back again."""

from __future__ import annotations

import dataclasses
import functools
import glob
import os
from collections.abc import Collection
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import make_backend

from artifact_loader.triton.recipes import Unsupported, Wanted, digest, target_of
from artifact_loader.triton.sources import Rebuilt, Source
from kernel_meta.model import Json

# Triton fills these in from the target, and a recipe must suit every target.
_TARGET_OPTIONS = (
    "arch",
    "supported_fp8_dtypes",
    "deprecated_fp8_dot_operand_dtypes",
    "max_num_imprecise_acc_default",
    "extern_libs",
)
# These two take their defaults from the environment, so the default does not say what was used.
_ALWAYS_STATED = ("num_warps", "enable_fp_fusion", "ptx_options")
_DIVISIBLE = [["tt.divisibility", 16]]


class Request(NamedTuple):
    wanted: Wanted
    key: str
    is_in_tritons_key: bool


@functools.cache
def triton_version() -> str:
    """A nightly build has its commit only in the name of its distribution."""
    site = glob.escape(os.path.dirname(triton.__path__[0]))
    builds = glob.glob(f"{site}/*triton-{triton.__version__}?*.dist-info")
    names = [name.removesuffix(".dist-info").rpartition("-")[2] for name in builds]
    return min(names, default=triton.__version__)


def read_request(src: Any, target: Any, options: Json, source: Source) -> Request:
    """`src` is Triton's `ASTSource`, and `source` describes its function."""
    function, values = src.fn, Source()
    constants, assumes = {}, []

    def read(place: tuple[int, ...], kind: Any) -> Any:
        if isinstance(kind, tuple):
            return _like(kind, [read((*place, at), item) for at, item in enumerate(kind)])
        path = ".".join([function.arg_names[place[0]], *map(str, place[1:])])
        if kind != "constexpr":
            if (attributes := src.attrs.get(place)) == _DIVISIBLE:
                assumes.append(f"{path}%16")
            elif attributes:
                raise Unsupported(f"{path} has the attributes {attributes}")
            return kind
        value = src.constants[place]
        if type(value) is int and value == 1 and not function.params[place[0]].is_constexpr:
            assumes.append(f"{path}=1")
            return "i32"
        constants[path] = values.constant(value)
        return kind

    signature = [
        [name, values.constant(read((at,), src.signature[name]))]
        for at, name in enumerate(function.arg_names)
    ]
    recipe = {
        "triton": triton_version(),
        "functions": source.functions,
        "signature": signature,
        "constants": constants,
        "options": {name: values.constant(v) for name, v in _stated(target, options).items()},
        "environment": get_cache_invalidating_env_vars(),
    }
    # A spawned worker runs the main script under another name.
    module = str(function.__module__).replace("__mp_main__", "__main__")
    arch = target_of(target.arch)
    wanted = Wanted(recipe, " ".join(assumes), arch, module, function.__qualname__)
    return Request(wanted, digest(recipe), source.is_in_tritons_key and values.is_in_tritons_key)


def make_source(recipe: Json, rebuilt: Rebuilt, assumes: Collection[str]) -> Any:
    """The inverse of `read_request`, for any assumptions."""
    function, constants, attributes = rebuilt.kernel, {}, {}

    def make(place: tuple[int, ...], path: str, kind: Any) -> Any:
        if isinstance(kind, tuple):
            items = [make((*place, at), f"{path}.{at}", item) for at, item in enumerate(kind)]
            return _like(kind, items)
        if f"{path}%16" in assumes:
            attributes[place] = _DIVISIBLE
        if kind != "constexpr" and f"{path}=1" not in assumes:
            return kind
        constants[place] = rebuilt.value(recipe["constants"].get(path, 1))
        return "constexpr"

    signature = {
        name: make((at,), name, rebuilt.value(kind))
        for at, (name, kind) in enumerate(recipe["signature"])
    }
    function.create_binder()  # It sets `ASTSource`, of which Gluon has its own.
    return function.ASTSource(function, signature, constants, attributes)


def _like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)


def _stated(target: Any, options: Json) -> Json:
    """The options that differ from what Triton would choose by itself."""
    knobs = triton.knobs
    for what, is_used in {
        "an override of its IR": options["ir_override"] or knobs.compilation.override,
        "instrumentation": options["instrumentation_mode"],
        "a hook on the compiler's stages": knobs.runtime.add_stages_inspection_hook,
        "another architecture than the GPU's": options["arch"] != f"sm{target.arch}",
        "a library other than Triton's libdevice": knobs.nvidia.libdevice_path
        or options["extern_libs"] != _usual_options(target)["extern_libs"],
    }.items():
        if is_used:
            raise Unsupported(f"it is built with {what}")
    usual = _usual_options(target)
    return {name: value for name, value in options.items() if value != usual.get(name)}


@functools.cache
def _usual_options(target: Any) -> Json:
    parsed = make_backend(target).parse_options({"enable_fp_fusion": True})
    return {
        field.name: getattr(parsed, field.name) if field.name in _TARGET_OPTIONS else field.default
        for field in dataclasses.fields(parsed)
        if field.name not in _ALWAYS_STATED
    }
