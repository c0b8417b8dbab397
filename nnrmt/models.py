"""Networks in the NTK parametrisation: N(0, 1) weights, no biases, and 1/√width in the forward."""

import math
from collections.abc import Iterator, Sequence, Sized

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnrmt.activations import ActivationLike, as_activation, as_floating, calculus_of
from nnrmt.errors import InputError
from nnrmt.numerics.checks import whole
from nnrmt.numerics.entries import Entries, Neurons, as_entries
from nnrmt.numerics.gram import gram
from nnrmt.numerics.seeds import derive
from nnrmt.numerics.tensors import CPU, Rows, as_rows, require_memory

Device = torch.device | str


def _draw_layer(
    fan_in: int, width: int, seed: int, entries: Entries, device: Device
) -> tuple[nn.Parameter, nn.Parameter]:
    require_memory(8 * fan_in * width, f"width={width} on {fan_in} inputs", torch.device(device))
    seed = whole("seed", seed, least=0)
    w, a = Neurons(fan_in, seed, entries, torch.device(device)).draw(0, width)
    dtype = torch.get_default_dtype()
    return nn.Parameter(w.to(dtype, copy=True)), nn.Parameter(a.to(dtype, copy=True))


def _draw_stack(
    fans_in: Sequence[int], widths: Sequence[int], seed: int, device: Device
) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """The first layer takes the seed itself, so that a stack of one is the `TwoLayerNet`."""
    seed = whole("seed", seed, least=0)
    seeds = [seed, *(derive(seed, "layer", index) for index in range(1, len(widths)))]
    layers = zip(fans_in, widths, seeds, strict=True)
    return [_draw_layer(*layer, Entries(), device) for layer in layers]


def _layer_widths(widths: Sequence[int]) -> list[int]:
    if not isinstance(widths, Sized) or not len(widths):
        raise InputError(f"widths={widths} is not allowed: list the width of each hidden layer.")
    return [whole("widths", width) for width in widths]


def _both(x: Rows, x2: Rows | None, dim: int) -> tuple[Tensor, Tensor | None]:
    x = as_rows(x, dim=dim)
    return x, None if x2 is None else as_rows(x2, "x2", dim).to(x)


