"""Gaussian expectations as functions that autograd can differentiate, by Price's theorem (1958).

For F = E f(u)f(v), where u and v have the standard deviations s and t and the covariance c,

    ∂F/∂c = E f′(u)f′(v),    ∂F/∂s = s·E f″(u)f(v),

with the derivatives of f taken as distributions. If f jumps, as ReLU's slope does, F falls in
proportion to the angle between u and v, so it has the tip of a cone where they are parallel. There
the angle is held fixed. That is exact on a kernel's diagonal, where it cannot change, and for two
equal samples it is the mean of the slopes in opposite directions.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnrmt.theory.gaussian.pairs import Pairs


class Slopes(NamedTuple):
    """∂F/∂c, ∂F/∂s and ∂F/∂t for each pair of a tile."""

    covariance: Tensor
    left: Tensor
    right: Tensor


class Integrals(ABC):
    """The Gaussian expectations of one function f. A subclass is one method of finding them."""

    def means(self, scales: Tensor) -> Tensor:
        """E f(sξ) for each scale s."""
        return _Means.apply(scales, self) if scales.requires_grad else self._means(scales)

    def pair_means(self, pairs: Pairs) -> Tensor:
        """E f(u)f(v) for each pair. On a kernel's diagonal, only the lower triangle counts."""
        if pairs.covariances.requires_grad or pairs.scales.requires_grad:
            return _PairMeans.apply(pairs.covariances, *pairs.tile.sides(pairs.scales), pairs, self)
        return self._pair_means(pairs)

    @abstractmethod
    def _means(self, scales: Tensor) -> Tensor: ...

    @abstractmethod
    def _pair_means(self, pairs: Pairs) -> Tensor: ...

    @abstractmethod
    def _slopes(self, scales: Tensor) -> Tensor:
        """The derivative of E f(sξ), which is s·E f″(sξ)."""

    @abstractmethod
    def _pair_slopes(self, pairs: Pairs) -> Slopes: ...


def standard_deviations(variances: Tensor) -> Tensor:
    """The roots of the variances. One that is 0 is at its minimum, and passes no gradient."""
    is_zero = variances <= 0
    return variances.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


class _Means(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scales: Tensor, integrals: Integrals) -> Tensor:
        ctx.scales, ctx.integrals = scales.detach(), integrals
        return integrals._means(ctx.scales).clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return cotangent * ctx.integrals._slopes(ctx.scales), None


class _PairMeans(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, c: Tensor, s: Tensor, t: Tensor, pairs: Pairs, f: Integrals) -> Tensor:
        ctx.pairs, ctx.integrals, ctx.shapes = pairs, f, (c.shape, s.shape, t.shape)
        return f._pair_means(pairs).detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        slopes = zip(ctx.integrals._pair_slopes(ctx.pairs), ctx.shapes, strict=True)
        return *((cotangent * slope).sum_to_size(shape) for slope, shape in slopes), None, None
