"""Ridge regression with one hidden layer, where a single number κ solves the equations.

Only the outputs of the neurons are taken as random, and as Gaussian vectors. For the CK this is
the deterministic equivalent of a sample covariance (Louart, Liao and Couillet, 2018).
"""

import numpy as np
import torch
from torch import Tensor

from nnrmt.numerics.roots import bisect
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.theory.finite_width.kernel import Kernel
from nnrmt.theory.finite_width.old_bordered import diagonal_of, square
from nnrmt.theory.ridge import Forecast, Solved, sensitivity_of


class ClosedForm:
    """For K + F at one ridge, where K has the mean Φ and F is fixed: λI, plus the NTK's rest.

    Then (K + F)⁻¹ acts as κQ, where Q = (Φ + κF)⁻¹ and κ = 1 + κ Tr ΦQ/width. Everything is done
    in a basis that makes both Φ and F diagonal, which all the widths share.
    """

    def __init__(self, kernel: Kernel, y: Tensor, ridge: float) -> None:
        n, top, rest = kernel.n, kernel.top, kernel.rest
        values, vectors = kernel.eigenpairs
        solvable = values + ridge > rounding_floor(float(values[-1]), n)
        values, basis = values[solvable].clamp_min(0), vectors[:, solvable]
        self._unfitted = vectors[:, ~solvable].T @ y
        self._cross_rest: Tensor | float = 0.0
        if rest is None:  # λ is folded into κ, which keeps λ = 0 finite
            phi, self._fixed, self._least, self._damping = values, values**0, ridge, 1.0
        else:
            basis = basis / (values + ridge).sqrt()
            phi, rotation = torch.linalg.eigh(basis.T @ square(top, n) @ basis)
            phi, basis = phi.clamp(0, 1), basis @ rotation
            self._fixed, self._least, self._damping = 1 - phi, 1.0, ridge
            self._cross_rest = basis.T @ rest[:n, n:]
        self._phi, self._basis, self._lengths = phi, basis, basis.square().sum(0)
        self._labels, self._cross = basis.T @ y, basis.T @ top[:n, n:]
        self.kernel, self._diagonal = kernel, diagonal_of(top, n)[n:]
        self._squares = kernel.scale * (kernel.moments.neurons[0].values @ basis).square()

    def solved(self, kernel: Kernel) -> tuple[Solved, float]:
        """At this kernel's width, with the share of the kernel that the closed form gets wrong."""
        width, phi = kernel.hidden[0].width, self._phi
        kappa, q = self._at(width)
        cross = self._cross + kappa * self._cross_rest
        fit, gains = q[:, None] * self._labels, q[:, None] * cross
        spread = self._diagonal + ((phi[:, None] * gains - 2 * self._cross) * gains).sum(0)
        freedom = max(width - float((phi * q).square().sum()), 1e-6)
        covariance = fit.T @ (phi[:, None] * fit) / freedom
        residuals = (self._basis @ fit).square().sum(0)
        residuals += covariance.diagonal() * (phi * q**2 * self._lengths).sum()
        gain = self._damping * kappa if kappa > 1e-60 else 0.0
        train = (gain**2 * residuals + self._unfitted.square().sum(0)) / kernel.n
        # Where the features span the test rows, as linear ones can, there is no noise to amplify.
        is_exact = bool((spread <= 1e-9 * self._diagonal).all())
        spread = spread.clamp_min(0) * (not is_exact)
        resolvent = (self._basis * q) @ self._basis.T
        # λ(K + λ)⁻¹y moves with κ, which follows λ only as far as the features can fit.
        mean = gain * self._basis @ fit
        pace = 1.0 if kernel.unevenness else self._least / kappa * width / freedom
        slopes = pace * (mean - gain * resolvent @ mean)
        solved = Solved(
            Forecast(train, gains.T @ self._labels, spread, covariance),
            dimension=len(q) - gain * float(q @ self._lengths),
            amplification=1.0 if is_exact else width / freedom,
            resolvent=kappa * resolvent if kernel.unevenness else resolvent,
            sensitivity=sensitivity_of(mean, slopes, self._unfitted),
        )
        return solved, self._defect(kernel, q, solved.resolvent)

    def _defect(self, kernel: Kernel, q: Tensor, resolvent: Tensor) -> float:
        """Neurons whose loads vary more than a Gaussian vector's, and the noise in F."""
        shares, loads = self._phi * q, self._squares @ q
        excess = float(loads.var() - 2 * shares.square().sum())
        defect = abs(excess) / (2 * float(shares.sum()) * kernel.hidden[0].width + 1e-100)
        return defect + (kernel.loss_of_rest(resolvent, resolvent) if kernel.unevenness else 0)

    def _at(self, width: int) -> tuple[float, Tensor]:
        """The κ = least + (κ/width) Tr ΦQ, or nearly 0 if there is none, and Q's diagonal."""
        phi, fixed = self._phi.numpy(), self._fixed.numpy()

        def is_above(log_kappa: np.ndarray) -> np.ndarray:
            kappa = np.exp(log_kappa)
            return self._least / kappa + (phi / (phi + kappa * fixed)).sum() / width < 1

        kappa = float(np.exp(bisect(is_above, 80.0, -160.0)))
        return kappa, 1 / (self._phi + kappa * self._fixed)
