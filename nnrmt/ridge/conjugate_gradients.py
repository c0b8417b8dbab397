"""Ridge regression on an operator, by conjugate gradients with a low-rank preconditioner."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nnrmt.errors import AccuracyError, InputError
from nnrmt.numerics.operators import WORKSPACE, FactorOperator, Operator
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.randomness import generator
from nnrmt.numerics.tensors import as_float64, float64_device
from nnrmt.ridge.rounding import IN_FLOAT64, Rounding, entry_error
from nnrmt.ridge.solver import SampleBlocks, Solver

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4}  # by default
# Unless the caller has set a tolerance, a true residual also does if it is this small, or if it
# moves the coefficients by at most this share.
_ALWAYS_ENOUGH, _MOST_MOVED = 1e-4, 0.05
_PIVOTS = 64  # that are drawn at a time
_RANK, _RANK_IF_CHEAP = 64, 2048  # of the preconditioner, by the cost of the kernel's columns


class ConjugateGradients(Solver):
    """All the columns iterate together, as SciPy's `cg` cannot, so that they share products.

    A solution is returned only after one more product has shown that it solves the system.
    """

    def __init__(
        self, kernel: Operator, layout: SampleBlocks, tolerance: float | None, max_iterations: int
    ) -> None:
        weights = torch.ones(layout.n, 1, dtype=torch.float64, device=float64_device(kernel.device))
        means = as_float64(kernel @ weights) / layout.n if layout.intercept else 0 * weights
        eps = torch.finfo(kernel.torch_dtype).eps
        entry = entry_error(eps) * kernel.trace() / layout.n
        super().__init__(layout, means.T, Rounding(eps, entry, 2 * math.sqrt(layout.n) * entry))
        self._kernel = kernel.centred() if layout.intercept else kernel
        self._tolerance = tolerance or _TOLERANCES[kernel.torch_dtype]
        self._is_strict = tolerance is not None
        self._max_iterations = max_iterations
        self._missed = 0.0  # the mean eigenvalue beyond the preconditioner's rank

    def solve(self, y: Tensor, ridge: float) -> Tensor:
        return self.fit(y, ridge)[0]

    def fit(self, y: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        solution, gap = self._solve(y, ridge, self._preconditioner(ridge))
        return solution, gap + ridge * solution

    def explained(self, columns: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        # A variance is a small difference, which the tolerance alone does not resolve. For any w,
        # kᵀAk = wᵀ(k + r) + rᵀAr with r = k − A⁻¹w, and the last term is at most ‖r‖²/λ.
        precondition = self._preconditioner(ridge)
        weights, gap = self._solve(columns, ridge, precondition)
        explained = (weights * (columns + gap)).sum(0)
        if (gap.square().sum(0) > ridge * self.rounding.entry).any():
            correction, rest = self._solve(gap, ridge, precondition, tolerance=1e-2)
            explained += (correction * (gap + rest)).sum(0)
            weights += correction
        return explained, weights

    def inverse_trace(self, ridge: float) -> float:
        return self.layout.n / max(ridge + self._missed, self.rounding.entry, 1e-300)

    def loo_residuals(self, y: Tensor, ridge: float) -> Tensor:
        raise _needs_the_matrix("the leave-one-out error", "hold out some rows to score a ridge")

    def log_determinant(self, y: Tensor, ridge: float) -> tuple[float, float]:
        raise _needs_the_matrix("the marginal likelihood", "take it on a subset of the rows")

    def best_ridge(self, y: Tensor, ridges: Sequence[float]) -> float:
        raise _needs_the_matrix("choosing the ridge", "give one number as the ridge")

    def flow(self, y: Tensor, ridge: float, time: float) -> Tensor:
        raise _needs_the_matrix(
            "gradient flow", "use the ridge 1/time, which smooths about as much"
        )

    def _preconditioner(self, ridge: float) -> "_Preconditioner":
        factor, self._missed = _pivoted_cholesky(self._kernel)
        return _Preconditioner(factor, ridge + self._missed)

    def _solve(
        self, y: Tensor, ridge: float, precondition: "_Preconditioner", tolerance: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The solution α, and the true residual y − (K + λI)α."""
        tolerance, scale = tolerance or self._tolerance, y.norm(dim=0)
        y = y / torch.where(scale > 0, scale, 1)
        solution, carried, steps = self._iterate(y, ridge, precondition, tolerance)
        # Rounding parts the true residual from the one that the iteration carries.
        gap = y - self._times(solution, ridge)
        residuals, has_converged = gap.norm(dim=0), carried <= tolerance
        is_sound = residuals <= tolerance * (10 if has_converged else 1)
        if not self._is_strict:  # A residual r moves the coefficients by at most ‖r‖/λ.
            harmless = has_converged * _MOST_MOVED * ridge * solution.norm(dim=0)
            is_sound |= residuals <= harmless.clamp_min(_ALWAYS_ENOUGH)
        if not is_sound.all():
            residual = float(residuals.max())
            remedies = ["Give a larger ridge"]
            if self._kernel.torch_dtype != torch.float64:
                remedies.append(IN_FLOAT64)
            if has_converged and residual < 0.1:
                remedies.append("raise tolerance")
            elif steps == self._max_iterations and carried > residual / 2:
                remedies.append("raise max_iterations")
            raise AccuracyError(
                f"conjugate gradients have not converged at ridge={ridge:g}: after {steps} steps "
                f"the relative residual is {residual:.1e}, for tolerance={tolerance:g}. "
                f"{', or '.join(remedies)}."
            )
        return solution * scale, gap * scale

    def _iterate(
        self, y: Tensor, ridge: float, precondition: "_Preconditioner", tolerance: float
    ) -> tuple[Tensor, float, int]:
        """The solution, the largest residual that the recurrence carries, and the steps taken."""
        solution, residual, steps = torch.zeros_like(y), y, 0
        direction = precondition(residual)
        active = residual.norm(dim=0) > tolerance
        shown = self._kernel.progress
        with progress_bar(self._max_iterations, "conjugate gradients", "steps", shown) as bar:
            while active.any() and steps < self._max_iterations:
                image = self._times(direction, ridge)
                curvature = (direction * image).sum(0)
                active &= curvature > 0
                step = torch.where(active, (direction * residual).sum(0) / curvature, 0)
                solution, residual = solution + step * direction, residual - step * image
                active &= residual.norm(dim=0) > tolerance
                # This form of the update bears a preconditioner that rounds (Notay, 2000).
                guess = precondition(residual)
                overlap = (guess * image).sum(0) / curvature
                direction = torch.where(active, guess - overlap * direction, 0)
                steps += 1
                bar.update()
        return solution, float(residual.norm(dim=0).max()), steps

    def _times(self, block: Tensor, ridge: float) -> Tensor:
        return as_float64(self._kernel @ block) + ridge * block


