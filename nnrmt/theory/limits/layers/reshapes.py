"""Calls that copy or move entries and change none. They are applied to the labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnrmt.numerics.samples import map_tensors, tensors_in
from nnrmt.theory.limits.calls import (
    FEATURE,
    PADDING,
    PART,
    SAMPLE,
    Data,
    Hidden,
    Static,
    TorchCall,
    composite,
    primitive,
)
from nnrmt.theory.limits.graph import NoRule, Step
from nnrmt.theory.limits.layers.activations import apply_step
from nnrmt.theory.limits.layers.inputs import hidden
from nnrmt.theory.limits.layers.mixing import look_up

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
    if isinstance(h, Hidden) and all(isinstance(index, Static) for index in indices):
        return [_selected(h, labels) for labels in moved(call, h.labels)]
    match call.name, call.args[1:]:
        case ("getitem", ((nodes, *_),) | (nodes,)) | ("index_select", (0, nodes)):
            index = call.value(nodes)
            is_node = isinstance(h, Hidden) and SAMPLE.of(h.labels).min() >= call.trace.first_node
            if is_node and isinstance(index, Data) and _picks_rows(call, nodes):
                return [look_up(call, h, index)]  # type: ignore[arg-type]
    raise NoRule(
        "picks entries by indices or a mask that depend on x. Multiply by the mask instead, "
        "or use an nn.Embedding for a table."
    )


def _picks_rows(call: TorchCall, index: Tensor) -> bool:
    rest = call.args[1][1:] if isinstance(call.args[1], tuple) else ()
    return index.dtype in (torch.int32, torch.int64) and all(
        item is Ellipsis or (isinstance(item, slice) and item == slice(None)) for item in rest
    )


def _selected(h: Hidden, labels: Tensor) -> Hidden:
    """The tensor of these labels of h, without the parts of which none is left."""
    kept = PART.of(labels).unique().tolist() if len(h.parts) > 1 else [0]
    for number, part in enumerate(h.parts):
        if "data" in part.sources and 0 < _count(labels, number) < _count(h.labels, number):
            raise NoRule(
                "picks some features of a tensor that still holds those of x, which differ from "
                "each other. Slice x itself instead."
            )
    if not 0 < len(kept) < len(h.parts) or labels.min() == PADDING:
        return Hidden(h.parts, labels)
    numbers = PART.of(labels).unique(return_inverse=True)[1]
    return Hidden(
        tuple(h.parts[number] for number in kept), PART.cleared(labels) | PART.put(numbers)
    )


def _count(labels: Tensor, part: int) -> int:
    """How many different features of a part the labels have."""
    return len(FEATURE.of(labels[PART.of(labels) == part]).unique())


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
    pieces = [hidden(call, t, -1 if is_stack else dim) for t in tensors if t.numel()]
    parts = list(dict.fromkeys(part for piece in pieces for part in piece.parts))
    labels = []
    for piece in pieces:
        numbers = torch.tensor([parts.index(part) for part in piece.parts], device="cpu")
        renumbered = PART.put(numbers[PART.of(piece.labels.clamp_min(0))])
        labels.append(PART.cleared(piece.labels) | renumbered)
    return Hidden(tuple(parts), (torch.stack if is_stack else torch.cat)(labels, dim))


@composite("glu")
def glu(input: Tensor, dim: int = -1) -> Tensor:
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


@composite("hstack")
def hstack(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors, min(tensors[0].ndim - 1, 1))
