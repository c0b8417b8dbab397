"""E f(su)f(tv) by nested quadrature: over u, of f(su) times the mean of f(tv) given u."""

import torch
from torch import Tensor

from nnrmt.numerics.piecewise import Piecewise
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.quadrature import gaussian_means, gaussian_rule
from nnrmt.theory.pairs.geometry import Pairs

# The conditional mean rounds each kink over a few standard deviations, and panels end here.
_AROUND_A_KINK = torch.tensor([-7.0, -2.5, 2.5, 7.0], dtype=torch.float64)


def integrate_pairs(f: Piecewise, pairs: Pairs, rows: Tensor, columns: Tensor) -> Tensor:
    s, t = pairs.left[rows], pairs.right[columns]
    slope, blur = t * pairs.cosines[rows, columns], t * pairs.sines()[rows, columns]
    means = torch.empty_like(s)
    with progress_bar(len(rows), "nearly parallel rows", "pairs") as bar:
        for batch in torch.arange(len(rows)).split(max(1024 // (len(f.breaks) + 2), 1)):
            means[batch] = _integrate(f, s[batch, None], slope[batch, None], blur[batch, None])
            bar.update(len(batch))
    return means


def _integrate(f: Piecewise, s: Tensor, slope: Tensor, blur: Tensor) -> Tensor:
    """E f(su) f(slope·u + blur·ξ), for each row of the three columns."""
    flanks = f.breaks[:, None] + blur[:, :, None] * _AROUND_A_KINK
    flanks = flanks.masked_fill((f.spans > 4 * blur)[:, :, None], torch.nan).flatten(1)
    cuts = torch.cat([f.breaks / s, f.breaks / slope, flanks / slope], dim=1)
    owner, u, weights = gaussian_rule(cuts, f.radius)
    given_u = gaussian_means(f, (slope[owner] * u).flatten(), blur[owner].expand_as(u).flatten())
    parts = (f.function(s[owner] * u) * given_u.view_as(u) * weights).sum(1)
    return s.new_zeros(len(s)).index_add_(0, owner, parts)
