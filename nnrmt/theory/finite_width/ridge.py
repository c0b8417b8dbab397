"""Ridge regression on a kernel at a finite width: its errors and its effective dimension.

All of them are derivatives of yᵀRy, for the mean resolvent R. With one hidden layer a closed form
gives them, wherever it is as accurate as the general equations. The labels y have k columns.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnrmt.errors import AccuracyError, InputError
from nnrmt.numerics.roots import bisect
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.theory import thresholds
from nnrmt.theory.answers import Refusal, require
from nnrmt.theory.finite_width import omissions
from nnrmt.theory.finite_width.bordered import diagonal_of, residual_weights, square
from nnrmt.theory.finite_width.equations import Equations, MeanResolvent
from nnrmt.theory.finite_width.ladder import Ladder
from nnrmt.theory.finite_width.moments import FiniteKernel, KernelLimit
from nnrmt.theory.finite_width.omissions import Omissions

_SWEEPS = 12  # that the general solver usually takes


class Forecast(NamedTuple):
    """The law of ridge regression's outputs on the test rows, over the draws of the weights.

    At test row j the k outputs have the mean `mean[j]` and the covariance `spread[j] * covariance`.

    Attributes:
        overlap: The mean square of the correlation between the outputs at two test rows.
        fluctuation: The relative variance of the outputs' variance itself, between draws.
        correction: The factor by which what the equations omit raises the test error.
    """

    mean: Tensor  # (n_test, k)
    spread: Tensor  # (n_test,)
    covariance: Tensor  # (k, k)
    overlap: float = 0.0
    fluctuation: float = 0.0
    correction: float = 1.0

    def columns(self, which: slice) -> "Forecast":
        """The forecast for some of the columns of labels."""
        return self._replace(mean=self.mean[:, which], covariance=self.covariance[which, which])

    @property
    def variance(self) -> float:
        """The variance of one output, averaged over the test rows and the columns."""
        return float(self.spread.mean() * self.covariance.diagonal().mean())

    def test_error(self, target: Tensor) -> float:
        """The expected mean square of the outputs' distance from the target."""
        return self.correction * (float((self.mean - target).square().mean()) + self.variance)

    def test_error_std(self, target: Tensor) -> float:
        """The standard deviation of one draw's test error, a quadratic form in Gaussian outputs."""
        bias, v = self.mean - target, self.spread
        terms = 4 * (bias @ self.covariance * bias).sum(1) + 2 * self.covariance.square().sum() * v
        total = (1 - self.overlap) * (v @ terms) + self.overlap * v.sum() * terms.sum()
        variance = float(total) / bias.numel() ** 2 + self.fluctuation * self.variance**2
        return self.correction * math.sqrt(max(variance, 0))

    def outputs(self, standard: Tensor) -> Tensor:
        """Gaussian outputs with these moments, from standard ones of shape (draws, n_test, k)."""
        values, vectors = torch.linalg.eigh(self.covariance)
        noise = (standard * values.clamp_min(0).sqrt()) @ vectors.T
        return self.mean + self.spread.sqrt()[:, None] * noise


def train_errors(ladder: Ladder, name: str, width: int, y: Tensor, ridge: float) -> Tensor:
    """The expected mean square of the training residuals, for each column of labels."""
    fit, omitted, family = _fit(ladder, name, width, y, ridge)
    # A loss moves the residuals as a larger ridge would, and as a step towards the peak would.
    slope, feedback = fit.sensitivity, fit.feedback * (ridge > 0 or fit.train_errors.any().item())
    # An NTK's scatter is mostly that of its scale, which acts at second order.
    by_scatter = slope ** (1 if family == "ck" else 2) * math.sqrt(1 + feedback)
    effects = omitted.times(by_scatter, slope + feedback / 4, slope)
    factor = omissions.correction("train_error", family, effects)
    if ridge:  # without one, the training error at the peak is simply 0
        _require_typical_draws(fit)
    return factor * fit.train_errors


