"""Arc-cosine kernels (Cho and Saul, 2009): ReLU, its relatives, and their derivatives."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nnrmt.numerics.piecewise import Piecewise
from nnrmt.theory.pairs.geometry import Pairs

_MEAN_ABS = math.sqrt(2 / math.pi)  # E|ξ|
_POINTS_PER_OCTAVE = 64


@dataclass(frozen=True)
class HalfLines:
    """f(z) = constant + step·sign(z) + slope·z + fold·|z|, with f(0) = `at_zero`."""

    constant: float
    step: float
    slope: float
    fold: float
    at_zero: float

    @classmethod
    def fit(cls, f: Piecewise, scale: float) -> "HalfLines | None":
        """f in this form, if it has it as far as a Gaussian of this scale reaches.

        The breaks of f need be known only near 0: a polynomial of degree 15 that is affine at 16
        points is affine, and farther out the points are as dense as a search for breaks has them.
        """
        reach = f.radius * scale or 1.0
        if f.breaks[f.breaks.abs() < reach].count_nonzero():
            return None
        octaves = math.ceil(math.log2(max(reach / 8, 2)))
        count = octaves * _POINTS_PER_OCTAVE
        side = reach * torch.logspace(-octaves, 0, count, base=2, dtype=torch.float64, device="cpu")
        z = torch.stack([-side, side])
        values = f.function(z)
        left, right = f.function(z.new_tensor([-1e-200, 1e-200])).tolist()
        constants = values.new_tensor([[left], [right]])
        slopes = (values[:, -1:] - constants) / z[:, -1:]
        size = values.abs().amax(0) + constants.abs().max()
        if not ((constants + slopes * z - values).abs() <= 1e-14 * size).all():
            return None
        down, up = slopes.flatten().tolist()
        levels = z.new_tensor([right + left, right - left]) / 2
        constant, step = torch.where(levels.abs() > 1e-15 * size[0], levels, 0).tolist()
        at_zero = float(f.function(z.new_zeros(1)))
        return cls(constant, step, (up + down) / 2, (up - down) / 2, at_zero)

    def means(self, scales: Tensor) -> Tensor:
        """E f(sξ) for each scale s."""
        return torch.where(scales > 0, self.constant + self.fold * _MEAN_ABS * scales, self.at_zero)

    def pair_means(self, pairs: Pairs) -> Tensor:
        """Even and odd parts are uncorrelated, which leaves these terms."""
        s, t = pairs.left, pairs.right
        if self.fold:
            folded = torch.addcmul(pairs.sines, pairs.cosines, pairs.arcsines)
            total = pairs.covariances * self.slope**2
            total.addcmul_(folded, pairs.products, value=self.fold**2 * 2 / math.pi)
        elif self.slope or not self.step:
            total = pairs.covariances * self.slope**2
        else:
            return self._add_levels(pairs.arcsines * (self.step**2 * 2 / math.pi), s, t)
        if self.step:
            total.add_(pairs.arcsines, alpha=self.step**2 * 2 / math.pi)
            total.addcmul_(s + t, pairs.cosines, value=self.step * self.slope * _MEAN_ABS)
        return self._add_levels(total, s, t)

    def _add_levels(self, total: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """Adds E f(u) E f(v), less the product of the means of fold·|z|, which `total` has."""
        ramp = self.fold * _MEAN_ABS
        if self.at_zero == self.constant or (s.all() and t.all()):
            if self.constant and ramp:
                total.add_(s, alpha=self.constant * ramp).add_(t, alpha=self.constant * ramp)
            return total.add_(self.constant**2) if self.constant else total
        return total.addcmul_(self.means(s), self.means(t)).addcmul_(s, t, value=-(ramp**2))
