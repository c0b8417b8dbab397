"""Exact solvers, from one Cholesky factorisation or one eigendecomposition in float64.

Centring gives the constant vectors the eigenvalue 0, which a small ridge would magnify. So they
are lifted to the eigenvalue `lift`. That changes no solution, as the labels are centred too.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.spectra import eigenpairs, require_diagonalisable, require_gram, rounding_floor
from nnrmt.numerics.tensors import as_float64
from nnrmt.ridge.rounding import CLEAR, EPS32, EPS64, Rounding, working_eps
from nnrmt.ridge.solver import SampleBlocks, Solver

_NEGLIGIBLE = 2e-3  # an error of the predictions, as a share of the labels' standard deviation


def dense_solver(
    kernel: Tensor,
    layout: SampleBlocks,
    ridges: Sequence[float],
    *,
    eps: float = EPS64,
    error: float = 0.0,
    cutoff: float = 0.0,
) -> Solver:
    """The cheapest solver for these ridges; with none, for any ridge.

    `eps` and `error` are as for `Rounding.of`, where more is known than the kernel shows.
    Directions in which K + λI is below `cutoff` are left out, at the caller's wish.
    """
    eps, kernel = max(eps, working_eps(kernel)), as_float64(kernel)
    if (kernel - kernel.T).abs_().max() > max(1e-4, 4 * eps) * kernel.diagonal().abs().max():
        raise InputError("kernel is not symmetric: pass the kernel of the training rows alone.")
    rounding, lift = Rounding.of(kernel, eps, error), float(kernel.norm())
    floor = max(rounding.floor, rounding_floor(lift, len(kernel)), cutoff)
    is_clear = len(ridges) == 1 and ridges[0] > CLEAR * floor
    if is_clear and ridges[0] < CLEAR * EPS32 * lift and eps == EPS64:
        # A float32 kernel that was cast and then rescaled shows only by its negative eigenvalues.
        step = max(len(kernel) // 256, 1)
        is_clear = _cholesky(kernel[::step, ::step], ridges[0] / CLEAR) is not None
    means = layout.mean(kernel)
    if layout.intercept:
        constants, lift = layout.constants(kernel), lift or 1.0
        kernel = layout.centre(layout.centre(kernel).T).addmm_(constants, constants.T, alpha=lift)
    if is_clear and (factor := _cholesky(kernel, ridges[0])) is not None:
        return Cholesky(layout, means, rounding, factor, ridges[0], lift)
    remedy = "give one ridge that is clear of the rounding, or pass an operator"
    require_diagonalisable(len(kernel), "This regression", remedy)
    return Eigenbasis(layout, means, rounding, eigenpairs(kernel), lift, cutoff)


def factor_solver(factor: Tensor, layout: SampleBlocks) -> Solver:
    """The solver for K = F Fᵀ with a narrow F, from the singular vectors of F."""
    require_memory(32 * factor.numel(), f"a factor of shape {tuple(factor.shape)}", factor.device)
    require_diagonalisable(min(factor.shape), f"A factor of shape {tuple(factor.shape)}")
    factor = as_float64(factor)
    means, lift = layout.mean(factor) @ factor.T, float(factor.norm()) ** 2 or 1.0
    if layout.intercept:
        factor = torch.cat([layout.centre(factor), lift**0.5 * layout.constants(factor)], 1)
    vectors, singular, _ = torch.linalg.svd(factor, full_matrices=False)
    return Eigenbasis(layout, means, Rounding(), (singular**2, vectors), lift)


class Cholesky(Solver):
    """K + λI = L Lᵀ for one ridge far above the rounding, 20 times cheaper than the eigenbasis."""

    def __init__(
        self,
        layout: SampleBlocks,
        means: Tensor,
        rounding: Rounding,
        factor: Tensor,
        ridge: float,
        lift: float,
    ) -> None:
        super().__init__(layout, means, rounding)
        self._factor, self._ridge, self._lift = factor, ridge, lift

    def solve(self, y: Tensor, ridge: float) -> Tensor:
        return torch.cholesky_solve(y, self._factor)

    def loo_residuals(self, y: Tensor, ridge: float) -> Tensor:
        n, outputs, _ = self.layout
        inverse = torch.cholesky_inverse(self._factor).reshape(n, outputs, n, outputs)
        blocks = inverse.diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        blocks = blocks - self.layout.lifted_share(self._lift + ridge, blocks)
        return _solve_blocks(blocks, self.layout.by_sample(self.solve(y, ridge)))

    def log_determinant(self, y: Tensor, ridge: float) -> tuple[float, float]:
        whole = 2 * float(self._factor.diagonal().log().sum())
        lifted = self.layout.lifted_log(self._lift + ridge)
        return whole - lifted, float((y * self.solve(y, ridge)).sum())

    def flow(self, y: Tensor, ridge: float, time: float) -> Tensor:
        return self._eigenbasis.flow(y, ridge, time)

    def best_ridge(self, y: Tensor, ridges: Sequence[float]) -> float:
        return self._eigenbasis.best_ridge(y, ridges)

    @functools.cached_property
    def _eigenbasis(self) -> "Eigenbasis":
        values, vectors = eigenpairs(self._factor @ self._factor.T)
        rounding = self.rounding._replace(floor=self._ridge / CLEAR)
        basis = values - self._ridge, vectors
        return Eigenbasis(self.layout, self.means, rounding, basis, self._lift)


class Eigenbasis(Solver):
    """K = U diag(values) Uᵀ, which serves every ridge and every time of gradient flow.

    If U has fewer columns than rows, K is 0 in the other directions. K's null space is left out
    of the coefficients unless the ridge is far above the rounding, since it would bring only
    magnified rounding into the predictions. At the ridge 0 that is the minimum-norm answer.
    """

    def __init__(
        self,
        layout: SampleBlocks,
        means: Tensor,
        rounding: Rounding,
        basis: tuple[Tensor, Tensor],
        lift: float,
        cutoff: float = 0.0,
    ) -> None:
        (self._values, self._vectors), self._lift, self._cutoff = basis, lift, cutoff
        self._rows, self._largest = len(self._vectors), float(self._values.max())
        require_gram(float(self._values.min()), self._largest, max(rounding.floor, cutoff))
        super().__init__(layout, means, rounding.seen_in(self._values, self._rows))
        self._floor = max(self.rounding.floor, cutoff)
        self._null = self.rounding.null_space(self._values)
        self._projected: tuple[Tensor, Tensor] | None = None

    def solve(self, y: Tensor, ridge: float) -> Tensor:
        return self._filtered(self._gains(ridge), y)

    def fit(self, y: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        unfitted = torch.where(self._kept(ridge), ridge * self._gains(ridge), 1)
        return self.solve(y, ridge), self._filtered(unfitted, y, elsewhere=1)

    def flow(self, y: Tensor, ridge: float, time: float) -> Tensor:
        return self._filtered(self._gains(ridge, time), y)

    def log_determinant(self, y: Tensor, ridge: float) -> tuple[float, float]:
        """A null space counts here too: the labels' part in it has only the ridge's variance."""
        values, rest = self._values + ridge, self._rows - len(self._values)
        if (values <= self._floor).any() or (rest and not ridge):
            what = f"the marginal likelihood at ridge={ridge:g}, since K + λI is singular"
            raise self.rounding.refusal(what, self._enough(None, CLEAR * self._floor))
        weights = self._filtered(1 / values, y, elsewhere=1 / ridge if rest else 0)
        whole = float(values.log().sum()) + (rest and rest * math.log(ridge))
        square = float((y * weights).sum())
        # An error E of the kernel moves the two by Tr (K + λI)⁻¹E and by αᵀEα.
        moved = self.rounding.entry * float(weights.square().sum() + (1 / values).norm())
        if moved > _NEGLIGIBLE * (square + y.numel()):
            raise self.rounding.refusal(f"the marginal likelihood at ridge={ridge:g}")
        return whole - self.layout.lifted_log(self._lift + ridge), square

    def inverse_trace(self, ridge: float) -> float:
        return float(self._gains(ridge).sum())

    def require_resolved(self, y: Tensor | None, ridge: float, time: float = math.inf) -> None:
        if not self._is_resolved(y, ridge, time):
            when = "" if time == math.inf else f" and time={time:g}"
            raise self.rounding.refusal(f"the fit at ridge={ridge:g}{when}", self._enough(y, ridge))

    def loo_residuals(self, y: Tensor, ridge: float) -> Tensor:
        blocks = self._blocks(self._gains(ridge))
        residuals = self.layout.by_sample(self.solve(y, ridge))
        blocks = blocks - self.layout.lifted_share(self._lift + ridge, blocks)
        kept = self._kept(ridge)
        if self._is_thin or not kept.all():
            # λA tends to the projection on the directions left out. That decides, for the samples
            # that have a share in them; the others are interpolated, and A decides.
            least = float(torch.where(kept, self._values + ridge, self._largest or 1).min())
            null = self._blocks((~kept).double(), elsewhere=1)
            shares = null.diagonal(dim1=1, dim2=2)[:, :, None]
            involved = shares > min(max((self._floor / least) ** 2, 1e-12), 1e-6)
            weight = max(ridge, 1e-14 * least)
            outside = self.layout.by_sample(self._filtered((~kept).double(), y, elsewhere=1))
            blocks = null * involved * involved.mT + weight * blocks
            residuals = outside * involved + weight * residuals
        return _solve_blocks(blocks, residuals)

    def best_ridge(self, y: Tensor, ridges: Sequence[float]) -> float:
        def error(ridge: float) -> float:
            return float(self.loo_residuals(y, ridge).square().mean())

        if not self._largest:
            return ridges[0] if ridges else 1.0  # any ridge gives the same fit
        low, high = math.log10(2 * self._floor), math.log10(1e3 * self._largest)
        candidates = ridges or (10 ** np.arange(low, high, 0.25)).tolist()
        usable = [ridge for ridge in candidates if self._is_resolved(y, ridge)]
        if not usable:
            self.require_resolved(y, max(candidates))
        best = min(usable, key=error)
        # The search may have been stopped by the rounding, with the error still falling.
        is_stopped = best == min(usable) and not self._is_resolved(y, min(ridges, default=0))
        if is_stopped and self.rounding.eps > EPS64:
            least = error(best)
            if least > _NEGLIGIBLE**2 * _variance(y) and least < 0.98 * error(3 * best):
                what = f"the best ridge, as the leave-one-out error still falls at {best:.1g}"
                raise self.rounding.refusal(what, self._enough(y, best))
        if ridges:
            return best
        place = usable.index(best)
        bounds = np.log10([usable[max(place - 1, 0)], usable[min(place + 1, len(usable) - 1)]])
        found = minimize_scalar(lambda t: error(10**t), bounds=bounds, options={"xatol": 1e-3})
        return float(10**found.x) if self._is_resolved(y, 10**found.x) else best

    def _is_resolved(self, y: Tensor | None, ridge: float, time: float = math.inf) -> bool:
        """Whether the errors that `nnrmt.ridge.rounding` derives are small enough to ignore."""
        if not self._cutoff and not (self._kept(ridge, time) | self._null).all():
            return False
        gains = self._gains(ridge, time)
        relative = self.rounding.entry * float(gains.norm())
        # Noise in the labels moves a prediction by √(degrees of freedom/n) of a residual. Rounding
        # must move it by less than a fifth of that, or else be negligible beside the labels.
        freedom = float((gains * self._values).abs().sum())
        if y is None or relative <= max(0.02, 0.2 * math.sqrt(freedom / self._rows)):
            return True
        coefficients = gains[:, None] * self._coordinates(y)
        moved = self.rounding.entry**2 * float(coefficients.square().sum(0).mean())
        return moved <= _NEGLIGIBLE**2 * _variance(y)

    def _enough(self, y: Tensor | None, ridge: float) -> float:
        """The least power of ten above `ridge` at which the fit is resolved."""
        enough = 10.0 ** math.ceil(math.log10(max(ridge, self._floor)))
        while not self._is_resolved(y, enough):
            enough *= 10
        return enough

    @property
    def _is_thin(self) -> bool:
        return len(self._values) < self._rows

    def _kept(self, ridge: float, time: float = math.inf) -> Tensor:
        """The directions that take part in the fit. Stopping at time t acts as the ridge 1/t."""
        ridge = max(ridge, 1 / time) if time else math.inf
        kept = self._values + ridge > self._floor
        return kept if ridge > CLEAR * self.rounding.floor else kept & ~self._null

    def _gains(self, ridge: float, time: float = math.inf) -> Tensor:
        """The eigenvalues of the map from the labels to the coefficients."""
        rates = self._values + ridge
        if time == math.inf:
            return torch.where(self._kept(ridge), 1 / rates, 0)
        gains = torch.where(rates == 0, time, -torch.expm1(-time * rates) / rates)
        return torch.where(self._kept(ridge, time), gains, 0)

    def _coordinates(self, y: Tensor) -> Tensor:
        """Uᵀy, which is remembered, since a search asks for it at every ridge."""
        if self._projected is None or self._projected[0] is not y:
            self._projected = y, self._vectors.T @ y
        return self._projected[1]

    def _filtered(self, gains: Tensor, y: Tensor, elsewhere: float = 0) -> Tensor:
        """f(K) y, where f is `gains` on the basis and `elsewhere` outside it."""
        rest = elsewhere * self._is_thin
        image = self._vectors @ ((gains - rest)[:, None] * self._coordinates(y))
        return image.add_(y, alpha=rest) if rest else image

    def _blocks(self, gains: Tensor, elsewhere: float = 0) -> Tensor:
        """The diagonal blocks of f(K), of shape (n, outputs, outputs), for f as in `_filtered`."""
        rest, rows = elsewhere * self._is_thin, self.layout.by_sample(self._vectors)
        blocks = torch.cat([(some * (gains - rest)) @ some.mT for some in rows.split(256)])
        blocks.diagonal(dim1=1, dim2=2).add_(rest)
        return blocks


def _cholesky(kernel: Tensor, ridge: float) -> Tensor | None:
    shifted = kernel.clone()
    shifted.diagonal().add_(ridge)
    factor, failed = torch.linalg.cholesky_ex(shifted)
    return None if failed else factor


def _solve_blocks(blocks: Tensor, residuals: Tensor) -> Tensor:
    """Solve each sample's (outputs, outputs) system, and stack the samples' rows."""
    if blocks.shape[1] == 1:
        return (residuals / blocks).flatten(0, 1)
    return torch.linalg.solve_ex(blocks, residuals).result.flatten(0, 1)


def _variance(y: Tensor) -> float:
    return float(y.var(0, correction=0).mean())
