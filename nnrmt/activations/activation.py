"""`Activation`: a function σ, normalised, with its derivative and its Hermite coefficients."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnrmt.activations.builtin import BUILTIN
from nnrmt.activations.custom import CustomFunction
from nnrmt.errors import AccuracyWarning, InputError
from nnrmt.numerics.checks import finite, flag, one_of, whole
from nnrmt.numerics.piecewise import Function, Piecewise, find_breaks, gaussian_radius
from nnrmt.numerics.quadrature import gaussian_rule, hermite_coefficients, legendre_rule

ActivationLike = str | Callable[..., Any]


class Activation(nn.Module):
    """σ(z) = (f(z) − E f(ξ)) / std f(ξ) for ξ ~ N(0, 1), or f itself if `normalize` is false.

    `function` is a built-in name, an entrywise callable or an `nn.Module`, and further keywords
    are passed to it. Kinks and jumps are found numerically; `kinks` only says where to look,
    which matters for a bump less than 0.002 wide.

    Attributes:
        raw_mean, raw_std: the mean and the standard deviation of f(ξ).
        second_moment: E σ(ξ)².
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
        self.name = _name_of(function)
        self.normalize = flag("normalize", normalize)
        self._kinks = [finite("kinks", kink) for kink in np.ravel(kinks).tolist()]
        self._is_builtin = isinstance(function, str)
        if isinstance(function, str):
            function = BUILTIN[one_of("activation", function, BUILTIN)]
        bound = functools.partial(function, **arguments) if arguments else function
        checked = CustomFunction(bound, self.name)
        self._raw: Function = bound if self._is_builtin else checked
        self._breaks: dict[tuple[bool, int], tuple[Tensor, Tensor, float]] = {}
        self._error_reported = 1e-5

        self._shift, self._gain = 0.0, 1.0
        self.raw_mean, self.raw_std = self._mean_and_std()
        if normalize:
            self._shift, self._gain = -self.raw_mean / self.raw_std, 1 / self.raw_std
        self.second_moment = 1.0 if normalize else self.raw_mean**2 + self.raw_std**2

    def extra_repr(self) -> str:
        return self.name if self.normalize else f"{self.name}, normalize=False"

    def forward(self, z: Tensor) -> Tensor:
        return self._normalized(self._raw(as_floating(z)))

    def derivative(self, z: Tensor) -> Tensor:
        """σ′(z), by autograd. Refused if σ jumps, since σ′ is then not a function."""
        self._piecewise(derivative=True)
        return self._slope(as_floating(z))

    def hermite(self, degree: int) -> Tensor:
        """ζ_0, …, ζ_degree in float64, where ζ_k = E σ(ξ)He_k(ξ)/√k!."""
        count = whole("degree", degree, least=0) + 1
        one = torch.ones(1, dtype=torch.float64)
        return hermite_coefficients(self._piecewise(), one, count)[0][:, 0]

    @property
    def b(self) -> float:
        """ζ_1, which is E σ′(ξ)."""
        return float(self.hermite(1)[1])

    @property
    def a(self) -> float:
        """E σ′(ξ)²."""
        one = torch.ones(1, dtype=torch.float64)
        return float(hermite_coefficients(self._piecewise(derivative=True), one, 1)[1])

    @property
    def lipschitz(self) -> float:
        """sup |σ′|, or infinity if σ jumps or its slope keeps growing."""
        z = torch.linspace(-16, 16, 2**16, dtype=torch.float64)
        try:
            near, far = self.derivative(z).abs().max(), self._slope(4 * z).abs().max()
        except InputError:
            return math.inf
        return float(max(near, far)) if far < 1.01 * near else math.inf

    def _normalized(self, raw: Tensor) -> Tensor:
        if not self.normalize:
            return raw
        # One pass over the values. The shift is a scalar on the CPU, which any device accepts.
        shift = torch.tensor(self._shift, dtype=raw.dtype, device="cpu")
        return torch.add(shift, raw, alpha=self._gain)

    def _value_and_slope(self, z: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """σ(z) and σ′(z)·weights, from one evaluation."""
        with torch.inference_mode(False), torch.enable_grad():
            leaf = (z.clone() if z.is_inference() else z.detach()).requires_grad_()
            raw = self._raw(leaf)
            if raw.requires_grad:
                # Differentiating a scalar spares the import of sympy that a cotangent triggers.
                (slope,) = torch.autograd.grad(raw.sum(), leaf, materialize_grads=True)
            else:
                slope = torch.zeros_like(z)
        return self._normalized(raw.detach()), slope * (self._gain * weights)

    def _slope(self, z: Tensor) -> Tensor:
        return self._value_and_slope(z, z.new_ones(()))[1].contiguous()

    def _defined_slope(self, z: Tensor) -> Tensor:
        """σ′ with 0 for an undefined σ′(0). Only a zero row meets it, and that has no gradient."""
        slope = self._slope(z)
        if slope.sum().isfinite():  # one quick pass for the usual case
            return slope
        return slope.masked_fill((z == 0) & ~slope.isfinite(), 0)

    def _piecewise(self, norm: float = 1.0, derivative: bool = False) -> Piecewise:
        """σ or σ′, ready to be integrated over inputs of up to this norm."""
        function = self._defined_slope if derivative else self.forward
        name = f"{'the derivative of ' * derivative}activation={self.name}"
        try:
            radius = gaussian_radius(function, norm, name)
            reach = 2 ** math.ceil(math.log2(max(radius * norm, 16)))
            if (derivative, reach) not in self._breaks:
                found = find_breaks(function, reach, self._kinks, name)
                if derivative:
                    self._check_derivative(found[0], self._piecewise(norm), reach)
                self._breaks[derivative, reach] = found
        except InputError as error:
            remedy = " It has no NTK; the CK alone (kernels=[ck]) needs no derivative."
            raise InputError(f"{error}{remedy * derivative}") from None
        except RuntimeError as error:
            if not derivative:
                raise
            raise InputError(
                f"autograd fails on activation={self.name} ({str(error).splitlines()[0]}): "
                "write it with differentiable torch operations, or use kernels=[ck]."
            ) from error
        breaks, spans, accuracy = self._breaks[derivative, reach]
        if accuracy > self._error_reported:
            self._error_reported = accuracy
            message = f"{name} is noisy or singular: its integrals may err by {accuracy:.0e}."
            warnings.warn(message, AccuracyWarning, stacklevel=2)
        return Piecewise(function, breaks, spans, radius, accuracy)

    def _mean_and_std(self) -> tuple[float, float]:
        f = self._piecewise()
        _, nodes, weights = gaussian_rule(f.breaks[None], f.radius)
        values = f.function(nodes)
        mean = float((weights * values).sum())
        std = float((weights * (values - mean).square()).sum().sqrt())
        if std <= 1e-12 * abs(mean):
            raise InputError(
                f"activation={self.name} is constant, so it has no kernel: "
                "give a function that varies with its input."
            )
        return (0.0 if abs(mean) < 1e-14 * std else mean), std

    def _check_derivative(self, slope_breaks: Tensor, f: Piecewise, reach: float) -> None:
        """Autograd's σ′ must integrate back to σ. It does not at a jump, or past a detach()."""
        regular = torch.linspace(-reach, reach, 65, dtype=torch.float64)
        edges = torch.cat([slope_breaks, f.breaks, regular]).clamp(-reach, reach).unique()
        # Comparing from the middle of one piece to the next keeps clear of the jumps themselves.
        middles = (edges[:-1] + edges[1:]) / 2
        rise = torch.zeros(len(middles) - 1, dtype=torch.float64)
        for low, high in [(middles[:-1], edges[1:-1]), (edges[1:-1], middles[1:])]:
            nodes, weights = legendre_rule(low, high)
            rise += (self._slope(nodes) * weights).nansum(1)
        values = self(middles)
        size = values.abs()[1:] + self._gain * self.raw_std
        missed = (values.diff() - rise).abs() / size
        if missed.max() > max(1e-5, 4 * f.error):
            where = round(float(edges[1 + missed.argmax()]), 3) + 0.0
            raise InputError(
                f"activation={self.name} jumps near z = {where:g}, or autograd misses its slope "
                "there, so E σ′² is infinite or wrong."
            )


def as_activation(activation: ActivationLike) -> Activation:
    if isinstance(activation, Activation):
        return activation
    return _named(activation) if isinstance(activation, str) else Activation(activation)


def as_floating(z: Tensor) -> Tensor:
    """A tensor, still on the autograd tape, with whole numbers in the default dtype."""
    z = torch.as_tensor(z)
    return z if z.is_floating_point() else z.to(torch.get_default_dtype())


@functools.cache
def _named(name: str) -> Activation:
    return Activation(name)


def _name_of(function: ActivationLike) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    if isinstance(function, str):
        return function
    return getattr(function, "__name__", type(function).__name__)
