"""An activation as a mathematical object: its values, its slope, and its smooth pieces."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from nnrmt.errors import AccuracyWarning, InputError
from nnrmt.numerics.piecewise import Function, Piecewise, find_breaks, gaussian_radius
from nnrmt.numerics.quadrature import gaussian_rule, legendre_rule
from nnrmt.numerics.tensors import CPU


class Calculus:
    """σ = (raw − raw_mean)/raw_std, or `raw` itself. It is no module, so networks can share it."""

    def __init__(
        self, raw: Function, name: str, normalize: bool, kinks: Sequence[float], is_builtin: bool
    ) -> None:
        self.raw, self.name, self.normalize, self.is_builtin = raw, name, normalize, is_builtin
        self._kinks = list(kinks)
        self._breaks: dict[tuple[bool, float], tuple[Tensor, Tensor, float]] = {}
        self._error_reported = 1e-5

        self._shift, self._gain = 0.0, 1.0
        self.raw_mean, self.raw_std = self._mean_and_std()
        if normalize:
            self._shift, self._gain = -self.raw_mean / self.raw_std, 1 / self.raw_std

    def value(self, z: Tensor) -> Tensor:
        return self._normalized(self.raw(z))

    def value_and_slope(self, z: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """σ(z) and σ′(z)·weights, from one evaluation."""
        with torch.inference_mode(False), torch.enable_grad():
            leaf = (z.clone() if z.is_inference() else z.detach()).requires_grad_()
            raw = self.raw(leaf)
            if raw.requires_grad:
                # Differentiating a scalar spares the import of sympy that a cotangent triggers.
                (slope,) = torch.autograd.grad(raw.sum(), leaf, materialize_grads=True)
            else:
                slope = torch.zeros_like(z)
        return self._normalized(raw.detach()), slope * (self._gain * weights)

    def slope(self, z: Tensor) -> Tensor:
        return self.value_and_slope(z, z.new_ones(()))[1].contiguous()

    def piecewise(self, norm: float = 1.0, derivative: bool = False) -> Piecewise:
        """σ or σ′, ready to be integrated over inputs of up to this norm."""
        function = self._defined_slope if derivative else self.value
        name = f"{'the derivative of ' * derivative}activation={self.name}"
        try:
            radius = gaussian_radius(function, norm, name)
            reach = 2.0 ** math.ceil(math.log2(max(radius * norm, 16)))
            if (derivative, reach) not in self._breaks:
                found = find_breaks(function, reach, self._kinks, name)
                if derivative:
                    self._check_derivative(found[0], self.piecewise(norm), reach)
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

    def require_derivative(self) -> None:
        """Refuse a σ that jumps, since σ′ is then not a function."""
        self.piecewise(derivative=True)

    def _normalized(self, raw: Tensor) -> Tensor:
        if not self.normalize:
            return raw
        # One pass over the values. The shift is a scalar on the CPU, which any device accepts.
        shift = torch.tensor(self._shift, dtype=raw.dtype, device=CPU)
        return torch.add(shift, raw, alpha=self._gain)

    def _defined_slope(self, z: Tensor) -> Tensor:
        """σ′ with 0 for an undefined σ′(0). Only a zero row meets it, and that has no gradient."""
        slope = self.slope(z)
        if slope.sum().isfinite():  # one quick pass for the usual case
            return slope
        return slope.masked_fill((z == 0) & ~slope.isfinite(), 0)

    def _mean_and_std(self) -> tuple[float, float]:
        f = self.piecewise()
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
        regular = torch.linspace(-reach, reach, 65, dtype=torch.float64, device=CPU)
        edges = torch.cat([slope_breaks, f.breaks, regular]).clamp(-reach, reach).unique()
        # Comparing from the middle of one piece to the next keeps clear of the jumps themselves.
        middles = (edges[:-1] + edges[1:]) / 2
        rise = middles.new_zeros(len(middles) - 1)
        for low, high in [(middles[:-1], edges[1:-1]), (edges[1:-1], middles[1:])]:
            nodes, weights = legendre_rule(low, high)
            rise += (self.slope(nodes) * weights).nansum(1)
        values = self.value(middles)
        size = values.abs()[1:] + self._gain * self.raw_std
        missed = (values.diff() - rise).abs() / size
        if missed.max() > max(1e-5, 4 * f.error):
            where = round(float(edges[1 + missed.argmax()]), 3) + 0.0
            raise InputError(
                f"activation={self.name} jumps near z = {where:g}, or autograd misses its slope "
                "there, so E σ′² is infinite or wrong."
            )
