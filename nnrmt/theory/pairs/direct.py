"""E f(su)f(tv) by nested quadrature: over u, of f(su) times the mean of f(tv) given u."""

import torch
from torch import Tensor

from nnrmt.numerics.piecewise import Piecewise
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.quadrature import gaussian_means, gaussian_rule
from nnrmt.theory.pairs.polyline import Polyline

# The conditional mean rounds each kink over a few standard deviations, and panels end here.
_AROUND_A_KINK = torch.tensor([-7.0, -2.5, 2.5, 7.0], dtype=torch.float64, device="cpu")
_POLYLINE_SPEEDUP = 20


class DirectQuadrature:
    """The inner mean is in closed form if f is a polyline, as a clamp and its derivative are."""

    def __init__(self, f: Piecewise, largest_scale: float) -> None:
        self._f = f
        self._polyline = Polyline.fit(f, 2 * f.radius * largest_scale)

    def costs_less(self, count: int, terms: int) -> bool:
        """Whether `count` pairs cost less here than a series of more than `terms` terms would."""
        return count <= terms * (_POLYLINE_SPEEDUP if self._polyline else 1)

    def means(self, s: Tensor, t: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        """The mean of each pair, from four vectors on the CPU."""
        slope, blur = t * cosines, t * sines
        means, step = torch.empty_like(s), max(1024 // (len(self._f.breaks) + 2), 1)
        with progress_bar(len(s), "nearly parallel rows", "pairs") as bar:
            for batch in torch.arange(len(s), device="cpu").split(step):
                means[batch] = self._integrate(
                    s[batch, None], slope[batch, None], blur[batch, None]
                )
                bar.update(len(batch))
        return means

    def _integrate(self, s: Tensor, slope: Tensor, blur: Tensor) -> Tensor:
        """E f(su) f(slope·u + blur·ξ), for each row of the three columns."""
        f = self._f
        flanks = f.breaks[:, None] + blur[:, :, None] * _AROUND_A_KINK
        flanks = flanks.masked_fill((f.spans > 4 * blur)[:, :, None], torch.nan).flatten(1)
        cuts = torch.cat([f.breaks / s, f.breaks / slope, flanks / slope], dim=1)
        owner, u, weights = gaussian_rule(cuts, f.radius)
        mean, std = (slope[owner] * u).flatten(), blur[owner].expand_as(u).flatten()
        if self._polyline:
            given_u = torch.where(
                std > 0, self._polyline.gaussian_means(mean, std), f.function(mean)
            )
        else:
            given_u = gaussian_means(f, mean, std)
        parts = (f.function(s[owner] * u) * given_u.view_as(u) * weights).sum(1)
        return s.new_zeros(len(s)).index_add_(0, owner, parts)
