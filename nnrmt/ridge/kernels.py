"""The forms in which a regression takes its kernels: matrices, blocks of outputs, operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.operators import SMALL, DenseOperator, FactorOperator, Operator
from nnrmt.numerics.tensors import Rows, as_float64, as_real
from nnrmt.ridge.conjugate_gradients import ConjugateGradients
from nnrmt.ridge.direct import dense_solver, factor_solver
from nnrmt.ridge.rounding import EPS64, working_eps
from nnrmt.ridge.solver import SampleBlocks, Solver

Kernel = Rows | Operator


def training_kernel(kernel: Kernel) -> tuple[Tensor | Operator, int]:
    """A square matrix or an operator, and the number of outputs that it couples."""
    if isinstance(kernel, Operator):
        if not kernel.symmetric:
            raise InputError("kernel is not symmetric: make the operator without x2.")
        if isinstance(kernel, DenseOperator):
            return kernel.matrix, 1
        is_small = kernel.shape[0] <= SMALL and not _is_narrow(kernel)
        return _entries(kernel) if is_small else kernel, 1
    matrix = as_real(kernel, "kernel")
    shape = tuple(matrix.shape)
    if matrix.ndim not in (2, 4) or shape[::2] != shape[1::2] or not matrix.numel():
        raise InputError(
            f"kernel has shape {shape}: pass the kernel of the training rows with themselves, "
            "of shape (n, n), or (n, n, k, k) for k outputs."
        )
    return _flattened(matrix), shape[2] if matrix.ndim == 4 else 1


def solver_for(
    kernel: Tensor | Operator,
    layout: SampleBlocks,
    ridges: Sequence[float],
    tolerance: float | None,
    max_iterations: int,
) -> Solver:
    if isinstance(kernel, Tensor):
        require_memory(40 * kernel.numel(), f"a kernel of {len(kernel)} rows", kernel.device)
        return dense_solver(kernel, layout, ridges)
    if isinstance(kernel, FactorOperator) and kernel.narrow:
        return factor_solver(kernel.factor, layout)
    return ConjugateGradients(kernel, layout, tolerance, max_iterations)


def cross_product(cross: Kernel, layout: SampleBlocks, block: Tensor) -> tuple[Tensor, float]:
    """cross @ block in float64, and the `working_eps` of the cross kernel."""
    if not isinstance(cross, Operator):
        matrix, eps = cross_matrix(cross, layout, block.device)
        return matrix @ block, eps
    _check_cross(cross.shape, layout)
    if isinstance(cross, FactorOperator):
        return cross.float64_product(block), EPS64
    return as_float64(cross @ block, block.device), torch.finfo(cross.torch_dtype).eps


def cross_matrix(cross: Kernel, layout: SampleBlocks, device: torch.device) -> tuple[Tensor, float]:
    """The cross kernel in float64, with a row for each test output, and its `working_eps`."""
    matrix = _entries(cross) if isinstance(cross, Operator) else as_real(cross, "cross")
    _check_cross(tuple(matrix.shape), layout)
    return as_float64(_flattened(matrix), device), working_eps(matrix)


def prior_variances(prior: Kernel, rows: int, layout: SampleBlocks) -> Tensor:
    """k(x, x) for each of the `rows` of a cross matrix, from the test kernel or its diagonal."""
    if isinstance(prior, FactorOperator) and prior.symmetric:
        prior = as_float64(prior.factor).square().sum(1)
    given = prior.diagonal() if isinstance(prior, Operator) else as_real(prior, "prior")
    samples, outputs = rows // layout.outputs, layout.outputs
    if given.shape in ((samples, samples), (samples, samples, outputs, outputs)):
        given = given.diagonal().movedim(-1, 0)
    if given.shape == (samples, outputs, outputs):
        given = given.diagonal(dim1=1, dim2=2)
    if given.numel() != rows:
        raise InputError(
            f"prior has shape {tuple(given.shape)} and cross has {samples} rows: pass the kernel "
            "of the test rows with themselves, or its diagonal."
        )
    return given.flatten()


def prior_matrix(prior: Kernel, rows: int, layout: SampleBlocks) -> Tensor:
    """The kernel of the test rows with themselves, for a cross matrix of so many `rows`."""
    given = _entries(prior) if isinstance(prior, Operator) else as_real(prior, "prior")
    samples, outputs = rows // layout.outputs, layout.outputs
    if given.shape not in [(samples, samples, outputs, outputs), *[(rows, rows)] * (outputs == 1)]:
        raise InputError(
            f"prior has shape {tuple(given.shape)} and cross has {samples} rows: pass the whole "
            "kernel of the test rows with themselves."
        )
    return _flattened(given)


def _check_cross(shape: tuple[int, ...], layout: SampleBlocks) -> None:
    n, outputs, _ = layout
    wanted = (n,) if outputs == 1 and len(shape) != 4 else (n, outputs, outputs)
    if shape[1:] != wanted:
        raise InputError(
            f"cross has shape {shape}: pass the kernel between the test rows and the training "
            f"rows, in that order, of shape (n_test, {', '.join(map(str, wanted))})."
        )


def _flattened(matrix: Tensor) -> Tensor:
    return matrix if matrix.ndim == 2 else matrix.transpose(1, 2).flatten(2).flatten(0, 1)


def _entries(kernel: Operator) -> Tensor:
    """The matrix of an operator. That of features is formed in float64, and so is not rounded."""
    rows, columns = kernel.shape
    require_memory(32 * rows * columns, f"a kernel of shape {kernel.shape}", kernel.device)
    if isinstance(kernel, FactorOperator):
        return kernel.float64_matrix()
    indices = torch.arange(columns, device=kernel.device)
    return torch.cat([kernel.columns(some) for some in indices.split(SMALL)], 1)


def _is_narrow(kernel: Operator) -> bool:
    return isinstance(kernel, FactorOperator) and kernel.narrow
