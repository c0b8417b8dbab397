"""Networks in the NTK parametrisation: N(0, 1) parameters, and every scale in the forward pass."""

import math
from collections.abc import Iterator, Sequence, Sized

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnrmt.activations import ActivationLike, as_activation, as_floating, calculus_of
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import non_negative, one_of, positive, whole
from nnrmt.numerics.products import gram
from nnrmt.numerics.randomness import Entries, Neurons, as_entries, derive
from nnrmt.numerics.tensors import CPU, Rows, as_rows, kernel_dtype

Device = torch.device | str
POOLINGS = ("none", "average", "global")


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


def _draw_vector(size: int, seed: int, device: Device) -> nn.Parameter:
    return _draw_layer(1, size, seed, Entries(), device)[1]


def _layer_widths(widths: Sequence[int]) -> list[int]:
    if not isinstance(widths, Sized) or not len(widths):
        raise InputError(f"widths={widths} is not allowed: list the width of each hidden layer.")
    return [whole("widths", width) for width in widths]


def _both(
    x: Rows, x2: Rows | None, dim: int, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    x = as_rows(x, dim=dim).to(dtype=kernel_dtype(dtype))
    x2 = None if x2 is None else as_rows(x2, "x2", dim).to(x)
    n, n2 = len(x), len(x if x2 is None else x2)
    remedy = "pass fewer samples, or use ck_operator or ntk_operator, which hold no n × n matrix"
    require_memory(n * n2 * x.itemsize, f"A kernel of {n:,} × {n2:,} samples", x.device, remedy)
    return x, x2


class TwoLayerNet(nn.Module):
    """The network of the papers: one hidden layer and no biases. It knows its own CK and NTK.

    f(x) = aᵀσ(Wx)/√width, from (n, dim) to (n,). A narrower network with the same seed and device
    is made of the first neurons of this one. Its kernels are computed and returned in their
    argument `dtype`, by default that of x.

    Args:
        dim: The number of inputs.
        width: The number of neurons.
        activation: σ. A name or a function is centred and rescaled, as `Activation` does.
        seed: Fixes the parameters, with no use of the global generators.
        weights: The law of the entries of W and a.
        device: Where the parameters are drawn.

    Examples:
        >>> import torch, nnrmt
        >>> net, x = nnrmt.TwoLayerNet(3, 64, "tanh"), torch.eye(3)
        >>> torch.allclose(net.ntk(x), nnrmt.empirical_ntk(net, x), atol=1e-5)
        True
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

    def ck(self, x: Rows, x2: Rows | None = None, *, dtype: torch.dtype | None = None) -> Tensor:
        """K = σ(XWᵀ)σ(X₂Wᵀ)ᵀ/width, of shape (n, n2)."""
        x, x2 = _both(x, x2, self.dim, dtype)
        inputs = [x] if x2 is None else [x, x2]
        total = x.new_zeros(len(x), len(inputs[-1]))
        for w, _ in self._blocks(x):
            total += gram(*(self.activation(rows @ w.T) for rows in inputs))
        return total / self.width

    def ntk(self, x: Rows, x2: Rows | None = None, *, dtype: torch.dtype | None = None) -> Tensor:
        """H = K + (SS₂ᵀ/width) ⊙ XX₂ᵀ with S = σ′(XWᵀ) diag(a), of shape (n, n2)."""
        x, x2 = _both(x, x2, self.dim, dtype)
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
    """A deep network of dense layers, from (n, dim) to (n,), that knows its own CK and NTK.

    With α = `weight_std` and β = `bias_std`, h_l = σ(α W_l h_{l−1} + β b_l)/√width_l from h_0 = x,
    and f = α aᵀh_L + β b. Every parameter is drawn from N(0, 1). Its kernels are computed and
    returned in their argument `dtype`, by default that of x.

    Args:
        dim: The number of inputs.
        widths: The width of each hidden layer.
        activation: σ. A name or a function is centred and rescaled, as `Activation` does.
        seed: Fixes the parameters, with no use of the global generators.
        weight_std: α.
        bias_std: β. At 0 the network has no biases.
        device: Where the parameters are drawn.

    Examples:
        >>> import torch, nnrmt
        >>> net = nnrmt.MLP(3, [64, 64], "tanh", bias_std=0.1)
        >>> net.ntk(torch.eye(3)).shape
        torch.Size([3, 3])
    """

    def __init__(
        self,
        dim: int,
        widths: Sequence[int],
        activation: ActivationLike = "relu",
        seed: int = 0,
        *,
        weight_std: float = 1.0,
        bias_std: float = 0.0,
        device: Device = CPU,
    ) -> None:
        super().__init__()
        self.dim, self.widths = whole("dim", dim), _layer_widths(widths)
        self.activation = as_activation(activation)
        self.weight_std = positive("weight_std", weight_std)
        self.bias_std = non_negative("bias_std", bias_std)
        layers = _draw_stack([self.dim, *self.widths[:-1]], self.widths, seed, device)
        self.W = nn.ParameterList(w for w, _ in layers)
        self.a = layers[-1][1]
        if self.bias_std:
            self.b = nn.ParameterList(
                _draw_vector(size, derive(seed, "bias", index), device)
                for index, size in enumerate([*self.widths, 1])
            )

    def forward(self, x: Tensor) -> Tensor:
        """f(x), of shape (n,)."""
        h = as_floating(x)
        for layer, w in enumerate(self.W):
            h = self.activation(self._affine(layer, w, h))
        return self._affine(len(self.W), self.a, h)

    def ck(
        self,
        x: Rows,
        x2: Rows | None = None,
        layer: int | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """The conjugate kernel: the Gram matrix of h_layer, by default of the last, (n, n2).

        Examples:
            >>> import torch, nnrmt
            >>> nnrmt.MLP(3, [8, 8]).ck(torch.eye(3), torch.ones(2, 3), layer=1).shape
            torch.Size([3, 2])
        """
        depth = len(self.widths) if layer is None else whole("layer", layer)
        if depth > len(self.widths):
            raise InputError(f"layer={layer} is past the last: give 1 to {len(self.widths)}.")
        hidden = [rows for rows in _both(x, x2, self.dim, dtype) if rows is not None]
        with torch.no_grad():
            for index, w in enumerate(list(self.W)[:depth]):
                hidden = [self.activation(self._affine(index, w, h)) for h in hidden]
        return gram(*(h / math.sqrt(self.widths[depth - 1]) for h in hidden))

    def ntk(self, x: Rows, x2: Rows | None = None, *, dtype: torch.dtype | None = None) -> Tensor:
        """The tangent kernel, (n, n2).

        Each layer adds (α² · Gram of its inputs + β²) ⊙ (Gram of ∂f/∂ its outputs).

        Examples:
            >>> import torch, nnrmt
            >>> nnrmt.MLP(3, [8, 8]).ntk(torch.eye(3), torch.ones(2, 3)).shape
            torch.Size([3, 2])
        """
        calculus_of(self.activation).require_derivative()
        passes = [self._factors(rows) for rows in _both(x, x2, self.dim, dtype) if rows is not None]
        terms = (
            gram(*(h for h, _ in layer)).add_(self.bias_std**2) * gram(*(d for _, d in layer))
            for layer in zip(*passes, strict=True)
        )
        with torch.no_grad():
            return sum(terms, start=next(terms))

    def _scale(self, layer: int) -> float:
        return self.weight_std / math.sqrt(self.widths[layer - 1] if layer else 1)

    def _affine(self, layer: int, w: Tensor, h: Tensor) -> Tensor:
        """A layer's pre-activations, from the values of σ in the layer before it."""
        z = functional.linear(h, w.to(h)) * self._scale(layer)
        return z + self.bias_std * self.b[layer].to(h) if self.bias_std else z

    def _factors(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's scaled inputs and output gradients, from the last layer back."""
        h, inputs, slopes = x, [x * self._scale(0)], []
        for layer, w in enumerate(self.W):
            scale = x.new_tensor(self._scale(layer + 1))
            h, slope = calculus_of(self.activation).value_and_slope(
                self._affine(layer, w, h), scale
            )
            inputs.append(h * scale)
            slopes.append(slope)
        delta, matrices = x.new_ones(len(x), 1), [*self.W, self.a[None]]
        while slopes:
            yield inputs.pop(), delta
            delta = (delta @ matrices.pop().to(x)) * slopes.pop()
        yield inputs.pop(), delta


class CNN(nn.Module):
    """3 × 3 convolutions with circular padding and a linear read-out, from (n, *shape) to (n,).

    Each layer is scaled so that an image of norm 1 gives pre-activations of mean variance 1.
    With `pooling="average"` each layer ends in means over 2 × 2 pixels, along the sides that have
    two, and with `pooling="global"` the read-out sees each channel's mean over all the pixels.
    """

    def __init__(
        self,
        shape: Sequence[int],
        widths: Sequence[int],
        activation: ActivationLike = "relu",
        seed: int = 0,
        *,
        pooling: str = "none",
        device: Device = CPU,
    ) -> None:
        super().__init__()
        channels, height, breadth = shape
        self.widths, self.pixels = _layer_widths(widths), height * breadth
        self.activation = as_activation(activation)
        self.pooling = one_of("pooling", pooling, POOLINGS)
        fans_in = [9 * count for count in [channels, *self.widths[:-1]]]
        layers = _draw_stack(fans_in, self.widths, seed, device)
        self.W = nn.ParameterList(nn.Parameter(w.view(len(w), -1, 3, 3)) for w, _ in layers)
        halved = math.prod(max(side >> len(self.widths), 1) for side in (height, breadth))
        pixels = {"none": self.pixels, "average": halved, "global": 1}[pooling]
        self.a = _draw_vector(self.widths[-1] * pixels, derive(seed, "read-out"), device)

    def forward(self, x: Tensor) -> Tensor:
        h, scale = as_floating(x), math.sqrt(self.pixels) / 3
        for w in self.W:
            padded = functional.pad(h, (1, 1, 1, 1), mode="circular")
            h = self.activation(functional.conv2d(padded, w.to(h.dtype)) * scale)
            if self.pooling == "average":
                h = functional.avg_pool2d(h, [min(side, 2) for side in h.shape[2:]])
            scale = 1 / math.sqrt(9 * len(w))
        h = h.mean((2, 3)) if self.pooling == "global" else h.flatten(1)
        return functional.linear(h, self.a.to(h.dtype)) / math.sqrt(h.shape[1])


def give_outputs(net: nn.Module, count: int, seed: int, entries: Entries) -> None:
    """Gives a built-in network `count` outputs to train, each with a read-out of its own.

    Its method `ntk` is for one output, so take `empirical_ntk` from then on.
    """
    assert isinstance(net, TwoLayerNet | MLP | CNN)
    if count > 1:
        a, seed = net.a, derive(seed, "outputs")
        drawn, _ = _draw_layer(count, len(a), seed, entries, a.device)
        net.a = nn.Parameter(drawn.detach().T.contiguous().to(a))
        if isinstance(net, MLP) and net.bias_std:
            bias = _draw_vector(count, derive(seed, "bias"), a.device)
            net.b[len(net.W)] = nn.Parameter(bias.detach().to(a))


def wide_axes(net: nn.Module) -> dict[str, int]:
    """How many axes of a built-in network's parameters grow with its width, where not one does."""
    depth = len(getattr(net, "widths", [0]))
    return {f"W.{layer}": 2 for layer in range(1, depth)} | {f"b.{depth}": 0}