class _Preconditioner:
    """(F Fᵀ + μI)⁻¹, where F Fᵀ ≈ K, and μ is the ridge plus the mean eigenvalue that F misses."""

    def __init__(self, factor: Tensor, shift: float) -> None:
        self._factor = factor
        self._values, self._vectors = torch.linalg.eigh(FactorOperator(factor).gram)
        self._shift = max(shift, torch.finfo(factor.dtype).eps * float(self._values[-1])) or 1.0

    def __call__(self, block: Tensor) -> Tensor:
        inner = self._vectors.T @ (self._factor.T @ block.to(self._factor.dtype)).double()
        inner = self._vectors @ (inner / (self._values[:, None] + self._shift))
        return (block - self._factor @ inner.to(self._factor.dtype)) / self._shift


def _pivoted_cholesky(kernel: Operator) -> tuple[Tensor, float]:
    """F with F Fᵀ ≈ K, and the mean of the diagonal of K − F Fᵀ.

    The method is the randomly pivoted Cholesky of Chen, Epperly, Tropp and Webber (2022).
    """
    n, dtype, device = kernel.shape[0], kernel.torch_dtype, float64_device(kernel.device)
    most = _RANK_IF_CHEAP if kernel.cheap_columns else _RANK
    most = max(min(most, n // 4, WORKSPACE // (n * dtype.itemsize)), 1)
    rows = torch.zeros(most, n, dtype=dtype, device=device)  # of Fᵀ
    missed, source = as_float64(kernel.diagonal()), generator(0, "pivots")
    floor, rank = 4 * _PIVOTS * torch.finfo(dtype).eps * float(missed.max()), 0
    for drawn in range(0, most, _PIVOTS):
        if missed.max() <= floor:
            break
        chances = missed.clamp_min(0).cpu()
        pivots = chances.multinomial(min(_PIVOTS, most - drawn), True, generator=source).unique()
        columns = kernel.columns(pivots.to(kernel.device)).to(device)
        fresh = columns.T - rows[:rank, pivots].T @ rows[:rank]
        values, vectors = torch.linalg.eigh(fresh[:, pivots].double())
        fresh = (vectors / values.sqrt())[:, values > floor].T.to(dtype) @ fresh
        rows[rank : rank + len(fresh)] = fresh
        missed, rank = missed - fresh.square().sum(0), rank + len(fresh)
    return rows[: max(rank, 1)].T, max(float(missed.mean()), 0)


def _needs_the_matrix(wanted: str, remedy: str) -> InputError:
    return InputError(
        f"{wanted} needs a factorisation of the kernel, and this operator gives only products: "
        f"pass the kernel as a matrix, or {remedy}."
    )
