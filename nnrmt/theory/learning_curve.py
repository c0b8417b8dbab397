"""The test error of ridge regression against the number of training rows, for any kernel.

This is Malzahn and Opper's cavity method for resampling. A row that trains with probability p
acts as one that always trains, under a larger ridge κ_i of its own.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnrmt.errors import AccuracyError, AccuracyWarning, InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import non_negative, whole
from nnrmt.numerics.spectra import require_gram, rounding_floor
from nnrmt.numerics.tensors import Rows, as_float64, as_rows, warn_of_detaching
from nnrmt.ridge.rounding import EPS64, Rounding, working_eps
from nnrmt.ridge.solver import SampleBlocks
from nnrmt.ridge.targets import Targets
from nnrmt.theory import thresholds

_MOST_STEPS = 100
_TOLERANCE = 1e-4  # of the last relative change in κ

DOUBT = (
    "the error depends too much on which few rows are drawn, as it does with duplicate rows, "
    "with very few rows, or on a sharp peak"
)


def learning_curve(
    kernel: Rows, y: Any, sizes: Sequence[int], ridge: float = 1e-3, *, task: str = "auto"
) -> Tensor:
    """Predicts the test error of ridge regression at each training size, without fitting any.

    It is the mean squared error, on the other rows, of a fit to `size` rows drawn at random from
    the N. With p = size/N and R = (K + diag κ)⁻¹, the κ_i solve κ_i = λ + (1 − p)/R_ii, and

        error = (p/N) 1ᵀ(diag(R)² − (1 − p) R ⊙ R)⁻¹ (Ry)².

    This is Malzahn and Opper's cavity method. It is a heuristic, which takes the variance that the
    drawn rows leave in each other row as the same in every draw. An `AccuracyWarning` names the
    sizes at which that fails. If the rounding of the kernel decides the error at any size, an
    `AccuracyError` is raised. Each size costs a few inversions of an N × N matrix.

    Args:
        kernel: the Gram matrix K of all the rows, of shape (N, N).
        y: numbers of shape (N,) or (N, k), or classes, as for `KernelRegression`.
        sizes: numbers of training rows, each below N.
        ridge: λ, which is not multiplied by the size. At 0 the fit is that of minimum norm.
        task: "classification" or "regression", to say what `y` holds.

    Returns:
        A float64 tensor with one error for each size, in their order.

    Examples:
        >>> import torch, nnrmt
        >>> x = torch.randn(300, 40, generator=torch.Generator().manual_seed(0))
        >>> errors = nnrmt.learning_curve(x @ x.T, x.sum(1), sizes=[8, 20, 100])
        >>> (errors / x.sum(1).square().mean()).round(decimals=1).tolist()  # 1 − size/40
        [0.8, 0.5, 0.0]
    """
    warn_of_detaching("the learning curve", kernel=kernel, y=y)
    kernel = as_rows(kernel, "kernel")
    resampling = Resampling(kernel)
    labels = Targets(y, SampleBlocks(len(kernel)), task).values
    wanted = checked_sizes("sizes", sizes, len(kernel))
    curve = {}
    for size, point in resampling.curve(labels, wanted, non_negative("ridge", ridge)).items():
        if isinstance(point, AccuracyError):
            raise point
        curve[size] = point
    if doubtful := [size for size, point in curve.items() if not point.holds]:
        message = f"the learning curve may be over 20% off at sizes={doubtful}: {DOUBT}."
        warnings.warn(message, AccuracyWarning, stacklevel=2)
    return torch.stack([curve[size].errors.mean() for size in wanted])


def checked_sizes(key: str, sizes: Any, n: int) -> list[int]:
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    given = [whole(key, size) for size in (sizes if isinstance(sizes, Iterable) else [sizes])]
    if not given or max(given) >= n:
        raise InputError(
            f"{key}={given} is not allowed: give sizes from 1 to {n - 1}, so that some of the "
            f"{n} rows are left to test on."
        )
    return given


class CurvePoint(NamedTuple):
    """Each column's test error at one size, and how far the method's assumption is from true."""

    errors: Tensor
    fluctuation: float

    @property
    def holds(self) -> bool:
        return self.fluctuation < thresholds.LEARNING_CURVE_FLUCTUATION


class Resampling:
    """Ridge regression on random subsets of the rows of a Gram matrix.

    `eps` is the machine epsilon of the products that made the kernel, and `error` the spectral
    norm of the kernel's error, where more is known of them than the kernel shows.
    """

    def __init__(self, kernel: Tensor, error: float = 0.0, eps: float = EPS64) -> None:
        n = len(kernel)
        if kernel.shape != (n, n) or (kernel - kernel.T).norm() > 1e-3 * kernel.norm():
            raise InputError(
                f"kernel, of shape {tuple(kernel.shape)}, is not symmetric: "
                "pass the kernel of all the rows with themselves."
            )
        require_memory(64 * n * n, f"a kernel of {n} rows", kernel.device)
        eps, kernel = max(eps, working_eps(kernel)), as_float64(kernel)
        rounding = Rounding.of(kernel, eps, error)
        values, vectors = torch.linalg.eigh(kernel)
        require_gram(float(values[0]), float(values[-1]), rounding.floor)
        self._rounding = rounding.seen_in(values, n)
        null = self._rounding.null_space(values)
        # Whether there are eigenvalues that are neither resolved nor plainly 0.
        self._fades = bool(((values <= self._rounding.floor) & ~null).any())
        self._scale = float(values[-1]) or 1.0  # the unit of the kernel, the ridge and κ below
        self._kernel = (vectors * (values.masked_fill(null, 0) / self._scale)) @ vectors.T

    def curve(
        self, y: Tensor, sizes: Iterable[int], ridge: float
    ) -> dict[int, CurvePoint | AccuracyError]:
        """The prediction at each size for labels (N, k), or a refusal where rounding decides it."""
        n, y = len(y), as_float64(y, self._kernel.device)
        points: dict[int, CurvePoint | AccuracyError] = {}
        least = 4 * rounding_floor(1.0, n)  # the ridge 0 is the limit from above
        floor = max(self._rounding.floor / self._scale, least) if self._fades else 0.0
        asked, ridge = ridge, max(ridge / self._scale, 0 if self._fades else least)
        ascending = sorted(set(sizes))
        kappa = (ridge + floor + self._kernel.diagonal()) * n / ascending[0]
        for size in ascending:
            cavity = self._solved(kappa, size / n, ridge, floor)
            if cavity is None or (self._fades and not self._is_resolved(cavity)):
                what = f"the learning curve from size {size} on, at ridge={asked:g}"
                most = thresholds.LEARNING_CURVE_ROUNDING
                enough = self._rounding.entry * n**0.5 / most + self._rounding.floor
                refusal = self._rounding.refusal(what, 10.0 ** math.ceil(math.log10(enough)))
                return {size: points.get(size, refusal) for size in ascending}  # κ only falls
            kappa, points[size] = cavity.kappa, cavity.point(y)
        return points

    def _is_resolved(self, cavity: "_Cavity") -> bool:
        """Whether rounding leaves the residuals Ry accurate, as `nnrmt.ridge.rounding` judges."""
        relative = self._rounding.entry / self._scale * float(cavity.resolvent.norm())
        return relative <= thresholds.LEARNING_CURVE_ROUNDING

    def _solved(self, kappa: Tensor, share: float, ridge: float, floor: float) -> "_Cavity | None":
        """The solution for κ by Newton's method, or None if κ sinks to the `floor` of rounding.

        The equations are convex, so from a κ that is too large the steps only descend.
        """
        for _ in range(_MOST_STEPS):
            if kappa.min() <= floor:
                return None
            cavity = _Cavity(self._kernel, kappa, share)
            step = cavity.newton_step(ridge)
            # R has lost the digits by which κ is below the kernel's norm.
            if (step / kappa).abs().max() < max(_TOLERANCE, 1e-15 / float(kappa.min())):
                return cavity
            kappa = (kappa - step).clamp_min(ridge)
        raise AccuracyError(
            f"the learning curve's equations did not converge at size {share * len(kappa):.0f}: "
            "give a larger ridge."
        )


class _Cavity:
    """The equations κ_i = λ + (1 − p)/R_ii, linearised at one κ, with R = (K + diag κ)⁻¹."""

    def __init__(self, kernel: Tensor, kappa: Tensor, share: float) -> None:
        self.kappa, self._share = kappa, share
        self.resolvent = torch.cholesky_inverse(torch.linalg.cholesky(kernel + kappa.diag()))
        self._diagonal = self.resolvent.diagonal()
        # The Jacobian is I − (1 − p)(R_ij/R_ii)², which is similar to this symmetric matrix.
        jacobian = self._correlations().mul_(share - 1)
        jacobian.diagonal().add_(1)
        self._factors = torch.linalg.lu_factor(jacobian)

    def newton_step(self, ridge: float) -> Tensor:
        excess = self._diagonal * (self.kappa - ridge) - (1 - self._share)
        return self._solve(excess[:, None])[:, 0] / self._diagonal

    def point(self, y: Tensor) -> CurvePoint:
        p, diagonal = self._share, self._diagonal[:, None]
        errors = p * self._solve((self.resolvent @ y).square() / diagonal) / diagonal
        weights = errors.mean(1) / errors.mean(1).sum().clamp_min(1e-300)
        return CurvePoint(errors.mean(0), float(weights @ self._fluctuation()))

    def _fluctuation(self) -> Tensor:
        """How far each row is from the method's assumption, which is that this is 0.

        It is the relative variance, over the draws of the training set, of the row's posterior
        variance. A row that hangs on a few neighbours makes it large, and so does a peak.
        """
        p, diagonal = self._share, self._diagonal
        rho = self._correlations().fill_diagonal_(0).clamp_max_(1 - 1e-12)
        by_neighbours = (rho / (1 - rho) / (p + (1 - p) * rho)).square().sum(1) * (1 - p) / p
        amplification = p * self._solve(diagonal[:, None])[:, 0] / diagonal  # large on a peak
        return (by_neighbours + (amplification - 1).abs() / (2 * p * len(rho))).clamp_max(3)

    def _correlations(self) -> Tensor:
        """The squared partial correlations of the rows, R_ij²/(R_ii R_jj)."""
        return self.resolvent.square().div_(self._diagonal).div_(self._diagonal[:, None])

    def _solve(self, block: Tensor) -> Tensor:
        return torch.linalg.lu_solve(*self._factors, block)
