"""`Activation`: a function σ, normalised, with its derivative and its Hermite coefficients."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnrmt.activations.builtin import BUILTIN
from nnrmt.activations.calculus import Calculus
from nnrmt.activations.custom import CustomFunction
from nnrmt.errors import InputError
from nnrmt.numerics.checks import finite, flag, one_of, whole
from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.numerics.tensors import CPU

ActivationLike = str | Callable[..., Any]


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
        """σ′(z), by autograd. Refused if σ jumps, since σ′ is then not a function."""
        self._calculus.require_derivative()
        return self._calculus.slope(as_floating(z))

    def hermite(self, degree: int) -> Tensor:
        """ζ_0, …, ζ_degree in float64, where ζ_k = E σ(ξ)He_k(ξ)/√k!."""
        count = whole("degree", degree, least=0) + 1
        one = torch.ones(1, dtype=torch.float64, device=CPU)
        return hermite_coefficients(self._calculus.piecewise(), one, count)[0][:, 0]

    @property
    def b(self) -> float:
        """ζ_1, which is E σ′(ξ)."""
        return float(self.hermite(1)[1])

    @property
    def a(self) -> float:
        """E σ′(ξ)²."""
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
    """What the kernels and the theory need of σ, beyond its public face."""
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
