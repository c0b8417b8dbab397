"""Networks that are described once, as plain data, and built both here and in neural-tangents.

A network is a list of layers, and a layer a list of its kind and its arguments. Every weight has
the variance 2/fan-in and every bias 0.01, exactly. peers/neural_tangents_limits.py is the other
half.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import Arrays, ask_peer
from nnrmt.numerics.randomness import seeded_globals

Layers = Sequence[Sequence[Any]]
GAIN, BIAS = 2.0, 0.01


class Apply(nn.Module):
    """`function` of the list of its branches' results."""

    def __init__(self, function: Any, *branches: nn.Module) -> None:
        super().__init__()
        self.function, self.branches = function, nn.ModuleList(branches or [nn.Identity()])

    def forward(self, x: Tensor) -> Tensor:
        return self.function([branch(x) for branch in self.branches])


def in_torch(layers: Layers, x: Tensor) -> nn.Module:
    """The network for samples like x, whose channels come first."""
    with seeded_globals(0), torch.no_grad():
        model = _serial(layers, x.ndim - 2).to(x.dtype)
        model(x[:1])  # which gives the lazy layers their sizes
        for layer in model.modules():
            for parameter in layer.parameters(recurse=False):
                outputs = parameter.shape[getattr(layer, "transposed", False) % parameter.ndim]
                variance = GAIN * outputs / parameter.numel() if parameter.ndim > 1 else BIAS
                parameter.normal_().mul_((variance / parameter.square().mean()).sqrt())
    return model


def in_neural_tangents(
    python: str, problems: list[tuple[Layers, Tensor, Tensor | None]]
) -> list[Arrays]:
    """The `nngp`, the `ntk` of one output and the `seconds` for each network, x and x2."""
    posed = [
        {"layers": json.dumps(layers), "gain": GAIN, "bias": BIAS, "x": x.movedim(1, -1).numpy()}
        | ({} if x2 is None else {"x2": x2.movedim(1, -1).numpy()})
        for layers, x, x2 in problems
    ]
    return ask_peer(python, "neural_tangents_limits.py", posed)


def _serial(layers: Layers, axes: int) -> nn.Module:
    return nn.Sequential(*(_layer(layer, axes) for layer in layers))


def _layer(layer: Sequence[Any], axes: int) -> nn.Module:
    match layer:
        case ["dense", width]:
            return nn.LazyLinear(width)
        case ["conv", width, size, stride, padding]:
            mode = "circular" if padding == "CIRCULAR" else "zeros"
            margin = 0 if padding == "VALID" else size // 2
            kind = nn.LazyConv1d if axes == 1 else nn.LazyConv2d
            return kind(width, size, stride, margin, padding_mode=mode)
        case ["conv_transpose", width, size, stride]:
            kind = nn.LazyConvTranspose1d if axes == 1 else nn.LazyConvTranspose2d
            return kind(width, size, stride)
        case ["aggregate", matrix]:
            return Apply(lambda h: h[0] @ h[0].new_tensor(matrix))
        case ["gate", width]:
            halves = Apply(lambda h: h[0][:, :width] * h[0][:, width:].erf())
            return nn.Sequential(nn.LazyLinear(2 * width), halves)
        case ["sum", *branches]:
            return Apply(sum, *(_serial(branch, axes) for branch in branches))
        case ["concatenate", *branches]:
            return Apply(torch.hstack, *(_serial(branch, axes) for branch in branches))
        case ["average_pool", size]:
            return nn.AvgPool2d(size)
    return {
        "relu": nn.ReLU(),
        "leaky_relu": nn.LeakyReLU(0.2),
        "gelu": nn.GELU(),
        "erf": Apply(lambda h: h[0].erf()),
        "sin": Apply(lambda h: h[0].sin()),
        "layer_norm": Apply(lambda h: nn.functional.layer_norm(h[0], h[0].shape[1:], eps=1e-12)),
        "flatten": nn.Flatten(),
        "global_pool": Apply(lambda h: h[0].flatten(2).mean(2)),
    }[layer[0]]
