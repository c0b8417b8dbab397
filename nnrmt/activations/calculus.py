"""An activation as a mathematical object: its values, its slope, and its smooth pieces.

A user's own function is first wrapped in `CustomFunction`, which checks it before it is trusted.
"""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.errors import AccuracyWarning, InputError, cause_of
from nnrmt.numerics.quadrature import (
    Function,
    Piecewise,
    find_breaks,
    gaussian_radius,
    gaussian_rule,
    legendre_rule,
)
from nnrmt.numerics.randomness import gaussian
from nnrmt.numerics.tensors import CPU

Kind = tuple[torch.dtype, torch.device]
_STEP = 1e-8  # of a one-sided difference in float64


class Calculus:
    """The function σ = (raw − raw_mean)/raw_std, or `raw` itself, with its slope and its pieces.

    This is not an `nn.Module`, so many networks can share one analysis of the function.
    """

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

    def attached_slope(self, z: Tensor) -> Tensor:
        """σ′(z), through which a gradient passes. Where either is not defined it is 0."""
        return _Slope.apply(z, self)

    def curvature(self, z: Tensor) -> Tensor:
        """σ″(z) between the kinks. Where torch has none, as for hardsigmoid, it is a difference."""
        with torch.enable_grad():
            leaf = z.detach().requires_grad_()
            try:
                (slope,) = torch.autograd.grad(self.value(leaf).sum(), leaf, create_graph=True)
                return torch.autograd.grad(slope.sum(), leaf)[0]
            except RuntimeError:
                below, at, above = (self.slope(z + step) for step in (-_STEP, 0, _STEP))
        left, right = at - below, above - at
        return torch.where(left.abs() < right.abs(), left, right) / _STEP  # the side with no kink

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
        """Refuse a σ′ that does not integrate back to σ, as at a jump or past a detach()."""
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


class _Slope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, sigma: Calculus) -> Tensor:
        ctx.sigma = sigma
        ctx.save_for_backward(z)
        # A checkpoint around this call would otherwise take the slope's own graph for part of it.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            return sigma.slope(z).nan_to_num_(0, 0, 0)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return cotangent * ctx.sigma.curvature(*ctx.saved_tensors).nan_to_num(0, 0, 0), None


class CustomFunction:
    """Calls `function` on a copy of its input, in case it works in place.

    A module is copied and frozen as it is now, so its parameters count as constants, and the
    caller's module is never moved to another dtype or device.

    It is probed in float64 on the CPU, where the theory calls it. If it then fails on another
    kind of tensor, as one does that uses SciPy or holds a CPU tensor, that kind is converted.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function).cpu().requires_grad_(False)
        self._moved: dict[Kind, nn.Module] = {}
        self._function, self._name, self._converted = function, name, set[Kind]()
        with torch.random.fork_rng(devices=[]):
            self._probe()

    def __call__(self, z: Tensor) -> Tensor:
        if (z.dtype, z.device) in self._converted:
            return self._as_probed(z)
        try:
            return self._values(z)
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError) or (z.is_cpu and z.dtype == torch.float64):
                raise
            values, cause = self._as_probed(z), cause_of(error)
        self._converted.add((z.dtype, z.device))
        message = f"activation={self._name} fails on {z.dtype} on {z.device} ({cause}), so it runs"
        warnings.warn(f"{message} in float64 on the CPU, which is slower.", stacklevel=2)
        return values

    def _as_probed(self, z: Tensor) -> Tensor:
        return self._values(z.cpu().double()).to(z.dtype).to(z.device)

    def _values(self, z: Tensor) -> Tensor:
        values = self._suited_to(z)(z.clone())
        if not isinstance(values, Tensor) or values.is_complex():
            raise TypeError(f"it returned {type(values).__name__}, not a real tensor")
        # A function may close over tensors that require gradients.
        return (values if z.requires_grad else values.detach()).to(z.dtype).to(z.device)

    def _suited_to(self, z: Tensor) -> Callable[..., Any]:
        if not isinstance(self._function, nn.Module):
            return self._function
        if (z.dtype, z.device) not in self._moved:
            with torch.inference_mode(False):
                moved = copy.deepcopy(self._function).to(z.dtype).to(z.device)
            self._moved[z.dtype, z.device] = moved
        return self._moved[z.dtype, z.device]

    def _probe(self) -> None:
        name, z = self._name, 2 * gaussian((24, 25), 0, "activation probe")
        some = z.flatten().argsort()[100:400:3]  # other neighbours, another range, other shapes
        try:
            values, again = self(z), self(z)
            parts = [self(z.flatten()[some].reshape(shape)) for shape in [(100,), (4, 5, 5)]]
        except Exception as error:
            raise InputError(
                f"activation={name} failed on a float64 tensor on the CPU, where the theory needs "
                f"it ({type(error).__name__}: {error}): give an entrywise function from a tensor "
                "of any shape to a tensor. One that holds tensors on a GPU must be an nn.Module, "
                "with them as its buffers."
            ) from error
        if not torch.allclose(values, again, rtol=0, atol=0, equal_nan=True):
            raise InputError(
                f"activation={name} is random, since two calls on one input differ: "
                "remove the noise, or call .eval() on the module."
            )
        if values.shape != z.shape or not all(
            part.numel() == len(some)
            and torch.allclose(part.flatten(), values.flatten()[some], 1e-5, 1e-6, equal_nan=True)
            for part in parts
        ):
            raise InputError(
                f"activation={name} is not entrywise: each output must depend on its own input "
                "alone. Put a layer that mixes entries in a custom model instead."
            )
