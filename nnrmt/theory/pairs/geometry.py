"""The scales and angles of all pairs between two families of centred Gaussian variables."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nnrmt.numerics.gram import gram

_NEARLY_PARALLEL = 1 - 1e-7


class PairMeans(NamedTuple):
    """A cross kernel of shape (n, n2), with the diagonals of its two square kernels."""

    matrix: Tensor
    left: Tensor
    right: Tensor


@dataclass(frozen=True)
class Pairs:
    """Standard deviations `left` (n,) and `right` (n2,), and correlations `cosines` (n, n2).

    A rounded cosine fixes a small angle only to 1e-8. So the nearly parallel pairs are also
    listed, in `close`, with sines that were computed without cancellation where possible.
    """

    left: Tensor
    right: Tensor
    cosines: Tensor
    close: tuple[Tensor, Tensor]
    close_sines: Tensor
    symmetric: bool

    @classmethod
    def of_rows(cls, x: Tensor, x2: Tensor | None) -> "Pairs":
        """The pairs (wᵀx_i, wᵀx2_j) for a standard Gaussian w."""
        left, units = _polar(x)
        right, units2 = (left, units) if x2 is None else _polar(x2)
        cosines = gram(units, None if x2 is None else units2).clamp_(-1, 1)
        rows, columns = _nearly_parallel(cosines)
        sines = x.new_zeros(len(rows))
        (distinct,) = ((rows != columns) | (x2 is not None)).nonzero(as_tuple=True)
        for batch in distinct.split(max(2**20 // x.shape[1], 1)):
            u, v = units[rows[batch]], units2[columns[batch]]
            sines[batch] = (u - v).norm(dim=1) * (u + v).norm(dim=1) / 2
        return cls(left, right, cosines, (rows, columns), sines, x2 is None)

    @classmethod
    def of_covariance(cls, covariance: PairMeans, symmetric: bool) -> "Pairs":
        matrix, left, right = covariance
        cosines = (matrix / torch.outer(left, right).sqrt()).nan_to_num_(0, 0, 0).clamp_(-1, 1)
        close = _nearly_parallel(cosines)
        return cls(left.sqrt(), right.sqrt(), cosines, close, _sine(cosines[close]), symmetric)

    @property
    def largest_scale(self) -> float:
        return float(max(self.left.max(), self.right.max()))

    def covariances(self) -> Tensor:
        return torch.outer(self.left, self.right).mul_(self.cosines)

    def sines(self) -> Tensor:
        return _sine(self.cosines).index_put_(self.close, self.close_sines)

    def identical(self) -> tuple[Tensor, Tensor]:
        """The pairs that are one variable twice: the diagonal, and duplicate rows."""
        rows, columns = self.close
        same = (self.close_sines == 0) & (self.cosines[rows, columns] > 0)
        same &= self.left[rows] == self.right[columns]
        return rows[same], columns[same]


def _polar(x: Tensor) -> tuple[Tensor, Tensor]:
    norms = x.norm(dim=1)
    return norms, x / torch.where(norms > 0, norms, 1)[:, None]


def _nearly_parallel(cosines: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = (cosines.abs() > _NEARLY_PARALLEL).nonzero(as_tuple=True)
    return rows, columns


def _sine(cosines: Tensor) -> Tensor:
    return ((1 - cosines) * (1 + cosines)).sqrt_()
