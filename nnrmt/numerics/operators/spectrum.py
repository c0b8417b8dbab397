"""The distribution of a kernel's eigenvalues, exact or estimated."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnrmt.numerics.spectra import require_gram
from nnrmt.numerics.tensors import as_array, warn_of_detaching

_HEAVY = 0.005  # the mass from which an eigenvalue is listed as an atom
_BINS = 50


class GaussRule(NamedTuple):
    """A quadrature rule for the spectrum. `settled` marks the nodes that are eigenvalues."""

    nodes: np.ndarray
    weights: np.ndarray
    settled: np.ndarray


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The distribution of a kernel's eigenvalues, with `cdf`, `pdf` and `atoms` as a law has.

    Attributes:
        atoms: (location, mass) of the much repeated eigenvalues, such as 0.
        error: the estimated Kolmogorov distance to the exact distribution; 0 if this is it.
        resolution: the size below which rounding hides an eigenvalue, which then counts as 0.
        eigenvalues: all n of them, ascending, if they are known exactly, or else None.

    Examples:
        >>> import torch, nnrmt
        >>> spectrum = nnrmt.ntk_operator(torch.nn.Linear(2, 1), torch.randn(30, 2)).spectrum()
        >>> spectrum.atoms[0]  # three parameters leave 27 of the 30 eigenvalues at zero
        (0.0, 0.9)
    """

    atoms: list[tuple[float, float]]
    error: float
    resolution: float
    eigenvalues: np.ndarray | None = field(repr=False)
    _knots: np.ndarray = field(repr=False)  # between which the mass is linear in log t
    _masses: np.ndarray = field(repr=False)  # up to each knot, without the atoms

    def cdf(self, t: ArrayLike) -> np.ndarray:
        """The share of the eigenvalues that are at most t.

        Examples:
            >>> import torch, nnrmt
            >>> x = torch.diag(torch.tensor([1.0, 2.0, 3.0, 4.0]))
            >>> op = nnrmt.ntk_operator(torch.nn.Linear(4, 1, bias=False), x)
            >>> op.spectrum().cdf([2, 10]).tolist()  # the eigenvalues are 1, 4, 9 and 16
            [0.25, 0.75]
        """
        t = _points(t)
        atoms = sum(mass * (t >= location) for location, mass in self.atoms)
        return np.minimum(_mass_up_to(t, self._knots, self._masses) + atoms, 1)

    def pdf(self, t: ArrayLike) -> np.ndarray:
        """The density at t, as a histogram with bins of equal mass. With the atoms, its mass is 1.

        Examples:
            >>> import torch, nnrmt
            >>> op = nnrmt.ntk_operator(torch.nn.Linear(99, 1), torch.randn(40, 99))
            >>> (op.spectrum().pdf([100, 1000]) > 0).tolist()
            [True, False]
        """
        t = _points(t)
        if len(np.unique(self._knots)) < 2:
            return np.zeros_like(t)
        levels = np.linspace(0, self._masses[-1], _BINS + 1)
        edges = np.unique(np.interp(levels, self._masses, self._knots))
        masses = np.r_[0, _mass_up_to(edges[1:], self._knots, self._masses)]
        return np.r_[0, np.diff(masses) / np.diff(edges), 0][np.searchsorted(edges, t)]

    def quantile(self, share: ArrayLike) -> np.ndarray:
        """The least value that has this share of the eigenvalues at or below it.

        Examples:
            >>> import torch, nnrmt
            >>> x = torch.diag(torch.tensor([1.0, 2.0, 3.0, 4.0]))
            >>> op = nnrmt.ntk_operator(torch.nn.Linear(4, 1, bias=False), x)
            >>> float(op.spectrum().quantile(0.6).round(3))
            9.0
        """
        locations = np.array([location for location, _ in self.atoms])
        points = np.unique(np.r_[self._knots, locations])
        before = self.cdf(points - 1e-12 * points - np.finfo(float).tiny)
        return np.interp(_points(share), np.c_[before, self.cdf(points)].ravel(), points.repeat(2))


def exact_spectrum(eigenvalues: np.ndarray, resolution: float) -> Spectrum:
    """The distribution of these eigenvalues, which are in ascending order."""
    n = len(eigenvalues)
    values = _resolved(eigenvalues, resolution)
    groups = np.split(values, np.flatnonzero(np.diff(values) > 1e-10 * values[1:]) + 1)
    heavy = [not group[0] or len(group) > max(1, _HEAVY * n) for group in groups]
    atoms = [(float(g[0]), len(g) / n) for g, atom in zip(groups, heavy, strict=True) if atom]
    rest = values[~np.repeat(heavy, list(map(len, groups)))]
    steps = np.arange(len(rest) + 1).repeat(2)[1:-1] / n
    return Spectrum(atoms, 0.0, resolution, eigenvalues, rest.repeat(2), steps)


def estimated_spectrum(
    rules: Sequence[GaussRule], resolution: float, error: float = 0.0
) -> Spectrum:
    """The mean of the distributions that the rules stand for."""
    nodes, weights, settled = (np.concatenate(part) for part in zip(*rules, strict=True))
    nodes = _resolved(nodes, resolution)
    atoms, spread = [], np.ones(len(nodes), bool)
    for group in _groups(nodes, settled | (nodes == 0), 8 * resolution):
        mass = float(weights[group].sum()) / len(rules)
        if mass > _HEAVY or not nodes[group[0]]:
            spread[group] = False
            atoms.append((float(nodes[group[weights[group].argmax()]]), mass))
    owners = np.repeat(np.arange(len(rules)), [len(rule.nodes) for rule in rules])
    curves = [spread & (owners == owner) for owner in range(len(rules))]
    knots = np.unique(nodes[spread])
    masses = np.mean([_mass_up_to(knots, nodes[i], _midway(weights[i])) for i in curves], axis=0)
    return Spectrum(atoms, error, resolution, None, knots, masses)


def _groups(values: np.ndarray, among: np.ndarray, gap: float) -> list[np.ndarray]:
    """The indices `among` the values, in ascending groups of those within `gap` of the next."""
    order = np.flatnonzero(among)[np.argsort(values[among])]
    groups = np.split(order, np.flatnonzero(np.diff(values[order]) > gap) + 1)
    return [group for group in groups if len(group)]


def _midway(weights: np.ndarray) -> np.ndarray:
    """The mass up to a node of a Gauss rule lies between the sums without it and with it."""
    masses = weights.cumsum() - weights / 2
    masses[:1], masses[-1:] = 0, weights.sum()
    return masses


def _mass_up_to(t: np.ndarray, knots: np.ndarray, masses: np.ndarray) -> np.ndarray:
    if not len(knots):
        return np.zeros_like(t)
    return np.interp(np.log(np.maximum(t, knots[0] / 2)), np.log(knots), masses, left=0)


def _resolved(values: np.ndarray, resolution: float) -> np.ndarray:
    require_gram(values.min(), values.max(), resolution)
    return np.where(values > resolution, values, 0)


def _points(t: ArrayLike) -> np.ndarray:
    warn_of_detaching("a spectrum's value", **{"the argument": t})
    return as_array(t, float)
