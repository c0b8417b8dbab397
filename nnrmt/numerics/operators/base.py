"""`Operator`: a kernel that is known by its products."""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import positive, whole
from nnrmt.numerics.float64 import as_float64, float64_device
from nnrmt.numerics.operators.lanczos import is_worth_estimating, lanczos_spectrum
from nnrmt.numerics.operators.norm import frobenius_norm
from nnrmt.numerics.operators.spectrum import Spectrum, exact_spectrum
from nnrmt.numerics.operators.symmetric import SMALL, Symmetric
from nnrmt.numerics.operators.top import top_eigenpairs
from nnrmt.numerics.spectra import eigenvalues, resolution_of
from nnrmt.numerics.tensors import Rows, as_real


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
        """Asked only of a symmetric kernel."""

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
        values, vectors = torch.linalg.eigh(self._dense())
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

    def _as_symmetric(self) -> Symmetric:
        eps = torch.finfo(self.torch_dtype).eps
        return Symmetric(
            self._times, self.shape[0], float64_device(self.device), eps, self.progress
        )

    def _block(self, values: Rows, name: str) -> Tensor:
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
