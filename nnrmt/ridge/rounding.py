"""How far the rounding of a kernel's entries moves a regression on it.

Let the entries of K have independent errors E of standard deviation σ, and let A = (K + λI)⁻¹. To
first order the coefficients α = Ay move by −AEα, whose norm is σ‖A‖_F ‖α‖. So σ‖A‖_F is the
relative error of the coefficients, and with them of the training and leave-one-out residuals. A
prediction k·α moves by about σ‖α‖. Solving in float64 helps with neither.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnrmt.errors import AccuracyError
from nnrmt.numerics.spectra import rounding_floor

CLEAR = 100  # An eigenvalue or a ridge that is this many times the rounding does not feel it.
EPS32, EPS64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps
IN_FLOAT64 = (
    "compute the kernels in float64 (dtype=torch.float64 on the kernel functions, or "
    "precision=float64 in a study)"
)


class Rounding(NamedTuple):
    """The rounding error of a Gram matrix.

    Attributes:
        eps: The machine epsilon of the arithmetic that computed the matrix.
        entry: σ, the standard deviation of the error in one entry.
        floor: The size below which an eigenvalue cannot be told from 0.
    """

    eps: float = EPS64
    entry: float = 0.0
    floor: float = 0.0

    @classmethod
    def of(cls, kernel: Tensor, eps: float, error: float = 0.0) -> "Rounding":
        """The rounding to expect of a float64 `kernel` that was computed with this `eps`.

        `error` is the spectral norm of the kernel's error, where that has been measured.
        """
        n, rows = len(kernel), kernel.norm(dim=1)
        largest = float(kernel.diagonal().abs().max())
        entry = max(entry_error(eps) * float(rows.norm()) / n, error / (2 * math.sqrt(n)))
        floor = max(eps * (float(rows.max()) + 4 * largest), rounding_floor(4 * largest, n), error)
        return cls(eps, entry, floor)

    def seen_in(self, values: Tensor, n: int) -> "Rounding":
        """This estimate, corrected by the eigenvalues that the n × n matrix turned out to have.

        The error spreads the zero eigenvalues over a semicircle of radius 2σ√n, so a negative
        eigenvalue shows how large σ is at least. If most of them lie there, it shows σ itself.
        """
        radius, largest = -float(values.min()), float(values.max())
        seen = radius / (2 * math.sqrt(n))
        is_semicircle = int((values <= radius).sum()) > max(n / 2, 30)
        entry = max(seen if is_semicircle else max(seen, self.entry), EPS64 * largest / n**0.5)
        return Rounding(self.eps, entry, max(self.floor, 2 * radius, rounding_floor(largest, n)))

    def null_space(self, values: Tensor) -> Tensor:
        """Which eigenvalues are plainly zeros, and not small ones that fade into the rounding.

        Those below the floor are, if the gap above the floor is far wider than any other gap in
        the spectrum, as it is for duplicate rows or for fewer features than rows. The gap above a
        lone smallest eigenvalue, which a square random matrix often has, does not count.
        """
        below = values <= self.floor
        rest = values[~below].sort().values
        gaps = (rest[1:] / rest[:-1])[int(len(rest) > 3) :]
        widest = float(gaps.max()) if len(gaps) else 1.0
        return below & (rest > max(CLEAR, 10 * widest) * self.floor).all()

    def refusal(self, what: str, enough: float | None = None) -> AccuracyError:
        """The error for a result that rounding decides. `enough` is a ridge that would do."""
        ridge = "a larger ridge" if enough is None else f"a ridge of at least {enough:.0e}"
        if self.eps == EPS64:
            remedy = f"Give {ridge}. If any step was in float32, {IN_FLOAT64}."
        else:
            remedy = f"Give {ridge}, or {IN_FLOAT64}. Casting them afterwards does not help."
        return AccuracyError(
            f"rounding decides {what}: the kernel's entries are uncertain by {self.entry:.1g} and "
            f"its eigenvalues by {self.floor:.1g}. {remedy}"
        )


def entry_error(eps: float) -> float:
    """σ as a share of the root mean square of the entries.

    Half-precision entries are rounded once. Wider ones carry the error of the sums that made
    them, which on CKs and NTKs is 0.6 to 1 times eps.
    """
    return eps * (0.2 if eps > EPS32 else 0.8)


def working_eps(kernel: Tensor) -> float:
    """The machine epsilon of a kernel's dtype, or of float32 if it was cast up from that.

    Such a kernel holds only float32 numbers, about half of which use the last bit. Exact entries,
    such as small integers, are float32 numbers too, but leave that bit alone.
    """
    if kernel.dtype != torch.float64:
        return torch.finfo(kernel.dtype).eps
    rows = kernel[:: max(len(kernel) // 16, 1)]
    narrow = rows.float()
    is_cast = (narrow == rows).all() and (narrow.view(torch.int32) & 1).any()
    return EPS32 if is_cast else EPS64
