"""The Hermite coefficients c_k(s) = E f(sξ)h_k(ξ), as functions of the scale s.

They are smooth in log s whatever f is. So where there are many scales, as each pixel of each image
has its own, they are integrated at a few and interpolated, on pieces that halve until it is exact.
"""

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.piecewise import Piecewise
from nnrmt.numerics.quadrature import hermite_coefficients

_POINTS = chebyshev.chebpts1(20)
_FIT = torch.from_numpy(np.linalg.inv(chebyshev.chebvander(_POINTS, len(_POINTS) - 1)))
_ZERO = -1000.0  # the log₂ that stands for a scale of 0


class Expansion:
    """A table over the given scales, whose row k < `length` is c_k and whose last row is E f(sξ)².

    Attributes:
        samples: The table at the scales where it was integrated, on the CPU.
    """

    def __init__(self, f: Piecewise, scales: Tensor, length: int) -> None:
        distinct = scales.cpu().unique()
        self._per_octave = 1
        while 2 * len(_POINTS) * len(pieces := self._locate(distinct)[0].unique()) < len(distinct):
            nodes = (pieces[:, None] + (torch.from_numpy(_POINTS) + 1) / 2) / self._per_octave
            self.samples = _integrals(f, nodes.exp2().masked_fill(nodes < _ZERO + 1, 0), length)
            fits = self.samples.view(length + 1, len(pieces), -1) @ _FIT.T
            if _has_converged(fits, max(f.error, 1e-12)):
                self._keys = pieces.to(scales.device)
                self._table = fits.transpose(0, 1).contiguous().to(scales.device)
                return
            self._per_octave *= 2
        self._per_octave, self.samples = 0, _integrals(f, distinct, length)
        self._keys, self._table = distinct.to(scales.device), self.samples.to(scales.device)

    def at(self, scales: Tensor, rows: Tensor | slice) -> Tensor:
        """Those rows of the table at some of the scales, of shape (rows, *scales.shape)."""
        flat = scales.flatten().contiguous()
        if not self._per_octave:
            found = self._table[rows][:, torch.searchsorted(self._keys, flat)]
            return found.view(-1, *scales.shape)
        pieces, within = self._locate(flat)
        degrees = torch.arange(len(_POINTS), device=flat.device)[:, None]
        basis, table = (degrees * within.acos()).cos_(), self._table[:, rows]
        pieces = torch.searchsorted(self._keys, pieces)
        found = flat.new_empty(len(flat), table.shape[1])
        for piece in pieces.unique().tolist():
            (inside,) = (pieces == piece).nonzero(as_tuple=True)
            found.index_copy_(0, inside, basis[:, inside].T @ table[piece].T)
        return found.T.reshape(-1, *scales.shape)

    def _locate(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The piece of each scale, and its place there from −1 to 1."""
        place = scales.log2().clamp_min(_ZERO) * self._per_octave
        return place.floor(), 2 * (place - place.floor()) - 1


def _integrals(f: Piecewise, scales: Tensor, length: int) -> Tensor:
    coefficients, squares = hermite_coefficients(f, scales.flatten(), length)
    if not (finite := squares.isfinite()).all():
        raise InputError(
            "the activation is NaN or overflows on a row of norm "
            f"{scales.flatten()[~finite][0]:.3g}: drop or rescale that row, or define the "
            "activation there."
        )
    return torch.cat([coefficients, squares[None]])


def _has_converged(fits: Tensor, tolerance: float) -> bool:
    """Whether the last two Chebyshev coefficients are negligible on every piece."""
    squares, last = fits[-1, :, :1], fits[:, :, -2:]
    errors = last[:-1].norm(dim=0) * squares.sqrt() + last[-1].abs()
    return bool((errors <= tolerance * squares).all())
