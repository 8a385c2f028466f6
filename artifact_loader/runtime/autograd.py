"""Makes a backward pass through a call raise, where it would otherwise leave the kernels out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernel_meta.errors import LaunchError

Refuse = Callable[[list[Any], str], Any]
"""Takes the outputs' gradients and the family's name. It raises, or traces something that will."""


class NoGradient(LaunchError, RuntimeError):
    """A backward pass reached a family. Like torch's own such errors, it is a RuntimeError."""


def refuse_now(gradients: list[Any], family: str) -> Any:
    raise NoGradient(
        f"{family} has no backward pass; give it one in a torch.autograd.Function, "
        "or detach the tensors that it takes"
    )


def mark_written(
    family: str, tensors: Sequence[Any], written: Sequence[Any], refuse: Refuse = refuse_now
) -> None:
    """Tell autograd that `written` are changed, by a function of `tensors` with no derivative."""
    sources = [tensor for tensor in tensors if _is_tracked(tensor)]
    for target in written:
        if sources and target.is_floating_point():
            _allow_writing(target._base, tensors)
            # Each has a node of its own, since a node that writes to a view can have one output.
            _Written.apply(target, family, refuse, *(one for one in sources if one is not target))
        else:
            torch.autograd.graph.increment_version(target)


def describe(inputs: Sequence[Any]) -> list[Any]:
    """What `refused_gradients` needs of a node's inputs. It keeps none of them alive."""
    return [(one.shape, one.dtype) if torch.is_tensor(one) else None for one in inputs]


def refused_gradients(ctx: Any, refusal: Any) -> tuple[Any, ...]:
    """Each gradient depends on the refusal, so a compiler cannot drop it."""
    return tuple(
        refusal.to(described[1]).expand(described[0]) if needed else None
        for described, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=False)
    )


def _allow_writing(base: Any, tensors: Sequence[Any]) -> None:
    """torch refuses a write to a view from `unbind`, `chunk` or `no_grad`, since its gradient would
    be in doubt. Ours only raises, so the call's views of `base` can count as ordinary ones."""
    engine = torch._C._autograd
    for tensor in tensors:
        if base is not None and tensor._base is base:
            engine._set_creation_meta(tensor, engine.CreationMeta.DEFAULT)


def _is_tracked(tensor: Any) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


class _Written(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, target: Any, family: str, refuse: Refuse, *sources: Any) -> Any:
        ctx.family, ctx.refuse = family, refuse
        ctx.inputs = describe([target, family, refuse, *sources])
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return refused_gradients(ctx, ctx.refuse([gradient], ctx.family))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NoGradient(f"{ctx.family} has no forward-mode derivative")
