"""`Activation`: a function σ, normalised, with its derivative and its Hermite coefficients.

The keyword arguments of the activations that have a name are their config keys.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nnrmt.activations.calculus import Calculus, CustomFunction
from nnrmt.errors import InputError
from nnrmt.numerics.checks import finite, flag, one_of, whole
from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.numerics.tensors import CPU

ActivationLike = str | Callable[..., Any]


def leaky_relu(z: Tensor, negative_slope: float = 0.01) -> Tensor:
    return functional.leaky_relu(z, negative_slope)


def cos(z: Tensor, frequency: float = 1.0) -> Tensor:
    return torch.cos(z if frequency == 1 else frequency * z)


def softplus(z: Tensor) -> Tensor:
    # At the default threshold of 20, torch's switch to the identity is a jump of 2e-9.
    return functional.softplus(z, threshold=40)


def elu(z: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.elu(z, alpha)


BUILTIN: dict[str, Callable[..., Tensor]] = {
    "relu": torch.relu,
    "leaky_relu": leaky_relu,
    "abs": torch.abs,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "arctan": torch.atan,
    "erf": torch.erf,
    "cos": cos,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "softplus": softplus,
    "elu": elu,
    "linear": torch.clone,
    "quadratic": torch.square,
}


class Activation(nn.Module):
    """An activation function, centred and scaled, with the constants that the theory needs of it.

    σ(z) = (f(z) − E f(ξ)) / std f(ξ) for ξ ~ N(0, 1), entry by entry. Wherever nnrmt takes an
    activation, a name or a bare function gets this treatment.

    Args:
        function: f, as a built-in name such as "relu", an entrywise callable or an `nn.Module`.
        normalize: If false, σ is f itself.
        kinks: Where to look for kinks and jumps. They are found numerically, so this matters only
            for a bump less than 0.002 wide.
        **arguments: Further keywords of f.

    Attributes:
        raw_mean: E f(ξ).
        raw_std: The standard deviation of f(ξ).
        second_moment: E σ(ξ)².

    Examples:
        >>> import torch, nnrmt
        >>> z = torch.tensor([-1.0, 1.0])
        >>> nnrmt.Activation(torch.relu)(z)
        tensor([-0.6833,  1.0295])
        >>> nnrmt.Activation(torch.relu, normalize=False)(z)
        tensor([0., 1.])
    """

    def __init__(
        self,
        function: ActivationLike,
        *,
        normalize: bool = True,
        kinks: Sequence[float] = (),
        **arguments: Any,
    ) -> None:
        super().__init__()
        self.name, self.normalize = _name_of(function), flag("normalize", normalize)
        places = tuple(finite("kinks", kink) for kink in np.ravel(kinks).tolist())
        if isinstance(function, str) and not arguments:
            self._calculus = _builtin(function, normalize, places)
        else:
            self._calculus = _analysed(function, normalize, places, arguments)
        self.raw_mean, self.raw_std = self._calculus.raw_mean, self._calculus.raw_std
        self.second_moment = 1.0 if normalize else self.raw_mean**2 + self.raw_std**2

    def extra_repr(self) -> str:
        return self.name if self.normalize else f"{self.name}, normalize=False"

    def forward(self, z: Tensor) -> Tensor:
        return self._calculus.value(as_floating(z))

    def derivative(self, z: Tensor) -> Tensor:
        """σ′(z), by autograd, and itself differentiable in z. A σ that jumps is refused."""
        self._calculus.require_derivative()
        z = as_floating(z)
        if z.requires_grad and torch.is_grad_enabled() and (values := self(z)).requires_grad:
            total = values.sum()
            return torch.autograd.grad(total, z, create_graph=True, materialize_grads=True)[0]
        return self._calculus.slope(z)

    def hermite(self, degree: int) -> Tensor:
        """ζ_0, …, ζ_degree in float64, where ζ_k = E σ(ξ)He_k(ξ)/√k!."""
        count = whole("degree", degree, least=0) + 1
        one = torch.ones(1, dtype=torch.float64, device=CPU)
        return hermite_coefficients(self._calculus.piecewise(), one, count)[0][:, 0]

    @property
    def b(self) -> float:
        """The first Hermite coefficient ζ_1 = E σ′(ξ), which Wang and Zhu call b_σ."""
        return float(self.hermite(1)[1])

    @property
    def a(self) -> float:
        """The mean square slope E σ′(ξ)², which Wang and Zhu call a_σ."""
        one = torch.ones(1, dtype=torch.float64, device=CPU)
        return float(hermite_coefficients(self._calculus.piecewise(derivative=True), one, 1)[1])

    @property
    def lipschitz(self) -> float:
        """sup |σ′|, or infinity if σ jumps or its slope keeps growing."""
        z = torch.linspace(-16, 16, 2**16, dtype=torch.float64, device=CPU)
        try:
            near, far = self.derivative(z).abs().max(), self._calculus.slope(4 * z).abs().max()
        except InputError:
            return math.inf
        return float(max(near, far)) if far < 1.01 * near else math.inf


def as_activation(activation: ActivationLike) -> Activation:
    return activation if isinstance(activation, Activation) else Activation(activation)


def calculus_of(activation: Activation) -> Calculus:
    """The slopes and smooth pieces of σ, which the kernels and the theory work with."""
    return activation._calculus


def as_floating(z: Tensor) -> Tensor:
    """A tensor, still on the autograd tape, with whole numbers in the default dtype."""
    z = z if isinstance(z, Tensor) else torch.as_tensor(z, device=CPU)
    return z if z.is_floating_point() else z.to(torch.get_default_dtype())


def _analysed(
    function: ActivationLike, normalize: bool, kinks: Sequence[float], arguments: dict[str, Any]
) -> Calculus:
    name, is_builtin = _name_of(function), isinstance(function, str)
    if isinstance(function, str):
        function = BUILTIN[one_of("activation", function, BUILTIN)]
    bound = functools.partial(function, **arguments) if arguments else function
    checked = CustomFunction(bound, name)
    return Calculus(bound if is_builtin else checked, name, normalize, kinks, is_builtin)


@functools.lru_cache(maxsize=64)
def _builtin(name: str, normalize: bool, kinks: tuple[float, ...]) -> Calculus:
    return _analysed(name, normalize, kinks, {})


def _name_of(function: ActivationLike) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    if isinstance(function, str):
        return function
    return getattr(function, "__name__", type(function).__name__)
