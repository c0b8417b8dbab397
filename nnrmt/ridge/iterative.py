"""Ridge regression on an operator, by preconditioned conjugate gradients."""

import warnings

import torch
from torch import Tensor

from nnrmt.errors import AccuracyWarning, InputError
from nnrmt.numerics.float64 import as_float64, float64_device
from nnrmt.numerics.operators import Operator
from nnrmt.numerics.progress import progress_bar
from nnrmt.ridge.preconditioner import Preconditioner
from nnrmt.ridge.solver import Layout, Solver


class ConjugateGradients(Solver):
    """All the columns iterate together, as SciPy's `cg` cannot, so that they share products."""

    def __init__(
        self, kernel: Operator, layout: Layout, tolerance: float | None, max_iterations: int
    ) -> None:
        weights = torch.ones(layout.n, 1, dtype=torch.float64, device=float64_device(kernel.device))
        means = as_float64(kernel @ weights) / layout.n if layout.intercept else 0 * weights
        super().__init__(layout, means.T)
        self._kernel = kernel.centred() if layout.intercept else kernel
        self._tolerance = tolerance or (1e-10 if kernel.torch_dtype == torch.float64 else 1e-4)
        self._max_iterations = max_iterations

    def solve(self, y: Tensor, ridge: float) -> Tensor:
        scale = y.norm(dim=0)
        y = y / torch.where(scale > 0, scale, 1)
        solution, converged = self._iterate(y, ridge)
        # Rounding parts the true residual from the one that the iteration carries.
        residual = float((y - self._times(solution, ridge)).norm(dim=0).max())
        if not converged or not residual <= 10 * self._tolerance:
            remedy = "use float64" if converged else "raise max_iterations"
            warnings.warn(
                f"conjugate gradients have not converged: the relative residual is {residual:.1e} "
                f"for tolerance={self._tolerance:g}. Raise the ridge, or {remedy}.",
                AccuracyWarning,
                stacklevel=4,
            )
        return solution * scale

    def _iterate(self, y: Tensor, ridge: float) -> tuple[Tensor, bool]:
        precondition = Preconditioner(self._kernel, ridge)
        solution, residual = torch.zeros_like(y), y
        direction = precondition(residual)
        active = residual.norm(dim=0) > self._tolerance
        shown = self._kernel.progress
        with progress_bar(self._max_iterations, "conjugate gradients", "steps", shown) as bar:
            for _ in range(self._max_iterations):
                if not active.any():
                    break
                image = self._times(direction, ridge)
                curvature = (direction * image).sum(0)
                active &= curvature > 0
                step = torch.where(active, (direction * residual).sum(0) / curvature, 0)
                solution, residual = solution + step * direction, residual - step * image
                active &= residual.norm(dim=0) > self._tolerance
                # This form of the update bears a preconditioner that rounds (Notay, 2000).
                guess = precondition(residual)
                overlap = (guess * image).sum(0) / curvature
                direction = torch.where(active, guess - overlap * direction, 0)
                bar.update()
        return solution, bool((residual.norm(dim=0) <= self._tolerance).all())

    def _times(self, block: Tensor, ridge: float) -> Tensor:
        return as_float64(self._kernel @ block) + ridge * block

    def loo_residuals(self, y: Tensor, ridge: float) -> Tensor:
        raise _needs_the_matrix("the leave-one-out error", "hold out some rows to score a ridge")

    def best_ridge(self, y: Tensor) -> float:
        raise _needs_the_matrix("ridge='loo'", "give a number as the ridge")

    def flow(self, y: Tensor, ridge: float, time: float) -> Tensor:
        raise _needs_the_matrix(
            "gradient flow", "use the ridge 1/time, which smooths about as much"
        )


def _needs_the_matrix(wanted: str, remedy: str) -> InputError:
    return InputError(
        f"{wanted} needs a factorisation of the kernel, and this operator gives only products: "
        f"pass the kernel as a matrix, or {remedy}."
    )