def test_outputs(
    ladder: Ladder, name: str, width: int, y: Tensor, ridge: float, target: Tensor
) -> Forecast:
    """The law of the outputs on the test rows, which gives the test error and the accuracy."""
    fit, omitted, family = _fit(ladder, name, width, y, ridge)
    _require_typical_draws(fit)
    slope, by_loss = fit.sensitivity, fit.sensitivity + fit.feedback
    if family != "ck":
        # The slopes' noise adds an error in proportion to the labels, however well they are fitted.
        by_loss = fit.posterior_variance / (fit.forecast.test_error(target) + 1e-300)
    factor = omissions.correction("test_error", family, omitted.times(slope, by_loss, slope))
    # The first term is that of an inverse Wishart matrix, 2/(width − n).
    fluctuation = 2 * fit.feedback / max(fit.dimension, 1) + slope * omitted.scatter / 2
    return fit.forecast._replace(fluctuation=fluctuation, correction=factor)


def effective_dimension(ladder: Ladder, name: str, width: int, y: Tensor, ridge: float) -> float:
    """The mean of Tr K(K + λ)⁻¹. The labels only name the solve, which the errors share."""
    fit, omitted, family = _fit(ladder, name, width, y, ridge)
    effects = omitted.times(*[fit.dimension_slope] * 3)
    return fit.dimension * omissions.correction("effective_dimension", family, effects)


class SolvedRidge(NamedTuple):
    """Ridge regression's means over the draws of the weights, before any check.

    Attributes:
        train_errors: The mean square of the training residuals, of shape (k,).
        forecast: The law of the test outputs.
        dimension: Tr K(K + λ)⁻¹.
        amplification: The factor by which feedback multiplies the noise, largest at the peak.
        sensitivity: The slope of the log residuals in log λ: 1 if K fits the labels, 0 if not.
        dimension_slope: The slope of the log dimension in −log λ.
        posterior_variance: For an NTK, that of a test row under the limit, in the labels' scale.
    """

    train_errors: Tensor
    forecast: Forecast
    dimension: float
    amplification: float
    sensitivity: float
    dimension_slope: float
    posterior_variance: float = math.nan

    @property
    def feedback(self) -> float:
        return max(self.amplification - 1, 0)


def _fit(
    ladder: Ladder, name: str, width: int, y: Tensor, ridge: float
) -> tuple[SolvedRidge, Omissions, str]:
    """The fit, which three quantities share, with what it omits and the kernel's family."""
    key = name, width, ridge, y  # a tensor is hashed by its identity
    if key not in ladder.fits:
        try:
            kernel = ladder.kernel(name, width, test=True)
            fit, omitted = _solve(ladder, kernel, name, width, y, ridge)
            if kernel.limit.is_tangent:
                fit = fit._replace(posterior_variance=_posterior_variance(kernel.limit, y, ridge))
            ladder.fits[key] = fit, omitted, kernel.limit.family
        except (Refusal, AccuracyError, InputError) as error:
            ladder.fits[key] = error
    if isinstance(solved := ladder.fits[key], Exception):
        raise solved.with_traceback(None)  # whose frames held the solver's matrices
    return solved


def _require_typical_draws(fit: SolvedRidge) -> None:
    base, slope = thresholds.PEAK_AMPLIFICATION
    cause = (
        "at the very peak and with so small a ridge, rare draws decide the mean; raise the ridge"
    )
    evidence = f"the noise is amplified {fit.amplification:.2g} times"
    require(fit.amplification < base + slope * fit.dimension, cause, evidence)


def _solve(
    ladder: Ladder, kernel: FiniteKernel, name: str, width: int, y: Tensor, ridge: float
) -> tuple[SolvedRidge, Omissions]:
    """The fit and what it omits, in closed form if a solve would gain little."""
    limit = kernel.limit
    ladder.charge_checks()
    if limit.depth == 1:
        key = name, ridge, y
        closed = ladder.closed_form(key, limit, lambda: SampleCovarianceRidge(limit, y, ridge))
        fit, resolvent, s = closed.fit(kernel)
        omitted = Omissions.of_closed_form(kernel, resolvent, s)
        # Even Gaussian neurons miss about 2(1 − s)/dimension, which no kinds would recover.
        gain = omitted.missed_loss - 2 * (1 - s) / max(fit.dimension, 1) * (not limit.is_tangent)
        if gain * (1 + fit.feedback) < thresholds.CLOSED_RIDGE * ladder.leeway:
            return fit, omitted
    ladder.charge_sweeps(kernel, _SWEEPS)
    # An NTK's solutions are alike at all the ridges below its spectrum.
    curve = name, 0 if limit.is_tangent and ridge < limit.eigenpairs[0][0] else ridge
    solved = MeanResolvent(kernel, ridge, ladder.warm_start(curve, width))
    ladder.keep_start(curve, width, solved.state)
    omitted = Omissions.of_equations(kernel, solved.equations, solved.state, solved.matrix)
    return general_fit(kernel, solved, y, ridge), omitted


