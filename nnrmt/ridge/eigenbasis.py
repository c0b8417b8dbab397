"""The solver that serves every ridge and every time, from the eigenvectors of the kernel."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from nnrmt.errors import AccuracyWarning
from nnrmt.numerics.spectra import require_gram, rounding_floor
from nnrmt.ridge.solver import Layout, Solver

CLEAR = 1e3  # times the rounding, from where an eigenvalue or a ridge is well clear of it


class Rounding(NamedTuple):
    """What is known of a kernel's error before its eigenvalues are."""

    dtype: torch.dtype = torch.float64
    resolution: float = 0.0  # no eigenvalue below it is trusted
    worst: float = 0.0  # a bound on how far the rounding to `dtype` has moved one


class Eigenbasis(Solver):
    """K = U diag(values) Uᵀ. If U has fewer columns than rows, K is 0 in the other directions.

    Directions in which K + λI is lost in rounding are left out, for the minimum-norm answer.
    """

    def __init__(
        self,
        layout: Layout,
        means: Tensor,
        basis: tuple[Tensor, Tensor],
        rounding: Rounding,
        lift: float,
    ) -> None:
        super().__init__(layout, means)
        (self._values, self._vectors), self._lift, self._rounding = basis, lift, rounding
        smallest, self._largest = float(self._values.min()), float(self._values.max())
        floor = max(rounding.resolution, rounding_floor(self._largest, len(self._vectors)))
        require_gram(smallest, self._largest, max(floor, rounding.worst))
        self._scatter = max(floor, -2 * smallest)  # a negative one shows how far the zeros scatter

    def solve(self, y: Tensor, ridge: float) -> Tensor:
        return self._filtered(self._inverse(ridge), y)

    def fit(self, y: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        unfitted = torch.where(self._kept(ridge), ridge * self._inverse(ridge), 1)
        return self.solve(y, ridge), self._filtered(unfitted, y, elsewhere=1)

    def flow(self, y: Tensor, ridge: float, time: float) -> Tensor:
        rates = self._values + ridge
        gains = torch.where(rates == 0, time, -torch.expm1(-time * rates) / rates)
        early = time * self._floor(ridge) < 1  # a rate lost in rounding is then as any small one
        return self._filtered(torch.where(self._kept(ridge) | early, gains, 0), y)

    def loo_residuals(self, y: Tensor, ridge: float) -> Tensor:
        blocks = self._blocks(self._inverse(ridge))
        residuals = self.layout.by_sample(self.solve(y, ridge))
        blocks = blocks - self.layout.lifted_share(self._lift + ridge, blocks)
        kept = self._kept(ridge)
        if self._is_thin or not kept.all():
            # λA tends to the projection on the directions left out. That decides, for the samples
            # that have a share in them; the others are interpolated, and A decides.
            least = float(torch.where(kept, self._values + ridge, self._largest or 1).min())
            null = self._blocks((~kept).double(), elsewhere=1)
            shares = null.diagonal(dim1=1, dim2=2)[:, :, None]
            involved = shares > min(max((self._floor(ridge) / least) ** 2, 1e-12), 1e-6)
            weight = max(ridge, 1e-14 * least)
            outside = self.layout.by_sample(self._filtered((~kept).double(), y, elsewhere=1))
            blocks = null * involved * involved.mT + weight * blocks
            residuals = outside * involved + weight * residuals
        return torch.linalg.solve_ex(blocks, residuals).result.flatten(0, 1)

    def best_ridge(self, y: Tensor) -> float:
        def error(exponent: float) -> float:
            return self.loo_error(y, 10**exponent)

        if not self._largest:
            return 1.0  # any ridge gives the same fit
        low, high = math.log10(2 * self._floor(0)), math.log10(CLEAR * self._largest)
        grid = np.arange(low, high, 0.25)
        best = int(np.argmin([error(exponent) for exponent in grid]))
        bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
        return float(10 ** minimize_scalar(error, bounds=bounds, options={"xatol": 1e-3}).x)

    def warn_of_losses(self, ridge: float) -> None:
        """Warn of the directions left out, unless they are plainly a null space in float64."""
        kept, dtype = self._kept(ridge), self._rounding.dtype
        has_gap = bool((self._values[kept] > CLEAR * self._scatter).all())
        if not kept.all() and not (has_gap and dtype == torch.float64):
            remedy = "" if dtype == torch.float64 else ", or compute the kernel in float64"
            warnings.warn(
                f"at ridge={ridge:g}, {int((~kept).sum())} of the kernel's {len(self._vectors)} "
                f"directions are lost in the rounding of {dtype} and were dropped, so the labels "
                f"are not fitted in them: raise the ridge above {2 * self._floor(0):.1g}{remedy}.",
                AccuracyWarning,
                stacklevel=3,
            )

    @property
    def _is_thin(self) -> bool:
        return len(self._values) < len(self._vectors)

    def _floor(self, ridge: float) -> float:
        """A ridge near the worst rounding bounds the gains, so the scatter seen will do."""
        worst = self._rounding.worst
        return self._scatter if 8 * ridge > worst else max(self._scatter, worst)

    def _kept(self, ridge: float) -> Tensor:
        return self._values + ridge > self._floor(ridge)

    def _inverse(self, ridge: float) -> Tensor:
        return torch.where(self._kept(ridge), 1 / (self._values + ridge), 0)

    def _filtered(self, gains: Tensor, y: Tensor, elsewhere: float = 0) -> Tensor:
        """f(K) y, where f is `gains` on the basis and `elsewhere` outside it."""
        rest = elsewhere * self._is_thin
        return self._vectors @ ((gains - rest)[:, None] * (self._vectors.T @ y)) + rest * y

    def _blocks(self, gains: Tensor, elsewhere: float = 0) -> Tensor:
        """The same f(K)'s diagonal blocks, of shape (n, outputs, outputs)."""
        rest, rows = elsewhere * self._is_thin, self.layout.by_sample(self._vectors)
        blocks = torch.cat([(some * (gains - rest)) @ some.mT for some in rows.split(256)])
        blocks.diagonal(dim1=1, dim2=2).add_(rest)
        return blocks
