"""Builders turn one kernel of one variant into a binary. A key of `build` names each."""

from __future__ import annotations

import importlib

from artifact_loader.build.builders.base import Builder

_BUILDERS = {
    "cuda": ("nvrtc", "NvrtcBuilder"),
    "file": ("prebuilt", "PrebuiltBuilder"),
    "triton": ("triton", "TritonBuilder"),
}
BUILDER_KEYS = tuple(_BUILDERS)


def make_builder(key: str) -> Builder:
    """Imported on use, since each brings in a compiler."""
    module, name = _BUILDERS[key]
    builder: Builder = getattr(importlib.import_module(f"{__name__}.{module}"), name)()
    return builder