class TwoLayerNet(nn.Module):
    """f(x) = aᵀσ(Wx)/√width, from (n, dim) to (n,).

    A narrower network with the same seed and device is made of the first neurons of this one.
    """

    def __init__(
        self,
        dim: int,
        width: int,
        activation: ActivationLike = "relu",
        seed: int = 0,
        *,
        weights: Entries | str = "gaussian",
        device: Device = CPU,
    ) -> None:
        super().__init__()
        self.dim, self.width = whole("dim", dim), whole("width", width)
        self.activation = as_activation(activation)
        self.W, self.a = _draw_layer(self.dim, self.width, seed, as_entries(weights), device)

    def forward(self, x: Tensor) -> Tensor:
        x = as_floating(x)
        hidden = self.activation(functional.linear(x, self.W.to(x.dtype)))
        return functional.linear(hidden, self.a.to(x.dtype)) / math.sqrt(self.width)

    def ck(self, x: Rows, x2: Rows | None = None) -> Tensor:
        """K = σ(XWᵀ)σ(X₂Wᵀ)ᵀ/width, of shape (n, n2)."""
        x, x2 = _both(x, x2, self.dim)
        inputs = [x] if x2 is None else [x, x2]
        total = x.new_zeros(len(x), len(inputs[-1]))
        for w, _ in self._blocks(x):
            total += gram(*(self.activation(rows @ w.T) for rows in inputs))
        return total / self.width

    def ntk(self, x: Rows, x2: Rows | None = None) -> Tensor:
        """H = K + (SS₂ᵀ/width) ⊙ XX₂ᵀ with S = σ′(XWᵀ) diag(a), of shape (n, n2)."""
        x, x2 = _both(x, x2, self.dim)
        calculus_of(self.activation).require_derivative()
        inputs = [x] if x2 is None else [x, x2]
        values, slopes = x.new_zeros(2, len(x), len(inputs[-1]))
        for w, a in self._blocks(x):
            features = [
                calculus_of(self.activation).value_and_slope(rows @ w.T, a) for rows in inputs
            ]
            values += gram(*(y for y, _ in features))
            slopes += gram(*(s for _, s in features))
        return (values + slopes * gram(x, x2)) / self.width

    def _blocks(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for w, a in zip(self.W.detach().split(4096), self.a.detach().split(4096), strict=True):
            yield w.to(x), a.to(x)


class MLP(nn.Module):
    """h_l = σ(W_l h_{l−1})/√width_l from h_0 = x, and f = aᵀh_L, from (n, dim) to (n,)."""

    def __init__(
        self,
        dim: int,
        widths: Sequence[int],
        activation: ActivationLike = "relu",
        seed: int = 0,
        *,
        device: Device = CPU,
    ) -> None:
        super().__init__()
        self.dim, self.widths = whole("dim", dim), _layer_widths(widths)
        self.activation = as_activation(activation)
        layers = _draw_stack([self.dim, *self.widths[:-1]], self.widths, seed, device)
        self.W = nn.ParameterList(w for w, _ in layers)
        self.a = layers[-1][1]

    def forward(self, x: Tensor) -> Tensor:
        h, scale = as_floating(x), 1.0
        for w in self.W:
            h = self.activation(functional.linear(h, w.to(h.dtype)) * scale)
            scale = 1 / math.sqrt(len(w))
        return functional.linear(h, self.a.to(h.dtype)) * scale

    def ck(self, x: Rows, x2: Rows | None = None, layer: int | None = None) -> Tensor:
        """The Gram matrix of h_layer, by default of the last, of shape (n, n2)."""
        depth = len(self.widths) if layer is None else whole("layer", layer)
        if depth > len(self.widths):
            raise InputError(f"layer={layer} is past the last: give 1 to {len(self.widths)}.")
        hidden = [rows for rows in _both(x, x2, self.dim) if rows is not None]
        for w in list(self.W)[:depth]:
            hidden = [self.activation(h @ w.detach().to(h).T) / math.sqrt(len(w)) for h in hidden]
        return gram(*hidden)

    def ntk(self, x: Rows, x2: Rows | None = None) -> Tensor:
        """Σ over layers of (Gram of its inputs) ⊙ (Gram of ∂f/∂ its outputs), of shape (n, n2)."""
        calculus_of(self.activation).require_derivative()
        passes = [self._factors(rows) for rows in _both(x, x2, self.dim) if rows is not None]
        terms = (
            gram(*(h for h, _ in layer)) * gram(*(delta for _, delta in layer))
            for layer in zip(*passes, strict=True)
        )
        return sum(terms, start=next(terms))

    def _factors(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's inputs and output gradients, from the last layer back."""
        matrices = [w.detach().to(x) for w in (*self.W, self.a[None])]
        hidden, slopes = [x], []
        for w in matrices[:-1]:
            scale = x.new_tensor(1 / math.sqrt(len(w)))
            value, slope = calculus_of(self.activation).value_and_slope(hidden[-1] @ w.T, scale)
            hidden.append(value * scale)
            slopes.append(slope)
        delta = x.new_ones(len(x), 1)
        while slopes:
            yield hidden.pop(), delta
            delta = (delta @ matrices.pop()) * slopes.pop()
        yield x, delta


class CNN(nn.Module):
    """3 × 3 convolutions with circular padding and a linear read-out, from (n, *shape) to (n,).

    Each layer is scaled so that an image of norm 1 gives pre-activations of mean variance 1.
    """

    def __init__(
        self,
        shape: Sequence[int],
        widths: Sequence[int],
        activation: ActivationLike = "relu",
        seed: int = 0,
        *,
        device: Device = CPU,
    ) -> None:
        super().__init__()
        channels, height, breadth = shape
        self.widths, self.pixels = _layer_widths(widths), height * breadth
        self.activation = as_activation(activation)
        fans_in = [9 * count for count in [channels, *self.widths[:-1]]]
        layers = _draw_stack(fans_in, self.widths, seed, device)
        self.W = nn.ParameterList(nn.Parameter(w.view(len(w), -1, 3, 3)) for w, _ in layers)
        features = self.widths[-1] * self.pixels
        self.a = _draw_layer(1, features, derive(seed, "read-out"), Entries(), device)[1]

    def forward(self, x: Tensor) -> Tensor:
        h, scale = as_floating(x), math.sqrt(self.pixels) / 3
        for w in self.W:
            padded = functional.pad(h, (1, 1, 1, 1), mode="circular")
            h = self.activation(functional.conv2d(padded, w.to(h.dtype)) * scale)
            scale = 1 / math.sqrt(9 * len(w))
        return functional.linear(h.flatten(1), self.a.to(h.dtype)) / math.sqrt(len(self.a))
