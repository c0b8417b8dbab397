"""Gaussian integrals of a black-box function, by Gauss–Legendre rules between its kinks and jumps.

`find_breaks` finds the pieces on which the function is smooth. A piece is *resolved* if a
polynomial of degree 15 matches the function on it. Unresolved pieces are halved until they are
resolved or vanish, and neighbours are then joined again wherever one polynomial serves both. What
is left are the breaks that a quadrature rule must respect.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.tensors import CPU

Function = Callable[[Tensor], Tensor]

_POINTS = -np.cos(np.linspace(0, np.pi, 33))
_BASIS = chebyshev.chebvander(_POINTS, 15)
_FIT = np.linalg.pinv(_BASIS)
_TOLERANCES = (1e-12, 1e-9, 1e-6, 1e-3, 1e-2)  # the later ones are for rounding noise
_NARROWEST = 2.0**-46
_MOST_UNRESOLVED = 2**14
_MOST_JUMPS = 2**9  # any more are the steps of a low precision, and count as noise
_LEAST_RADIUS = 8.5
_LARGEST_SCALE = 1e140  # beyond it, squares soon overflow float64

_ORDER = 16
_NODES, _WEIGHTS = map(torch.from_numpy, np.polynomial.legendre.leggauss(_ORDER))
_HERMITE_NODES, _HERMITE_WEIGHTS = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(8))
# Takes the Legendre moments of a function to the nodal values of its projection.
_MOMENTS_TO_VALUES = (torch.arange(_ORDER, device=CPU)[:, None] + 0.5) * torch.from_numpy(
    np.polynomial.legendre.legvander(_NODES.numpy(), _ORDER - 1).T
)


@dataclass(frozen=True)
class Piecewise:
    """A function f with what it takes to integrate f(sξ) against the Gaussian density.

    breaks: the sorted ends of the resolved pieces.
    spans: for each break, the length of a resolved interval around it; 0 at a kink or a jump.
    radius: the |ξ| beyond which f(sξ)² carries no Gaussian mass.
    error: the estimated relative error of the integrals.
    """

    function: Function
    breaks: Tensor
    spans: Tensor
    radius: float
    error: float


def gaussian_radius(function: Function, scale: float, name: str) -> float:
    """The |ξ| beyond which f(scale·ξ)² exp(−ξ²/2) is lost in rounding."""
    if not scale <= _LARGEST_SCALE:
        raise InputError(
            f"{name} gets inputs of norm {scale:.3g}, above the {_LARGEST_SCALE:g} that can be "
            "integrated in float64: scale the data down, or use fewer layers."
        )
    xi = np.arange(-38, 38, 0.125) + 0.0617  # off the points where formulas tend to be 0/0
    values = _evaluate(function, scale * xi)
    usable = np.isfinite(values)
    with np.errstate(divide="ignore"):
        mass = np.where(usable, 2 * np.log(np.abs(values)) - xi**2 / 2, -np.inf)
    radius = np.abs(xi[mass > mass.max() - 37]).max(initial=_LEAST_RADIUS)
    broken = xi[~usable & (np.abs(xi) < radius + 1)]
    if radius > 37 or (broken.size and radius > np.abs(broken).min() - 1 > _LEAST_RADIUS):
        raise InputError(
            f"{name} grows too fast to have a finite Gaussian variance on inputs of norm "
            f"{scale:.3g}: use a function that grows more slowly, or scale the data down."
        )
    if broken.size:
        raise _not_finite(name, scale * broken[np.abs(broken).argmin()])
    return float(radius)


def find_breaks(
    function: Function, reach: float, hints: Sequence[float], name: str
) -> tuple[Tensor, Tensor, float]:
    """The `breaks`, `spans` and `error` of `function` on [−reach, reach]."""
    for tolerance in _TOLERANCES:
        resolver = _Resolver(function, tolerance, name)
        edges = resolver.split(_first_edges(reach, hints))
        if edges is not None:
            edges = resolver.join(edges)
            breaks, spans = torch.from_numpy(edges[1:-1]), torch.from_numpy(resolver.spans(edges))
            return breaks, spans, max(tolerance, resolver.lost_mass)
    raise InputError(
        f"{name} is too rough to integrate on ±{reach:g}: it has thousands of kinks or "
        "oscillations there, or rounding noise above 1e-2. Smooth it, or scale the data down."
    )


def _first_edges(reach: float, hints: Sequence[float]) -> np.ndarray:
    """The starting grid, in which only a bump under 0.002 wide can hide near the origin.

    Its steps are 1/32 up to 8, and from there on 16 to the octave.
    """
    octaves = 2.0 ** np.arange(3, math.ceil(math.log2(reach)))
    right = np.r_[np.linspace(0, 8, 257), np.outer(octaves, np.linspace(1, 2, 17)).ravel()]
    return np.unique(np.r_[-right, right, [hint for hint in hints if abs(hint) < reach]]) + 0.0


def _evaluate(function: Function, z: np.ndarray) -> np.ndarray:
    return function(torch.from_numpy(z)).numpy()


def _not_finite(name: str, z: float) -> InputError:
    return InputError(
        f"{name} is NaN or infinite at z = {z:.3g}, so it has no finite Gaussian variance: "
        "define it on the whole real line."
    )


class _Resolver:
    def __init__(self, function: Function, tolerance: float, name: str) -> None:
        self._function, self._tolerance, self._name = function, tolerance, name
        z = np.linspace(-8, 8, 128)
        self._size = np.abs(_evaluate(function, z) * np.exp(-(z**2) / 8)).max()
        self.lost_mass = 0.0

    def split(self, edges: np.ndarray) -> np.ndarray | None:
        """Edges between which every piece is resolved or negligible; None if too many."""
        found, low, high = [edges], edges[:-1], edges[1:]
        while low.size:
            if low.size > _MOST_UNRESOLVED:
                return None
            # A narrow peak comes into view only now, and its rounding noise with it.
            mass = self._mass(low, high) * np.exp(-(low**2) / 4)
            self._size = max(self._size, math.sqrt(mass.max()))
            rough = ~self._resolved(low, high)
            vanished = rough & (high - low <= _NARROWEST * np.maximum(1, np.abs(low)))
            if vanished.any():
                self._write_off(low[vanished], high[vanished])
            low, high = low[rough & ~vanished], high[rough & ~vanished]
            middle = (low + high) / 2
            found.append(middle)
            low, high = np.r_[low, middle], np.r_[middle, high]
        edges = np.unique(np.concatenate(found))
        return edges if self._count_jumps(edges) <= _MOST_JUMPS else None

    def join(self, edges: np.ndarray) -> np.ndarray:
        """The fewest of `edges` that keep each piece resolved, at every point sampled so far."""
        z, values = self._sample(edges[:-1], edges[1:])

        def one_piece(first: int, last: int) -> bool:
            low, high = edges[first], edges[last]
            whole = self._sample(np.array([low]), np.array([high]))[1][0]
            fit = chebyshev.chebval((2 * z[first:last] - low - high) / (high - low), _FIT @ whole)
            return bool(np.abs(fit - values[first:last]).max() <= self._allowance(whole))

        kept = [0]
        while kept[-1] < len(edges) - 1:
            good, bad = kept[-1] + 1, len(edges)
            while bad - good > 1:  # gallop, then bisect
                trial = min(2 * good - kept[-1], (good + bad) // 2)
                good, bad = (trial, bad) if one_piece(kept[-1], trial) else (good, trial)
            kept.append(good)
        joined = edges[kept]
        # A vanished piece holds a jump, for which one break is enough.
        distinct = np.diff(joined) > 2 * _NARROWEST * np.maximum(1, np.abs(joined[1:]))
        return joined[np.r_[True, distinct]]

    def spans(self, edges: np.ndarray) -> np.ndarray:
        breaks, lengths = edges[1:-1], np.diff(edges)
        spans = np.zeros_like(breaks)
        for shrink in (4, 2, 1):
            span = np.minimum(lengths[:-1], lengths[1:]) / shrink
            spans = np.where(self._resolved(breaks - span / 2, breaks + span / 2), span, spans)
        return spans

    def _sample(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = ((low + high) / 2)[:, None] + ((high - low) / 2)[:, None] * _POINTS
        # Just inside the ends, so that a jump on an edge belongs to neither side.
        z[:, 0] = np.nextafter(low + 1e-15 * (high - low), high)
        z[:, -1] = np.nextafter(high - 1e-15 * (high - low), low)
        values = _evaluate(self._function, z)
        # One bad point, such as the 0/0 of sin(z)/z, has no mass: step off it.
        if not np.isfinite(values).all():
            aside = _evaluate(self._function, z + 1e-15 * (np.abs(z) + (high - low)[:, None]))
            values = np.where(np.isfinite(values), values, aside)
        if not np.isfinite(values).all():
            bad = z[~np.isfinite(values)]
            raise _not_finite(self._name, bad[np.abs(bad).argmin()])
        return z, values

    def _allowance(self, values: np.ndarray) -> np.ndarray:
        return self._tolerance * np.maximum(self._size, np.abs(values).max(axis=-1))

    def _resolved(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        values = self._sample(low, high)[1]
        misfit = np.abs(values @ _FIT.T @ _BASIS.T - values).max(axis=1)
        # Rounding the points themselves moves a steep function by this much.
        blur = 4 * np.ptp(values, axis=1) * np.spacing(np.abs(low)) / (high - low)
        return misfit <= self._allowance(values) + np.minimum(blur, 1e-3 * np.ptp(values, axis=1))

    def _count_jumps(self, edges: np.ndarray) -> int:
        """The number of jumps, both on the edges and inside the pieces that have vanished."""
        values = self._sample(edges[:-1], edges[1:])[1]
        on_edges = np.abs(values[1:, 0] - values[:-1, -1]) > self._allowance(values[1:])
        return int(on_edges.sum() + (~self._resolved(edges[:-1], edges[1:])).sum())

    def _mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Roughly ∫ f² on each piece, short of overflow."""
        typical = np.median(np.abs(self._sample(low, high)[1]), axis=1)
        return typical.clip(0, 1e80) ** 2 * (high - low)

    def _write_off(self, low: np.ndarray, high: np.ndarray) -> None:
        """Count the share of E f² on pieces too narrow to split. It is large only at a pole."""
        mass = self._mass(low, high)
        self.lost_mass += mass.sum() / self._size**2 if self._size else 0.0
        if self.lost_mass > 1e-3:
            raise InputError(
                f"{self._name} has a pole near z = {low[mass.argmax()]:.3g}, so it has no finite "
                "Gaussian variance: use a function that is bounded there."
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


def hermite(xi: Tensor, degree: int) -> Tensor:
    """Hermite's polynomial He(ξ) of degree 0, 1 or 2."""
    return xi**2 - 1 if degree == 2 else xi**degree


def gaussian_means(f: Piecewise, mean: Tensor, std: Tensor, degree: int = 0) -> Tensor:
    """E f(mean + std·ξ)·He(ξ), entry by entry, for Hermite's polynomial of degree 0, 1 or 2."""
    # A polynomial of mean 0 cancels the level of f, which is better taken away beforehand.
    level = f.function(mean)[:, None] if degree else mean.new_zeros(len(mean), 1)
    # Within one piece f is a polynomial of degree 15, for which eight Hermite nodes are exact.
    values = f.function(mean[:, None] + std[:, None] * _HERMITE_NODES) - level
    means = values @ (hermite(_HERMITE_NODES, degree) * _HERMITE_WEIGHTS / _HERMITE_WEIGHTS.sum())
    first = torch.searchsorted(f.breaks, mean - f.radius * std)
    count = torch.searchsorted(f.breaks, mean + f.radius * std) - first
    (split,) = count.nonzero(as_tuple=True)
    most = int(count.max())
    for batch in split.split(max(2**14 // (most + 6), 1)) if most else ():
        met = (first[batch, None] + torch.arange(most, device=CPU)).clamp_max(len(f.breaks) - 1)
        centre, spread = mean[batch, None], std[batch, None]
        cuts = (f.breaks[met] - centre) / spread
        owner, nodes, weights = gaussian_rule(cuts, f.radius, step=4.5)  # still good to 1e-13
        values = f.function(centre[owner] + spread[owner] * nodes)
        if degree:
            values = (values - level[batch][owner]) * hermite(nodes, degree)
        parts = (values * weights).sum(1)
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