def _posterior_variance(limit: KernelLimit, y: Tensor, ridge: float) -> float:
    """That of a test row, for a Gaussian process of the limit's kernel in the labels' scale."""
    n, (values, vectors) = limit.n, limit.eigenpairs
    kept = values + ridge > rounding_floor(float(values[-1]), n)
    whitening = (vectors[:, kept] / (values[kept] + ridge).sqrt()).T
    explained = (whitening @ limit.matrix[:n, n:]).square().sum(0)
    unexplained = (diagonal_of(limit.matrix, n)[n:] - explained).mean().clamp_min(0)
    return float(unexplained * (whitening @ y).square().sum() / y.numel())


def _overlap(limit: KernelLimit, resolvent: Tensor) -> float:
    """The mean squared correlation between the features that two left-out rows leave unexplained.

    It stands in for that of two test rows, whose kernel with each other is never formed.
    """
    columns = resolvent[:, :: 1 + limit.n // 256]
    products, count = columns.T @ limit.training @ columns, columns.shape[1]
    sizes = products.diagonal().clamp_min(1e-100)
    squares = (products.square() / sizes / sizes[:, None]).clamp_max(1).fill_diagonal_(0)
    return float(squares.sum()) / max(count * (count - 1), 1)


# ── The closed form ──


class SampleCovarianceRidge:
    """Ridge regression with K + F, for a sample covariance K of mean Φ and a fixed matrix F.

    F is λI, plus for the NTK the mean of the first layer's part. Then (K + F)⁻¹ acts as κQ, where
    Q = (Φ + κF)⁻¹ and κ = 1 + κ Tr ΦQ/width. For the CK this is the deterministic equivalent of
    Louart, Liao and Couillet (2018). Everything is done in a basis that makes both Φ and F
    diagonal, which all the widths share.
    """

    def __init__(self, limit: KernelLimit, y: Tensor, ridge: float) -> None:
        n, top = limit.n, limit.top
        values, vectors = limit.eigenpairs
        solvable = values + ridge > rounding_floor(float(values[-1]), n)
        values, basis = values[solvable].clamp_min(0), vectors[:, solvable]
        self._unfitted = vectors[:, ~solvable].T @ y
        self._cross_rest: Tensor | float = 0.0
        if limit.is_tangent:
            basis = basis / (values + ridge).sqrt()
            phi, rotation = torch.linalg.eigh(basis.T @ square(top, n) @ basis)
            phi, basis = phi.clamp(0, 1), basis @ rotation
            self._fixed, self._least, self._damping = 1 - phi, 1.0, ridge
            self._cross_rest = basis.T @ limit.rest[:n, n:]
        else:  # λ is folded into κ, which keeps λ = 0 finite
            phi, self._fixed, self._least, self._damping = values, values**0, ridge, 1.0
        self._phi, self._basis, self._lengths = phi, basis, basis.square().sum(0)
        self._labels, self._cross = basis.T @ y, basis.T @ top[:n, n:]
        self._diagonal = diagonal_of(top, n)[n:]

    def fit(self, kernel: FiniteKernel) -> tuple[SolvedRidge, Tensor, float]:
        """The fit, the mean resolvent, and the damping s."""
        (width,), phi, is_tangent = kernel.widths, self._phi, kernel.limit.is_tangent
        kappa, q = self._kappa(width)
        cross = self._cross + kappa * self._cross_rest
        weights, gains = q[:, None] * self._labels, q[:, None] * cross
        spread = self._diagonal + ((phi[:, None] * gains - 2 * self._cross) * gains).sum(0)
        freedom = max(width - float((phi * q).square().sum()), 1e-6)
        covariance = weights.T @ (phi[:, None] * weights) / freedom
        residuals = (self._basis @ weights).square().sum(0)
        residuals += covariance.diagonal() * (phi * q**2 * self._lengths).sum()
        gain = self._damping * kappa if kappa > 1e-60 else 0.0
        train = (gain**2 * residuals + self._unfitted.square().sum(0)) / kernel.limit.n
        # Where the features span the test rows, as linear ones can, there is no noise to amplify.
        is_exact = bool((spread <= 1e-9 * self._diagonal).all())
        spread = spread.clamp_min(0) * (not is_exact)
        resolvent = (self._basis * q) @ self._basis.T
        # λ(K + λ)⁻¹y moves with κ, which follows λ only as far as the features can fit.
        mean = gain * self._basis @ weights
        pace = 1.0 if is_tangent else self._least / kappa * width / freedom
        slopes = pace * (mean - gain * resolvent @ mean)
        rest = gain * resolvent  # λ(K + λ)⁻¹
        dimension = len(q) - float(rest.trace())
        fit = SolvedRidge(
            train,
            Forecast(gains.T @ self._labels, spread, covariance, _overlap(kernel.limit, resolvent)),
            dimension,
            amplification=1.0 if is_exact else width / freedom,
            sensitivity=_sensitivity(mean, slopes, self._unfitted),
            dimension_slope=pace * float(rest.trace() - rest.square().sum()) / (dimension + 1e-100),
        )
        s = max(1 - float(phi @ q) / width, 1e-9)
        return fit, resolvent / s, s

    def _kappa(self, width: int) -> tuple[float, Tensor]:
        """The κ that solves its equation, or nearly 0 if none does, and the diagonal of Q."""
        phi, fixed = self._phi.numpy(), self._fixed.numpy()

        def is_above(log_kappa: np.ndarray) -> np.ndarray:
            kappa = np.exp(log_kappa)
            return self._least / kappa + (phi / (phi + kappa * fixed)).sum() / width < 1

        kappa = math.exp(bisect(is_above, 80.0, -160.0))
        return kappa, 1 / (self._phi + kappa * self._fixed)


# ── The general equations ──


def general_fit(
    kernel: FiniteKernel, resolvent: MeanResolvent, y: Tensor, ridge: float
) -> SolvedRidge:
    """Differentiates yᵀRy at a solution of the equations.

    Give the test rows a ridge of 1/ε. The sum of squared test errors is then the derivative in ε
    at 0, and that of the training errors is the derivative in 1/λ.
    """
    n, r, null, state = len(y), resolvent.matrix, resolvent.null_space, resolvent.state
    unfitted = null.T @ y
    fit = r @ (y - null @ unfitted)
    growth, amplification = resolvent.response(torch.eye(n, dtype=y.dtype, device=y.device), 0.0)
    slopes = fit - resolvent.ridge * r @ (growth @ fit)
    if ridge < resolvent.ridge:
        # Below the ridge that was solved at, the residuals fall with λ if the kernel interpolates,
        # and stay as they are if it cannot.
        slope, (low, high) = _sensitivity(fit, slopes, unfitted[:0]), thresholds.UNDECIDED_SLOPE
        cause = "the ridge is too small to resolve so near to the peak; raise it"
        require(not low < slope < high, cause, f"it needs {resolvent.ridge:.0e}")
        ridge = ridge if slope >= high else resolvent.ridge
    train = ridge**2 * (fit * (growth @ fit)).sum(0) + unfitted.square().sum(0)

    whole = Equations(kernel, test=True)
    cross = whole.equivalent(state)[:n, n:]
    gains = r @ cross
    weights = residual_weights(gains)
    push = whole.tangent_derivative(state, weights), whole.loads(state, weights)
    covariance = -fit.T @ resolvent.response(*push)[0] @ fit
    # That is the sum over the test rows. They share it as they do the last layer's noise.
    limit = kernel.limit.matrix
    pulls = square(limit, n) @ gains - 2 * limit[:n, n:]
    spread = (diagonal_of(limit, n)[n:] + (pulls * gains).sum(0)).clamp_min(1e-300)
    dimension = resolvent.effective_dimension
    falls = r.trace() - resolvent.ridge * (r @ growth * r).sum() - null.shape[1] / resolvent.size
    return SolvedRidge(
        train / n,
        Forecast(cross.T @ fit, spread / spread.sum(), covariance, _overlap(kernel.limit, r)),
        dimension,
        amplification,
        _sensitivity(ridge * fit, ridge * slopes, unfitted),
        abs(float(falls)) * resolvent.ridge / (dimension + 1e-100),
    )


def _sensitivity(residuals: Tensor, slopes: Tensor, unfitted: Tensor) -> float:
    """The slope of the residuals' log norm in log λ, from the mean residuals and their slopes.

    `unfitted` is the labels' part in the kernel's null space, which no ridge changes.
    """
    size = residuals.square().sum() + unfitted.square().sum() + 1e-300
    return abs(float((residuals * slopes).sum() / size))
