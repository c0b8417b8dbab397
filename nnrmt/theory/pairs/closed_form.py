"""Arc-cosine kernels (Cho and Saul, 2009): ReLU, its relatives, and their derivatives."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nnrmt.numerics.piecewise import Piecewise
from nnrmt.theory.pairs.geometry import PairMeans, Pairs

_MEAN_ABS = math.sqrt(2 / math.pi)  # E|ξ|


@dataclass(frozen=True)
class HalfLines:
    """f(z) = constant + step·sign(z) + slope·z + fold·|z|, with f(0) = `at_zero`."""

    constant: float
    step: float
    slope: float
    fold: float
    at_zero: float

    @classmethod
    def fit(cls, f: Piecewise) -> "HalfLines | None":
        """f in this form, if it has it."""
        if f.breaks.count_nonzero():
            return None
        # Each side is one polynomial of degree 15, so 16 points on it settle the matter.
        side = torch.arange(1.0, 17.0, dtype=torch.float64)
        z = torch.cat([side, -side, side.new_zeros(1)])
        values = f.function(z)
        basis = torch.stack([z**0, z.sign(), z, z.abs()], dim=1)[:-1]
        fit = torch.linalg.lstsq(basis, values[:-1, None], driver="gels").solution[:, 0]
        noise = 1e-14 * values.abs().max()
        if not (basis @ fit - values[:-1]).abs().max() <= noise:
            return None
        constant, step, slope, fold = torch.where(fit.abs() > noise, fit, 0).tolist()
        return cls(constant, step, slope, fold, float(values[-1]))

    def pair_means(self, pairs: Pairs) -> PairMeans:
        one, zero = pairs.left.new_ones(()), pairs.left.new_zeros(())
        return PairMeans(
            self._mean(pairs.left[:, None], pairs.right, pairs.cosines, pairs.sines()),
            self._mean(pairs.left, pairs.left, one, zero),
            self._mean(pairs.right, pairs.right, one, zero),
        )

    def _mean(self, s: Tensor, t: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
        """Even and odd parts are uncorrelated, which leaves these terms."""
        arcsine = torch.atan2(cosine, sine)
        total = self._expectation(s) * self._expectation(t)
        if self.slope or self.fold:
            folded = (2 / math.pi) * (sine + cosine * arcsine - 1)
            total += s * t * (self.slope**2 * cosine + self.fold**2 * folded)
        if self.step:
            total += self.step**2 * (2 / math.pi) * arcsine * ((s > 0) & (t > 0))
            total += self.step * self.slope * _MEAN_ABS * (s + t) * cosine
        return total

    def _expectation(self, s: Tensor) -> Tensor:
        return torch.where(s > 0, self.constant + self.fold * _MEAN_ABS * s, self.at_zero)
