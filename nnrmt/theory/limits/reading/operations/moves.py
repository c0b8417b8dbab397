"""Calls that copy or move entries and change none. They are applied to the labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnrmt.theory.limits.reading.book import Call
from nnrmt.theory.limits.reading.formula import Step
from nnrmt.theory.limits.reading.layout import PADDING, PART
from nnrmt.theory.limits.reading.operations.entrywise import apply_step
from nnrmt.theory.limits.reading.operations.registry import primitive
from nnrmt.theory.limits.reading.values import Fixed, Hidden, Refusal, map_leaves, tensors_in

# In training mode dropout draws random numbers, for which the model is refused as a whole.
COPIES = """clone contiguous to type type_as float double half bfloat16 cpu cuda as_tensor positive
    pos dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"""
RESHAPES = """view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze permute t T
    mT transpose swapaxes swapdims movedim moveaxis flip roll pixel_shuffle pixel_unshuffle"""
SELECTIONS = """getitem select narrow index_select chunk split tensor_split unbind expand expand_as
    broadcast_to repeat repeat_interleave tile"""


def is_copy(call: Call) -> bool:
    """Whether the call leaves the values as they are, up to rounding."""
    if call.name not in COPIES.split() or not call.args:
        return False
    return call.result.is_floating_point() or call.result.dtype == call.args[0].dtype


def moved(call: Call, labels: Tensor) -> list[Tensor]:
    """The call's results, had it been given `labels` as its first argument."""
    args, kwargs = map_leaves(_on_cpu, (call.args[1:], call.kwargs))
    return tensors_in(call.function(labels, *args, **kwargs))


@primitive(COPIES)
def copy(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Hidden:
    h = call.book.as_hidden(call.traced(input), -1)
    if input.is_floating_point() and is_copy(call):
        return h
    dtype = torch.float64 if call.result.is_floating_point() else call.result.dtype
    return apply_step(call, Step("to", Tensor.to, (h, dtype)))


@primitive("detach data")
def detach(call: Call, input: Tensor) -> Hidden:
    h = call.book.as_hidden(call.traced(input), -1)
    if h.trains:
        raise Refusal(
            "detaches a tensor that depends on parameters that train. Freeze those instead, or "
            "leave them out with parameters=."
        )
    return h


@primitive(f"{RESHAPES} {SELECTIONS}")
def rearrange(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> list[Hidden]:
    h, *indices = call.values.values()
    if not isinstance(h, Hidden) or not all(isinstance(index, Fixed) for index in indices):
        raise Refusal(
            "picks entries by indices or a mask that depend on x. Multiply by the mask instead, "
            "or use an nn.Embedding for a table."
        )
    return [Hidden(h.parts, labels) for labels in moved(call, h.labels)]


@primitive("pad")
def pad(
    call: Call,
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Hidden:
    if value:
        raise Refusal(f"pads with {value}. Pad with zeros, or with mode='circular'.")
    h = call.book.as_hidden(call.traced(input), -1)
    filling = PADDING if mode == "constant" else None
    return Hidden(h.parts, functional.pad(h.labels, pad, mode, filling))


@primitive("cat concat concatenate stack")
def concatenate(call: Call, tensors: Sequence[Tensor], dim: int = 0, axis: int = 0) -> Hidden:
    """Pieces of one tensor stay one part, so that it can be put together again along any axis."""
    dim, is_stack = dim or axis, call.name == "stack"
    pieces = [call.book.as_hidden(call.traced(t), -1 if is_stack else dim) for t in tensors]
    parts = list(dict.fromkeys(part for piece in pieces for part in piece.parts))
    labels = []
    for piece in pieces:
        numbers = torch.tensor([parts.index(part) for part in piece.parts], device="cpu")
        renumbered = PART.put(numbers[PART.of(piece.labels.clamp_min(0))])
        labels.append(PART.cleared(piece.labels) | renumbered)
    return Hidden(tuple(parts), (torch.stack if is_stack else torch.cat)(labels, dim))


def _on_cpu(arg: Any) -> Any:
    return arg.detach().cpu() if isinstance(arg, Tensor) else arg
