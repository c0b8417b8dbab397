"""Calls that copy or move entries and change none. They are applied to the labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnrmt.numerics.samples import map_tensors, tensors_in
from nnrmt.theory.limits.calls import PADDING, PART, Hidden, Static, TorchCall, composite, primitive
from nnrmt.theory.limits.graph import NoRule, Step
from nnrmt.theory.limits.layers.activations import apply_step
from nnrmt.theory.limits.layers.inputs import hidden

# In training mode dropout draws random numbers, for which the model is refused as a whole.
COPIES = """clone contiguous to type type_as float double half bfloat16 cpu cuda as_tensor positive
    pos dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"""
RESHAPES = """view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze permute t T
    mT transpose swapaxes swapdims movedim moveaxis flip roll pixel_shuffle pixel_unshuffle"""
SELECTIONS = """getitem select narrow index_select chunk split tensor_split unbind expand expand_as
    broadcast_to repeat repeat_interleave tile"""


def is_copy(call: TorchCall) -> bool:
    """Whether the call leaves the values as they are, up to rounding."""
    if call.name not in COPIES.split() or not call.args:
        return False
    return call.result.is_floating_point() or call.result.dtype == call.args[0].dtype


def moved(call: TorchCall, labels: Tensor) -> list[Tensor]:
    """The call's results, had it been given `labels` as its first argument."""
    args, kwargs = map_tensors(lambda t: t.detach().cpu(), (call.args[1:], call.kwargs))
    return list(tensors_in(call.function(labels, *args, **kwargs)))


@primitive(COPIES)
def copy(call: TorchCall, input: Tensor, *args: Any, **kwargs: Any) -> Hidden:
    h = hidden(call, input, -1)
    if input.is_floating_point() and is_copy(call):
        return h
    dtype = torch.float64 if call.result.is_floating_point() else call.result.dtype
    return apply_step(call, Step("to", Tensor.to, (h, dtype)))


@primitive("detach data")
def detach(call: TorchCall, input: Tensor) -> Hidden:
    h = hidden(call, input, -1)
    if h.trains:
        raise NoRule(
            "detaches a tensor that depends on parameters that train. Freeze those instead, or "
            "leave them out with parameters=."
        )
    return h


@primitive(f"{RESHAPES} {SELECTIONS}")
def rearrange(call: TorchCall, input: Tensor, *args: Any, **kwargs: Any) -> list[Hidden]:
    h, *indices = call.values.values()
    if not isinstance(h, Hidden) or not all(isinstance(index, Static) for index in indices):
        raise NoRule(
            "picks entries by indices or a mask that depend on x. Multiply by the mask instead, "
            "or use an nn.Embedding for a table."
        )
    return [Hidden(h.parts, labels) for labels in moved(call, h.labels)]


@primitive("pad")
def pad(
    call: TorchCall,
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> Hidden:
    if value:
        raise NoRule(f"pads with {value}. Pad with zeros, or with mode='circular'.")
    h = hidden(call, input, -1)
    filling = PADDING if mode == "constant" else None
    return Hidden(h.parts, functional.pad(h.labels, pad, mode, filling))


@primitive("cat concat concatenate stack")
def concatenate(call: TorchCall, tensors: Sequence[Tensor], dim: int = 0, axis: int = 0) -> Hidden:
    """Reads a concatenation. Pieces of one tensor stay one part, and may join along any axis."""
    dim, is_stack = dim or axis, call.name == "stack"
    pieces = [hidden(call, t, -1 if is_stack else dim) for t in tensors]
    parts = list(dict.fromkeys(part for piece in pieces for part in piece.parts))
    labels = []
    for piece in pieces:
        numbers = torch.tensor([parts.index(part) for part in piece.parts], device="cpu")
        renumbered = PART.put(numbers[PART.of(piece.labels.clamp_min(0))])
        labels.append(PART.cleared(piece.labels) | renumbered)
    return Hidden(tuple(parts), (torch.stack if is_stack else torch.cat)(labels, dim))


@composite("hstack")
def hstack(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors, min(tensors[0].ndim - 1, 1))
