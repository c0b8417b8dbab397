"""Gaussian means, in closed form, of a function that is affine between its breaks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nnrmt.numerics.piecewise import Piecewise
from nnrmt.numerics.quadrature import density, legendre_rule

_MOST_BREAKS = 16


@dataclass(frozen=True)
class Polyline:
    """f(z) = constant + slope·z + Σ_j [z > b_j] (jumps_j + bends_j·(z − b_j)) at the breaks b."""

    constant: float
    slope: float
    breaks: Tensor
    jumps: Tensor
    bends: Tensor

    @classmethod
    def fit(cls, f: Piecewise, reach: float) -> "Polyline | None":
        """f in this form on ±reach, if it has it."""
        breaks = f.breaks[f.breaks.abs() < reach]
        if len(breaks) > _MOST_BREAKS or not reach:
            return None
        # Each piece is one polynomial of degree 15, so 16 points on it settle the matter.
        edges = torch.cat([breaks.new_tensor([-reach]), breaks, breaks.new_tensor([reach])])
        z = legendre_rule(edges[:-1], edges[1:])[0]
        values = f.function(z)
        slopes = (values[:, -1] - values[:, 0]) / (z[:, -1] - z[:, 0])
        constants = values[:, 0] - slopes * z[:, 0]
        misfit = constants[:, None] + slopes[:, None] * z - values
        if not misfit.abs().max() <= 1e-14 * values.abs().max():
            return None
        jumps = constants.diff() + slopes.diff() * breaks
        return cls(float(constants[0]), float(slopes[0]), breaks, jumps, slopes.diff())

    def gaussian_means(self, mean: Tensor, std: Tensor) -> Tensor:
        """E f(mean + std·ξ), entry by entry, for std > 0."""
        offsets = mean[:, None] - self.breaks
        scores = offsets / std[:, None]
        beyond = torch.special.ndtr(scores)
        ramps = offsets * beyond + std[:, None] * density(scores)
        return self.constant + self.slope * mean + beyond @ self.jumps + ramps @ self.bends
