"""The check that a sample's result does not depend on the other samples in its batch."""

from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.empirical.modules.function import Function, derivatives, noise
from nnrmt.empirical.modules.guard import describe
from nnrmt.errors import InputError


def tolerance(like: Tensor) -> float:
    """The relative difference that rounding explains. On CUDA, float32 may mean TF32."""
    if like.dtype == torch.float64:
        return 1e-10
    return 5e-3 if like.is_cuda else 1e-4


def agree(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors differ by rounding alone, relative to the largest entry."""
    return a.shape == b.shape and bool((a - b).abs().max() <= tolerance(a) * a.abs().max())


def gradient(function: Function, output: Tensor) -> dict[str, Tensor]:
    """∇θ ⟨v, output⟩ by plain autograd, for the k outputs of one sample and v = `noise`."""
    values = derivatives(output, list(function.leaves.values()), noise(output, len(output)))
    return dict(zip(function.leaves, values, strict=True))


def checked_gradient(function: Function, batch: Tensor, row: int) -> dict[str, Tensor]:
    """The `gradient` of one row of a batch, once it is shown to be that of the sample alone.

    Gradients are compared because outputs can agree by accident: a readout may start at zero.
    """
    output, single = function(batch)[row], function.alone(batch[row])
    if single.shape != output.shape:
        raise coupling_error(function, batch)
    together, apart = gradient(function, output), gradient(function, single)
    size = sum(squared_norm(value) for value in together.values())
    gap = sum(squared_norm(apart[name] - value) for name, value in together.items())
    # A NaN passes here, and is reported as what it is when it reaches the kernel.
    if gap > tolerance(output) ** 2 * size:
        if function.dtype == torch.float64:
            raise coupling_error(function, batch)
        checked_gradient(function.in_float64(), batch, row)  # rounding may have crossed a kink
    return together


def check_last_row(function: Function, batch: Tensor, outputs: Tensor) -> None:
    """A check cheap enough for every batch: gradients are compared only if outputs differ."""
    if not agree(outputs[-1].detach(), function.alone(batch[-1]).detach()):
        checked_gradient(function, batch, -1)


def squared_norm(tensor: Tensor) -> float:
    flat = tensor.reshape(-1)
    return float(flat @ flat)


def is_blend(mixed: Tensor, first: Tensor, second: Tensor) -> bool:
    """Whether each entry computed from samples (a, b) is the one from (a, a) or from (b, b).

    That holds for any tensor in a model that keeps its samples apart, whatever its layout.
    """
    if not mixed.shape == first.shape == second.shape or mixed.numel() == 0:
        return True
    gap = torch.minimum((mixed - first).abs(), (mixed - second).abs())
    return not gap.max() > tolerance(mixed) * mixed.abs().max()


def coupling_error(function: Function, batch: Tensor) -> InputError:
    """The refusal of a model that has failed the check, naming the first layer at fault."""
    runs = [_traffic(function, batch[rows]) for rows in ([0, -1], [0, 0], [-1, -1])]
    faults = (
        name
        for (name, mixed), (_, first), (_, second) in zip(*runs, strict=False)
        if not is_blend(mixed, first, second)
    )
    return InputError(
        f"{describe(function.model, next(faults, ''))} couples the samples or is random: a "
        "sample's result changes with the batch around it. Call model.eval(), do any centring "
        "over the batch before the model, and give sequence layers batch_first=True."
    )


def first_tensor(value: Any) -> Tensor | None:
    """The tensor that stands for a layer's input or output: an LSTM, say, returns a tuple."""
    while isinstance(value, tuple | list) and value:
        value = value[0]
    return value if isinstance(value, Tensor) else None


def _traffic(function: Function, batch: Tensor) -> list[tuple[str, Tensor]]:
    """What enters and leaves each layer, in order, with the name of the layer that made it."""
    events: list[tuple[str, Tensor]] = []

    def listen(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        for maker, value in (name.rpartition(".")[0], inputs), (name, output):
            tensor = first_tensor(value)
            if tensor is not None and tensor.is_floating_point():
                events.append((maker, tensor.detach().clone()))

    function.run(batch, listener=listen)
    return events
