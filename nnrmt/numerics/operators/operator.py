"""`Operator`, a kernel that is known by its products, and those whose entries are at hand."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import positive, whole
from nnrmt.numerics.operators.lanczos import (
    SMALL,
    SymmetricMap,
    frobenius_norm,
    is_worth_estimating,
    lanczos_spectrum,
    top_eigenpairs,
)
from nnrmt.numerics.operators.spectrum import Spectrum, exact_spectrum
from nnrmt.numerics.spectra import can_diagonalise, eigenpairs, eigenvalues, resolution_of
from nnrmt.numerics.tensors import Rows, as_float64, as_real, float64_device, warn_of_detaching

_CHUNK = 2**22  # entries of a factor that are held in float64 at a time


class Operator(LinearOperator, ABC):
    """A kernel matrix that is never stored. It is a SciPy `LinearOperator` too.

    `op @ v` takes a vector or a block of columns, and gives a tensor for a tensor and an array
    for an array. A subclass supplies `_multiply` and `_diagonal`.

    Attributes:
        shape: (n, n), or (n, n2) for the kernel between two sets of samples.
        symmetric: whether it is the kernel of one set with itself. Only then has it a spectrum.
        torch_dtype: float32 or float64. `dtype` is the same in NumPy's terms, as SciPy needs.
        device: where its products are computed.
        progress: whether iterations that last over two seconds show a bar.

    Examples:
        >>> import torch, nnrmt
        >>> op = nnrmt.ntk_operator(torch.nn.Linear(3, 1), torch.eye(3))  # I + 11ᵀ
        >>> op @ torch.ones(3)
        tensor([4., 4., 4.])
    """

    cheap_columns = False  # whether `columns` costs far less than a product for each
    progress = True

    def __init__(
        self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, *, symmetric: bool
    ) -> None:
        super().__init__(np.dtype(str(dtype).removeprefix("torch.")), shape)
        self.torch_dtype, self.device, self.symmetric = dtype, device, symmetric

    @abstractmethod
    def _multiply(self, block: Tensor) -> Tensor:
        """K @ block, for a block of shape (shape[1], k) in this dtype and on this device."""

    @abstractmethod
    def _diagonal(self) -> Tensor:
        """The diagonal, which is asked only of a symmetric kernel."""

    def columns(self, indices: Tensor) -> Tensor:
        """K[:, indices], for a tensor of indices on this device.

        Examples:
            >>> import torch, nnrmt
            >>> op = nnrmt.ntk_operator(torch.nn.Linear(3, 1), torch.eye(3))
            >>> op.columns(torch.tensor([1])).T
            tensor([[1., 2., 1.]])
        """
        units = torch.arange(self.shape[1], device=self.device)[:, None] == indices
        return self._multiply(units.to(self.torch_dtype))

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, LinearOperator):
            return super().__matmul__(other)
        if not isinstance(other, Tensor):
            array = np.array(other)
            product = (self @ torch.from_numpy(array)).cpu().numpy()
            return product.astype(np.result_type(self.dtype, array.dtype), copy=False)
        block = self._block(other, "v").to(self.torch_dtype).to(self.device)
        return self._multiply(block).reshape(self.shape[0], *other.shape[1:])

    def diagonal(self) -> Tensor:
        """The kernel of each sample with itself, exactly, of shape (n,).

        Examples:
            >>> import torch, nnrmt
            >>> nnrmt.ntk_operator(torch.nn.Linear(3, 1), torch.eye(3)).diagonal()
            tensor([2., 2., 2.])
        """
        self._require_symmetric("diagonal")
        return self._known_diagonal.clone()

    def trace(self) -> float:
        """Tr K, exactly.

        Examples:
            >>> import torch, nnrmt
            >>> nnrmt.ntk_operator(torch.nn.Linear(3, 1), torch.eye(3)).trace()
            6.0
        """
        return float(as_float64(self.diagonal()).sum())

    def top(self, k: int) -> tuple[Tensor, Tensor]:
        """The k largest eigenvalues, descending, and their eigenvectors as columns (n, k).

        Examples:
            >>> import torch, nnrmt
            >>> values, vectors = nnrmt.ntk_operator(torch.nn.Linear(3, 1), torch.eye(3)).top(2)
            >>> values, vectors.shape
            (tensor([4., 1.]), torch.Size([3, 2]))
        """
        self._require_symmetric("eigenvalues")
        if (k := whole("k", k)) > self.shape[0]:
            raise InputError(f"k={k} is more than the kernel's {self.shape[0]} eigenvalues.")
        values, vectors = (part.to(self.torch_dtype).to(self.device) for part in self._top(k))
        return values, vectors

    def spectrum(self, tolerance: float = 0.02, seed: int = 0) -> Spectrum:
        """The distribution of all the eigenvalues, by stochastic Lanczos quadrature.

        It is exact for a kernel with a narrow factor, and for one so small that its matrix is the
        cheaper way: up to about 1900 rows, at the default tolerance.

        Args:
            tolerance: the Kolmogorov distance to stay within. It sets the numbers of probes and
                of steps, and an `AccuracyWarning` says if it was not reached.
            seed: of the random probes.

        Examples:
            >>> import torch, nnrmt
            >>> op = nnrmt.ntk_operator(torch.nn.Linear(3, 1), torch.eye(3))
            >>> op.spectrum().eigenvalues.round(3)
            array([1., 1., 4.])
        """
        self._require_symmetric("spectrum")
        tolerance, seed = positive("tolerance", tolerance), whole("seed", seed, least=0)
        if (values := self._eigenvalues()) is None:
            if is_worth_estimating(self.shape[0], tolerance):
                return lanczos_spectrum(self._as_symmetric(), tolerance, seed)
            values = eigenvalues(self._dense())
        return exact_spectrum(values, resolution_of(values, self.torch_dtype))

    def frobenius_norm(self) -> float:
        """‖K‖_F, with a standard error of 0.25% where it is not exact.

        Examples:
            >>> import torch, nnrmt
            >>> nnrmt.ntk_operator(torch.nn.Linear(1, 1), torch.zeros(3, 1)).frobenius_norm()
            3.0
        """
        self._require_symmetric("Frobenius norm")
        return self._known_norm

    def effective_rank(self) -> float:
        """(Tr K)²/Tr K², which is r for a kernel with r equal eigenvalues and no others.

        Examples:
            >>> import torch, nnrmt
            >>> round(nnrmt.ntk_operator(torch.nn.Linear(3, 1), torch.eye(3)).effective_rank(), 3)
            2.0
        """
        return (self.trace() / (self.frobenius_norm() or math.nan)) ** 2

    def alignment(self, y: Rows, centred: bool = False) -> float:
        """The cosine between K and yyᵀ (Cristianini, Shawe-Taylor, Elisseeff and Kandola, 2001).

        Args:
            y: numbers of shape (n,) or (n, k). Give classes as ±1 or as one-hot rows.
            centred: whether to remove the means of the features and of y first (Cortes, Mohri
                and Rostamizadeh, 2012).

        Examples:
            >>> import torch, nnrmt
            >>> x = torch.tensor([[1.0], [2.0], [3.0]])
            >>> round(nnrmt.ntk_operator(torch.nn.Linear(1, 1), x).alignment(x, centred=True), 3)
            1.0
        """
        self._require_symmetric("alignment")
        y = as_float64(self._block(y, "y"), self.device)
        kernel, y = (self.centred(), y - y.mean(0)) if centred else (self, y)
        scale = kernel.frobenius_norm() * float((y.T @ y).norm())
        return float((y * kernel._times(y)).sum()) / (scale or math.nan)

    def centred(self) -> "Operator":
        """H K H with H = I − 11ᵀ/n, the kernel of the features less their mean.

        Examples:
            >>> import torch, nnrmt
            >>> nnrmt.ntk_operator(torch.nn.Linear(2, 1), torch.eye(2)).centred().trace()
            1.0
        """
        self._require_symmetric("centred form")
        return _Centred(self)

    # What a subclass that knows more than products can do better.

    def _top(self, k: int) -> tuple[Tensor, Tensor]:
        if self.shape[0] > max(SMALL, 3 * k):
            size = float(self.diagonal().max()) or 1.0
            return top_eigenpairs(self._as_symmetric(), k, size)
        values, vectors = eigenpairs(self._dense())
        return values[-k:].flip(0), vectors[:, -k:].flip(1)

    def _eigenvalues(self) -> np.ndarray | None:
        return eigenvalues(self._dense()) if self.shape[0] <= SMALL else None

    def _norm(self) -> float:
        if self.shape[0] <= SMALL:
            return float(self._dense().norm())
        return frobenius_norm(self._as_symmetric())

    # What SciPy asks for.

    def _matmat(self, block: np.ndarray) -> np.ndarray:
        return self @ block

    def _adjoint(self) -> "Operator":
        self._require_symmetric("transpose")
        return self

    _transpose = _adjoint

    # The rest.

    @functools.cached_property
    def _known_diagonal(self) -> Tensor:
        return self._diagonal()

    @functools.cached_property
    def _known_norm(self) -> float:
        return self._norm()

    def _times(self, block: Tensor) -> Tensor:
        return as_float64(self @ block)

    def _dense(self) -> Tensor:
        return as_float64(self.columns(torch.arange(self.shape[1], device=self.device)))

    def _as_symmetric(self) -> SymmetricMap:
        eps = torch.finfo(self.torch_dtype).eps
        return SymmetricMap(
            self._times, self.shape[0], float64_device(self.device), eps, self.progress
        )

    def _block(self, values: Rows, name: str) -> Tensor:
        warn_of_detaching("an operator's result", **{name: values})
        block = as_real(values, name)
        if block.ndim not in (1, 2) or len(block) != self.shape[1]:
            raise InputError(
                f"{name} has shape {tuple(block.shape)} and the kernel has shape {self.shape}: "
                f"pass ({self.shape[1]},) or ({self.shape[1]}, k)."
            )
        return block.reshape(len(block), -1)

    def _require_symmetric(self, wanted: str) -> None:
        if not self.symmetric:
            raise InputError(
                f"the kernel between two sets of samples, of shape {self.shape}, gives products "
                f"but no {wanted}: make the operator without x2."
            )


class _Centred(Operator):
    """H K H, where H removes the mean of a column."""

    def __init__(self, kernel: Operator) -> None:
        super().__init__(kernel.shape, kernel.torch_dtype, kernel.device, symmetric=True)
        self._kernel, self.cheap_columns = kernel, kernel.cheap_columns
        self.progress = kernel.progress

    def _multiply(self, block: Tensor) -> Tensor:
        image = self._kernel @ (block - block.mean(0))
        return image - image.mean(0)

    def _diagonal(self) -> Tensor:
        return self._kernel.diagonal() - 2 * self._means + self._means.mean()

    def columns(self, indices: Tensor) -> Tensor:
        columns = self._kernel.columns(indices) - self._means[:, None]
        return columns - columns.mean(0)

    @functools.cached_property
    def _means(self) -> Tensor:
        return self._kernel @ torch.full_like(self._kernel.diagonal(), 1 / self.shape[0])


class DenseOperator(Operator):
    """A stored float32 or float64 matrix."""

    cheap_columns = True

    def __init__(self, matrix: Tensor, *, symmetric: bool = True) -> None:
        rows, columns = matrix.shape
        super().__init__((rows, columns), matrix.dtype, matrix.device, symmetric=symmetric)
        self.matrix = matrix

    def _multiply(self, block: Tensor) -> Tensor:
        return self.matrix @ block

    def _diagonal(self) -> Tensor:
        return self.matrix.diagonal()

    def columns(self, indices: Tensor) -> Tensor:
        return self.matrix[:, indices]

    def _eigenvalues(self) -> np.ndarray:
        return eigenvalues(self.matrix)

    def _norm(self) -> float:
        return float(as_float64(self.matrix).norm())

    def centred(self) -> Operator:
        matrix = as_float64(self.matrix)
        matrix = matrix - matrix.mean(0)
        return DenseOperator(matrix.sub_(matrix.mean(1, keepdim=True)))


class FactorOperator(Operator):
    """K = F Fᵀ for features F of shape (n, width), or F Gᵀ with the `others` G.

    If the width is at most n, all is found exactly from the width × width matrix FᵀF.
    """

    cheap_columns = True

    def __init__(self, factor: Tensor, others: Tensor | None = None) -> None:
        self.factor, self._others = factor, factor if others is None else others
        shape = len(factor), len(self._others)
        super().__init__(shape, factor.dtype, factor.device, symmetric=others is None)
        self.narrow = factor.shape[1] <= len(factor) and can_diagonalise(factor.shape[1])
        self._chunk_rows = max(_CHUNK // factor.shape[1], 1)

    def _multiply(self, block: Tensor) -> Tensor:
        return self.factor @ (self._others.T @ block)

    def _diagonal(self) -> Tensor:
        return torch.linalg.vector_norm(self.factor, dim=1).square()

    def columns(self, indices: Tensor) -> Tensor:
        return self.factor @ self._others[indices].T

    def _eigenvalues(self) -> np.ndarray | None:
        if not self.narrow:
            return super()._eigenvalues()
        zeros = np.zeros(len(self.factor) - len(self.gram))
        return np.sort(np.r_[zeros, eigenvalues(self.gram)])

    def _top(self, k: int) -> tuple[Tensor, Tensor]:
        if not self.narrow:
            return super()._top(k)
        values, vectors = eigenpairs(self.gram)
        leading = vectors.flip(1)[:, :k]
        images = torch.cat([chunk @ leading for chunk in self._chunks(self.factor)])
        beyond = k - images.shape[1]
        # QR normalises the images, and completes them with vectors of the eigenvalue 0.
        pad = torch.nn.functional.pad
        return pad(values.flip(0)[:k], (0, beyond)), torch.linalg.qr(pad(images, (0, beyond))).Q

    def _norm(self) -> float:
        return float(self.gram.norm()) if self.narrow else super()._norm()

    def centred(self) -> Operator:
        return FactorOperator(self.factor - self.factor.mean(0))

    def float64_product(self, block: Tensor) -> Tensor:
        """K @ block, with all the sums in float64."""
        others = self._chunks(self._others)
        parts = as_float64(block, self.device).split(self._chunk_rows)
        weights = functools.reduce(Tensor.add_, map(lambda g, part: g.T @ part, others, parts))
        return torch.cat([chunk @ weights for chunk in self._chunks(self.factor)]).to(block.device)

    def float64_matrix(self) -> Tensor:
        """K itself, with all the sums in float64."""
        step = max(_CHUNK // sum(self.shape), 1)
        pairs = zip(self.factor.split(step, 1), self._others.split(step, 1), strict=True)
        return functools.reduce(Tensor.add_, (as_float64(f) @ as_float64(g).T for f, g in pairs))

    @functools.cached_property
    def gram(self) -> Tensor:
        """FᵀF, in float64."""
        squares = (chunk.T @ chunk for chunk in self._chunks(self.factor))
        return functools.reduce(Tensor.add_, squares)

    def _chunks(self, features: Tensor) -> Iterator[Tensor]:
        return map(as_float64, features.split(self._chunk_rows))


def distance(first: Operator, second: Operator) -> float:
    """‖K₁ − K₂‖_F for symmetric kernels, exact wherever `frobenius_norm` is."""
    if isinstance(first, DenseOperator) and isinstance(second, DenseOperator):
        return float((as_float64(first.matrix) - as_float64(second.matrix)).norm())
    if (
        isinstance(first, FactorOperator)
        and isinstance(second, FactorOperator)
        and first.narrow
        and first.factor.shape == second.factor.shape
    ):
        return _between_factors(as_float64(first.factor), as_float64(second.factor))
    return _Difference(first, second).frobenius_norm()


def _between_factors(f: Tensor, g: Tensor) -> float:
    # F Fᵀ − G Gᵀ = (S Dᵀ + D Sᵀ)/2, and in this form a small distance is not lost in rounding.
    s, d = f + g, f - g
    mixed = s.T @ d
    return math.sqrt(max(float(((s.T @ s) * (d.T @ d) + mixed * mixed.T).sum()) / 2, 0))


class _Difference(Operator):
    def __init__(self, first: Operator, second: Operator) -> None:
        super().__init__(first.shape, first.torch_dtype, first.device, symmetric=True)
        self._first, self._second = first, second

    def _multiply(self, block: Tensor) -> Tensor:
        return self._first @ block - self._second @ block

    def _diagonal(self) -> Tensor:
        return self._first.diagonal() - self._second.diagonal()
