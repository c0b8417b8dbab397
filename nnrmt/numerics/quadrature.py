"""Gaussian integrals of piecewise smooth functions, by Gauss–Legendre rules between the breaks."""

import math

import numpy as np
import torch
from torch import Tensor

from nnrmt.numerics.piecewise import Piecewise
from nnrmt.numerics.tensors import CPU

_ORDER = 16
_NODES, _WEIGHTS = map(torch.from_numpy, np.polynomial.legendre.leggauss(_ORDER))
_HERMITE_NODES, _HERMITE_WEIGHTS = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(8))
# Takes the Legendre moments of a function to the nodal values of its projection.
_MOMENTS_TO_VALUES = (torch.arange(_ORDER, device=CPU)[:, None] + 0.5) * torch.from_numpy(
    np.polynomial.legendre.legvander(_NODES.numpy(), _ORDER - 1).T
)


def legendre_rule(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes and weights of shape (panels, 16)."""
    half = ((high - low) / 2)[:, None]
    return low[:, None] + half * (_NODES + 1), half * _WEIGHTS


def density(xi: Tensor) -> Tensor:
    return xi.square().mul_(-0.5).exp_().div_(math.sqrt(2 * math.pi))


def gaussian_rule(cuts: Tensor, radius: float, step: float = 3.0) -> tuple[Tensor, Tensor, Tensor]:
    """A rule for E g(ξ) for each row of `cuts`, with panels that end at that row's cuts.

    Returns the row that owns each panel, and nodes and weights of shape (panels, 16).
    """
    count = math.ceil(2 * radius / step) + 1
    regular = torch.linspace(-radius, radius, count, dtype=cuts.dtype, device=CPU)
    inside = cuts.nan_to_num(radius).clamp(-radius, radius)
    edges = torch.cat([inside, regular.expand(len(cuts), -1)], dim=1).sort().values
    owner, panel = (edges.diff() > 0).nonzero(as_tuple=True)
    nodes, weights = legendre_rule(edges[owner, panel], edges[owner, panel + 1])
    return owner, nodes, weights * density(nodes)


def gaussian_means(f: Piecewise, mean: Tensor, std: Tensor) -> Tensor:
    """E f(mean + std·ξ), entry by entry."""
    # Within one piece f is a polynomial of degree 15, for which eight Hermite nodes are exact.
    values = f.function(mean[:, None] + std[:, None] * _HERMITE_NODES)
    means = values @ (_HERMITE_WEIGHTS / _HERMITE_WEIGHTS.sum())
    first = torch.searchsorted(f.breaks, mean - f.radius * std)
    count = torch.searchsorted(f.breaks, mean + f.radius * std) - first
    (split,) = count.nonzero(as_tuple=True)
    most = int(count.max())
    for batch in split.split(max(2**14 // (most + 6), 1)) if most else ():
        met = (first[batch, None] + torch.arange(most, device=CPU)).clamp_max(len(f.breaks) - 1)
        centre, spread = mean[batch, None], std[batch, None]
        cuts = (f.breaks[met] - centre) / spread
        owner, nodes, weights = gaussian_rule(cuts, f.radius, step=4.5)  # still good to 1e-13
        parts = (f.function(centre[owner] + spread[owner] * nodes) * weights).sum(1)
        means[batch] = means.new_zeros(len(batch)).index_add_(0, owner, parts)
    return means


def hermite_coefficients(f: Piecewise, scales: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """E f(sξ)h_k(ξ) for k < count, of shape (count, scales), and E f(sξ)², for each scale s.

    All the scales share one grid, fine enough for the last polynomial, so that the coefficients
    are a single matrix product.
    """
    panels = 2 * math.ceil(f.radius * math.sqrt(count + 20) / 6)
    edges = torch.linspace(-f.radius, f.radius, panels + 1, dtype=torch.float64, device=CPU)
    nodes, weights = legendre_rule(edges[:-1], edges[1:])
    batch = max(2**17 // (panels + 8 * len(f.breaks)), 1)
    parts = [_project(f, some, edges) for some in scales.split(batch)]
    values, squares = torch.cat([v for v, _ in parts]), torch.cat([s for _, s in parts])

    xi = nodes.flatten()
    previous, current = torch.zeros_like(xi), (weights * density(nodes)).flatten()
    coefficients = []
    for orders in torch.arange(count, device=CPU).split(256):
        weighted = []
        for k in orders.tolist():  # √(k+1) h_{k+1} = ξ h_k − √k h_{k−1}
            weighted.append(current)
            following = (xi * current).sub_(previous, alpha=math.sqrt(k)).div_(math.sqrt(k + 1))
            previous, current = current, following
        coefficients.append(torch.stack(weighted) @ values.T)
    return torch.cat(coefficients), squares


def _project(f: Piecewise, scales: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    """f(sξ) at the nodes of the shared grid, of shape (scales, nodes), and E f(sξ)².

    On a panel that one of its breaks cuts, f is replaced by its projection on the polynomials
    of degree 15, which has the same integral against anything that the grid resolves.
    """
    nodes, weights = legendre_rule(edges[:-1], edges[1:])
    values = f.function(scales[:, None, None] * nodes)
    step = edges[1] - edges[0]
    cuts = f.breaks / scales[:, None]
    sharp = (2 * f.spans < step * scales[:, None]) & (cuts.abs() < f.radius)
    row, cut = sharp.nonzero()[:, 0], cuts[sharp]
    panel = torch.searchsorted(edges, cut, right=True) - 1
    values[row, panel] = 0
    squares = values.square().flatten(1) @ (weights * density(nodes)).flatten()
    if not len(cut):
        return values.flatten(1), squares

    # Each cut ends a piece, and the last cut in a panel also starts one.
    first = torch.ones_like(cut, dtype=torch.bool)
    first[1:] = (row.diff() != 0) | (panel.diff() != 0)
    last = first.roll(-1)
    low = torch.cat([torch.where(first, edges[panel], cut.roll(1)), cut[last]])
    high = torch.cat([cut, edges[panel[last] + 1]])
    wide = high > low
    row, panel = torch.cat([row, row[last]])[wide], torch.cat([panel, panel[last]])[wide]
    nodes, weights = legendre_rule(low[wide], high[wide])
    pieces = f.function(scales[row, None] * nodes)
    squares.index_add_(0, row, (pieces.square() * weights * density(nodes)).sum(1))

    local = 2 * (nodes - edges[panel, None]) / step - 1
    previous, current, moments = torch.zeros_like(pieces), pieces * weights * (2 / step), []
    for k in range(_ORDER):  # (k+1) P_{k+1} = (2k+1) t P_k − k P_{k−1}
        moments.append(current.sum(1))
        previous, current = current, ((2 * k + 1) * local * current - k * previous) / (k + 1)
    values.index_put_((row, panel), torch.stack(moments, 1) @ _MOMENTS_TO_VALUES, accumulate=True)
    return values.flatten(1), squares
