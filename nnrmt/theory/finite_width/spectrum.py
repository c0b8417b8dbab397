"""The law of a kernel's eigenvalues at a finite width, and their norm."""

import math

import numpy as np
from scipy.optimize import least_squares

from nnrmt.numerics.spectra import rounding_floor
from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.finite_width import diagnostics
from nnrmt.theory.finite_width.equations import MeanResolvent
from nnrmt.theory.finite_width.ladder import Ladder
from nnrmt.theory.finite_width.moments import FiniteKernel
from nnrmt.theory.laws import DeformedMarchenkoPastur, Law

_SWEEPS = 45  # that the general law usually takes, over all its ridges
_SPACING = 1.0  # of those ridges, in log λ
_KNOTS = 9  # of the broken line that stretches the spectrum
_ACCURACY = 3e-5  # of the effective dimensions that it is fitted to, over n


def sample_covariance_law(ladder: Ladder, name: str, width: int) -> Law:
    """The law MP(n/width) ⊠ spec Φ of a one-layer CK (Louart, Liao and Couillet, 2018)."""
    kernel = _one_layer_ck(ladder, name, width)
    limit, outputs = kernel.limit, kernel.limit.term.outputs
    population = limit.scale * outputs.population
    error = diagnostics.count_error(outputs, kernel.widths[0])
    evidence = f"the law is off by about {error:.2f}"
    require(error < thresholds.COUNT_ERROR, diagnostics.FAR_FROM_GAUSSIAN, evidence)
    return DeformedMarchenkoPastur(population, limit.n / kernel.widths[0])


def general_law(ladder: Ladder, name: str, width: int) -> Law:
    """The law of any CK or of a one-layer NTK, from its effective dimension N(λ) at real ridges.

    The law is taken as MP(n/p) ⊠ ν, where p counts the features. That has N = Σ x/(x + κ) over ν's
    atoms x, for κ = λ/(1 − N/p). So ν is the limit's spectrum, stretched smoothly by rank until it
    gives the N of the equations. With one layer of Gaussian features there is nothing to stretch.
    """
    kernel = ladder.kernel(name, width)
    limit, n = kernel.limit, kernel.limit.n
    is_tried = not limit.is_tangent or limit.depth == 1
    require(is_tried, "the equations miss a deep NTK's law", "by up to 0.1 in simulations")
    ladder.charge_checks()
    ladder.charge_sweeps(kernel, _SWEEPS)
    values = limit.eigenpairs[0].numpy()
    atoms = values[values > rounding_floor(values[-1], n)]
    require(len(atoms) > 0, "the expected kernel is 0", "no neuron responds to these rows")

    features = min(kernel.features, 100 * n)
    ridges = _ridges(atoms[-features:])
    dimensions, state = np.empty_like(ridges), None
    for index, ridge in enumerate(ridges):
        resolvent = MeanResolvent(kernel, ridge, state, tolerance=1e-3)
        dimensions[index], state = resolvent.effective_dimension, resolvent.state
    most = thresholds.SCATTER_NTK_LAW if limit.is_tangent else thresholds.SCATTER_CK_LAW
    diagnostics.require_scatter(diagnostics.scatter(kernel, resolvent.matrix), most)

    stretched, misfit = _stretched(atoms, ridges / (1 - dimensions / features), dimensions, n)
    cause = "no smooth law fits the equations"
    require(misfit < thresholds.LAW_MISFIT, cause, f"they differ by {misfit:.2g}")
    return DeformedMarchenkoPastur(np.r_[np.zeros(n - len(atoms)), stretched], n / features)


def frobenius_norm(ladder: Ladder, name: str, width: int) -> float:
    """The root of E‖K‖_F² for a kernel with one hidden layer, if a typical draw is near to it."""
    kernel = ladder.kernel(name, width)
    diagnostics.require_one_layer(kernel)
    limit, (neurons,) = kernel.limit, kernel.widths
    signal, noise = float(limit.training.square().sum()), limit.term.noise / neurons
    if noise >= thresholds.NEGLIGIBLE_NOISE * signal:
        diagnostics.require_typical_noise(limit.term, neurons)
    return math.sqrt(signal + noise)


def effective_rank(ladder: Ladder, name: str, width: int) -> float:
    """(Tr K)²/‖K‖_F² for a kernel with one hidden layer, as the ratio of the two means."""
    norm = frobenius_norm(ladder, name, width)
    return (float(ladder.kernel(name, width).limit.training.trace()) / norm) ** 2


def _one_layer_ck(ladder: Ladder, name: str, width: int) -> FiniteKernel:
    kernel = ladder.kernel(name, width)
    require(not kernel.limit.is_tangent, "only the CK has a formula for it")
    diagnostics.require_one_layer(kernel)
    diagnostics.require_variation(kernel.limit.term.outputs)
    return kernel


def _ridges(atoms: np.ndarray) -> np.ndarray:
    """Ridges that fall evenly in the logarithm, from the top of the bulk to well below it."""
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
