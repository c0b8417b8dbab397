"""The numbers that sum up a kernel or a weight matrix."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.operators import DenseOperator, Operator
from nnrmt.numerics.products import gram
from nnrmt.numerics.samples import is_finite
from nnrmt.numerics.spectra import eigenpairs, eigenvalues, rounding_floor
from nnrmt.numerics.tensors import as_float64
from nnrmt.tracing.inputs import Selection, chosen

_TRACY_WIDOM_99 = 2.0234  # the 99% point of the Tracy–Widom law for real matrices


def measures(
    kernel: Tensor | Operator, eigenvalues: np.ndarray | None, y: Tensor | None
) -> dict[str, float]:
    """λ_min, λ_max, the effective rank (Tr K)²/Tr K², and the alignment with labels (n, k).

    The alignment is the cosine between K and yyᵀ. `eigenvalues` are all of K's, in ascending
    order. Without them λ_min is NaN, since products alone do not find it.
    """
    kernel = DenseOperator(as_float64(kernel)) if isinstance(kernel, Tensor) else kernel
    found = {
        "lambda_min": math.nan if eigenvalues is None else float(eigenvalues[0]),
        "lambda_max": float(kernel.top(1)[0] if eigenvalues is None else eigenvalues[-1]),
        "effective_rank": kernel.effective_rank(),
    }
    if y is not None:
        found["alignment"] = kernel.alignment(y)
    return found


def ranked(
    kernel: Tensor | Operator | tuple[Tensor, Tensor], y: Tensor | None, ranks: int
) -> dict[str, np.ndarray]:
    """The `eigenvalue` of each rank from the top, and the labels' share in the eigenvectors so far.

    The `label_share` of rank k is Σ ‖uᵀy‖²/‖y‖² over the top k eigenvectors u, for any columns y.
    Where the next eigenvalue equals the k-th, as in a null space, those vectors are not determined,
    and the share is NaN. The kernel may be given as its `eigenpairs`.
    """
    eps = math.ulp(1.0)
    if isinstance(kernel, Tensor):
        eps, kernel = torch.finfo(kernel.dtype).eps, eigenpairs(as_float64(kernel))
    if isinstance(kernel, tuple):
        values, vectors = kernel[0].flip(0)[: ranks + 1], kernel[1][:, -ranks:].flip(1)
    else:
        eps = torch.finfo(kernel.torch_dtype).eps
        values, vectors = kernel.top(min(ranks + 1, kernel.shape[0]))
    n = len(vectors)
    top = as_float64(values).cpu().numpy()
    found = {"eigenvalue": top[:ranks]}
    if y is not None:
        y, vectors = as_float64(y).cpu().reshape(n, -1), as_float64(vectors[:, :ranks]).cpu()
        shares = ((vectors.T @ y).square().sum(1).cumsum(0) / y.square().sum()).numpy()
        gaps = -np.diff(top, append=-math.inf)[:ranks]
        blur = max(rounding_floor(top[0], n), rounding_floor(top[0] / n, n, eps))
        found["label_share"] = np.where(gaps > blur, shares, math.nan)
    return found


class WeightSpectrum:
    """The squared singular values of one parameter, read as a matrix with p rows and q columns.

    For independent, centred entries of variance σ², the largest lies at the edge σ²(√p + √q)²,
    give or take σ²(√p + √q)(1/√p + 1/√q)^⅓ (Johnstone, 2001). σ² is that of the entries now.
    """

    QUANTITIES = "lambda_max", "edge", "outliers"

    def __init__(self, model: nn.Module, name: str) -> None:
        self._model, self._name = model, name
        matrix = self._matrix()
        variance = float(matrix.var(correction=0))
        p, q = map(math.sqrt, matrix.shape)
        self._edge = variance * (p + q) ** 2
        self._spread = variance * (p + q) * (1 / p + 1 / q) ** (1 / 3)

    def measure(self) -> tuple[np.ndarray, dict[str, float]]:
        """The min(p, q) values in ascending order, and the numbers that sum them up."""
        values = eigenvalues(self._finite(gram(self._matrix())))
        bulk = self._edge + _TRACY_WIDOM_99 * self._spread + rounding_floor(values[-1], len(values))
        outliers = float((values > bulk).sum())
        numbers = float(values[-1]), self._edge, outliers
        return values, dict(zip(self.QUANTITIES, numbers, strict=True))

    def _matrix(self) -> Tensor:
        """The parameter as a matrix in float64, with its shorter side first."""
        matrix = as_float64(self._model.get_parameter(self._name).detach().flatten(1))
        return self._finite(matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T)

    def _finite(self, matrix: Tensor) -> Tensor:
        if not is_finite(matrix):
            raise InputError(f"{self._name!r} holds NaN or overflows: training has diverged.")
        return matrix


def weight_spectra(model: nn.Module, weights: bool | Selection) -> dict[str, WeightSpectrum]:
    """The spectrum of each chosen parameter with two axes or more. True chooses all that train."""
    if weights is False or weights is None:
        return {}
    names = chosen(model, None if weights is True else weights)
    matrices = [name for name in names if model.get_parameter(name).ndim > 1]
    if not matrices:
        raise InputError(f"`weights` chooses no matrix, only {', '.join(names)}: name some.")
    return {name: WeightSpectrum(model, name) for name in matrices}
