"""Ridge regression's errors, as derivatives of yᵀRy at the solution of the equations."""

import math

import torch
from torch import Tensor

from nnrmt.errors import AccuracyError
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.theory.answers import require
from nnrmt.theory.finite_width.fixed_point import fixed_point
from nnrmt.theory.finite_width.kernel import Kernel
from nnrmt.theory.finite_width.old_bordered import diagonal_of, misses, square
from nnrmt.theory.ridge import Forecast, Solved, sensitivity_of

_LEAST_RIDGE = 1e-8  # of the diagonal; it stands in for any smaller one
_STEP = 3e-5  # of a finite difference


class Solution:
    """The equations solved at one ridge, from `start`, the state of a nearby solution."""

    def __init__(
        self, kernel: Kernel, ridge: float, start: Tensor | None = None, tolerance: float = 2e-3
    ) -> None:
        self._kernel, self._equations = kernel, kernel.equations()
        values, vectors = kernel.eigenpairs
        size, is_null = float(values.mean()), values <= rounding_floor(float(values[-1]), kernel.n)
        self._asked, self._ridge = ridge, max(ridge, _LEAST_RIDGE * size)
        require(
            ridge == self._ridge or float(values[~is_null][0]) > 100 * self._ridge,
            "the ridge is too small to resolve beside a kernel so near to singular",
            f"it needs {self._ridge:.0e}",
        )
        # No draw of the kernel reaches the limit's null space, so that is lifted out of the way.
        self._null = vectors[:, is_null]
        self._shift = size * self._null @ self._null.T
        self._shift.diagonal().add_(self._ridge)
        start = self._equations.undamped() if start is None else start
        self.state = fixed_point(self._sweep, start, tolerance)
        self._equivalent = self._equations.kernel(self.state)
        self.resolvent = self._resolve(self._equivalent)

    @property
    def dimension(self) -> float:
        """Tr K(K + λ)⁻¹."""
        return float((self._equivalent * self.resolvent).sum())

    def solved(self, y: Tensor) -> Solved:
        n, null, state = len(y), self._null, self.state
        unfitted = null.T @ y
        fit = self.resolvent @ (y - null @ unfitted)
        growth, amplification = self._response(torch.eye(n, dtype=y.dtype, device=y.device), 0.0)
        slopes = fit - self._ridge * self.resolvent @ (growth @ fit)
        ridge = self._carried(sensitivity_of(fit, slopes, unfitted[:0]))
        train = ridge**2 * (fit * (growth @ fit)).sum(0) + unfitted.square().sum(0)

        whole = self._kernel.equations(test=True)
        cross = whole.kernel(state)[:n, n:]
        gains = self.resolvent @ cross
        weights = misses(gains)
        change, _ = self._response(whole.tangent_shift(state, weights), whole.loads(state, weights))
        covariance = -fit.T @ change @ fit
        # That is the sum over the test rows. They share it as they do the last layer's noise.
        limit = self._kernel.limit
        pulls = square(limit, n) @ gains - 2 * limit[:n, n:]
        spread = (diagonal_of(limit, n)[n:] + (pulls * gains).sum(0)).clamp_min(1e-300)
        forecast = Forecast(train / n, cross.T @ fit, spread / spread.sum(), covariance)
        sensitivity = sensitivity_of(ridge * fit, ridge * slopes, unfitted)
        checks = amplification, self.resolvent, sensitivity
        guesswork = self._equations.guesswork(state, self.resolvent)
        return Solved(forecast, self.dimension, *checks, guesswork)

    def _carried(self, slope: float) -> float:
        """The ridge that scales the residuals, given their slope in log λ at the stand-in.

        Below it they fall with λ if the kernel interpolates, and stay as they are if it cannot.
        """
        require(
            self._asked == self._ridge or not 0.05 < slope < 0.95,
            "the ridge is too small to resolve so near to the peak",
            f"it needs {self._ridge:.0e}",
        )
        return self._asked if slope > 0.5 else self._ridge

    def _sweep(self, state: Tensor) -> Tensor:
        return self._equations.following(state, self._resolve(self._equations.kernel(state)))

    def _resolve(self, kernel: Tensor) -> Tensor:
        lower, failed = torch.linalg.cholesky_ex(kernel + self._shift)
        if failed:
            raise AccuracyError("they have no positive solution")
        return torch.cholesky_inverse(lower)

    def _response(self, shift: Tensor, loads: Tensor | float) -> tuple[Tensor, float]:
        """The derivative of K̃ + h·shift as the loads gain h·loads, and how feedback amplifies it.

        The fixed point is differentiated implicitly, by finite differences of single sweeps.
        """
        equations, state = self._equations, self.state
        base = equations.following(state, self.resolvent)

        def change(moved: Tensor, kernel: Tensor, h: float) -> Tensor:
            resolvent = self._resolve(kernel + h * shift)
            return (equations.following(moved, resolvent, h * loads) - base) / h

        # About how far h = 1 moves the state, which sets the scale of the differences.
        push = float((self.resolvent @ shift).norm() + (equations.dampings(state) * loads).norm())
        push += 1e-100
        source = change(state, self._equivalent, _STEP / push)
        size = float(source.norm()) + 1e-3 * push

        def along(direction: Tensor) -> tuple[Tensor, Tensor, float]:
            h = _STEP / (size + float(direction.norm()))
            return state + h * direction, equations.kernel(state + h * direction), h

        direction = fixed_point(lambda v: change(*along(v)), source, 1e-2 * size, reach=math.inf)
        _, kernel, h = along(direction)
        return shift + (kernel - self._equivalent) / h, float(direction.norm()) / size
