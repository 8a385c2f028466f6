"""Tensors on which csrc/torch.hpp tries its way into torch's C++ before it relies on it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


def with_addresses() -> list[tuple[Any, int]]:
    """Gives each sample with the address of its C++ object."""
    with _samples() as samples:
        return [(tensor, tensor._cdata) for tensor in samples]


def agrees(ask: Callable[[Any], object], has_view: bool) -> bool:
    """`ask` bumps a tensor's version, and gives what the runner believes of it."""
    with _samples() as samples:
        for grad_enabled, tensor in ((mode, one) for mode in (True, False) for one in samples):
            layout = tensor.data_ptr(), len(tensor), tensor.stride(0), tensor.element_size()
            needs_gradient = grad_enabled and tensor.requires_grad
            version = None if tensor.is_inference() else tensor._version
            with torch.set_grad_enabled(grad_enabled):
                if ask(tensor) != (tensor.is_neg(), needs_gradient, layout if has_view else None):
                    return False
            if version is not None and tensor._version != version + 1:
                return False
    return True


@contextlib.contextmanager
def _samples() -> Iterator[list[Any]]:
    """The caller's modes must neither see these nor change them."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        plain = torch.empty(8, device="cpu")
        with torch.inference_mode():
            inferred = torch.empty_like(plain)
        yield [plain[1::2], torch._neg_view(plain), torch.nn.Parameter(plain), inferred]
