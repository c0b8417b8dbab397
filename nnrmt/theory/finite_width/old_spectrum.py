"""The law of a kernel's eigenvalues, from its effective dimension N(λ) at real ridges.

The law is taken as MP(n/p) ⊠ ν, where p counts the features. That has N = Σ x/(x + κ) over ν's
atoms x, for κ = λ/(1 − N/p). So ν is the limit's spectrum, stretched smoothly by rank until it
gives the N of the equations. With one layer of Gaussian features there is nothing to stretch.
"""

import math

import numpy as np
from scipy.optimize import least_squares

from nnrmt.numerics.spectra import rounding_floor
from nnrmt.theory.answers import require
from nnrmt.theory.finite_width.bounds import require_calm, require_gaussian
from nnrmt.theory.finite_width.curves import Curve
from nnrmt.theory.finite_width.kernel import Kernel
from nnrmt.theory.finite_width.regression import Solution
from nnrmt.theory.laws import DeformedMarchenkoPastur, Law

_SWEEPS = 45
_KNOTS = 9
_SPACING = 1.0  # of log λ
_ACCURACY = 3e-5  # of N/n


class LawCurve(Curve[Law]):
    quantity = "law"

    def _answer(self, kernel: Kernel, width: int) -> Law:
        is_tried = not kernel.unevenness or kernel.depth == 1
        require(is_tried, "the equations miss a deep NTK's law", "by up to 0.1 in simulations")
        self._budget.spend(kernel, _SWEEPS)
        return _law_of(kernel)


def _law_of(kernel: Kernel) -> Law:
    n, values = kernel.n, kernel.eigenpairs[0].numpy()
    atoms = values[values > rounding_floor(values[-1], n)]
    require(len(atoms) > 0, "the expected kernel is 0", "no neuron responds to these rows")
    features = min(kernel.features, 100 * n)
    ridges = _ridges(atoms[-features:])
    dimensions, state = np.empty_like(ridges), None
    for index, ridge in enumerate(ridges):
        solution = Solution(kernel, ridge, state, tolerance=1e-3)
        dimensions[index], state = solution.dimension, solution.state
    require_calm(kernel.scatter(solution.resolvent), 0.04 if kernel.unevenness else 1.0)
    require_gaussian(kernel.displacement(solution.resolvent), 0.2)
    stretched, misfit = _stretched(atoms, ridges / (1 - dimensions / features), dimensions, n)
    require(misfit < 5e-3, "no smooth law fits the equations", f"they differ by {misfit:.2g}")
    return DeformedMarchenkoPastur(np.r_[np.zeros(n - len(atoms)), stretched], n / features)


def _ridges(atoms: np.ndarray) -> np.ndarray:
    """From the top of the bulk to well below it."""
    low, high = np.quantile(atoms, [0.02, 0.98]) * [0.03, 3]
    low = max(low, 1e-7 * atoms.mean())
    return np.geomspace(high, low, math.ceil(math.log(high / low) / _SPACING) + 1)


def _stretched(
    atoms: np.ndarray, kappas: np.ndarray, dimensions: np.ndarray, n: int
) -> tuple[np.ndarray, float]:
    """The atoms times exp(a broken line in their rank), and the largest misfit of N/n."""
    ranks, knots = np.linspace(0, 1, len(atoms)), np.linspace(0, 1, _KNOTS)
    hats = np.stack([np.interp(ranks, knots, unit) for unit in np.eye(_KNOTS)], axis=1)

    def misfits(logs: np.ndarray) -> np.ndarray:
        x = atoms * np.exp(hats @ logs)
        return ((x / (x + kappas[:, None])).sum(1) - dimensions) / n

    def penalised(logs: np.ndarray) -> np.ndarray:
        return np.r_[misfits(logs) / _ACCURACY, 5 * np.diff(logs, 2), np.diff(logs)]

    logs = least_squares(penalised, np.linspace(-0.1, 0.1, _KNOTS), bounds=(-20, 5)).x
    return atoms * np.exp(hats @ logs), float(np.abs(misfits(logs)).max())
