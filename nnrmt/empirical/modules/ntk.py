"""The empirical neural tangent kernel of any module."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from nnrmt.empirical.modules.blocking import WORKSPACE, blocked_kernels
from nnrmt.empirical.modules.differentiable import attached_kernels
from nnrmt.empirical.modules.features import Pairing
from nnrmt.empirical.modules.gradients import Gradients
from nnrmt.errors import InputError
from nnrmt.numerics.products import resolve_backend
from nnrmt.numerics.samples import Source
from nnrmt.tracing.function import Function, plain_autograd
from nnrmt.tracing.inputs import Inputs
from nnrmt.tracing.parameters import Selection, chosen, layer_of
from nnrmt.tracing.selection import Select

Outputs = Literal["sum", "full"]
Method = Literal["auto", "jacobian"]


def empirical_ntk(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    outputs: Outputs = "sum",
    *,
    diagonal: bool = False,
    parameters: Selection = None,
    select: Select = None,
    dtype: torch.dtype | None = None,
    differentiable: bool = False,
    method: Method = "auto",
    memory: float = 1e9,
    backend: str = "auto",
    progress: bool = True,
) -> Tensor:
    """The neural tangent kernel of a model: the Gram matrix of its samples' gradients.

    K[i, j, c, e] = ⟨∇θ f_c(x_i), ∇θ f_e(x2_j)⟩, for a model with k outputs a sample.

    Args:
        model: Deterministic, with no batch statistics; usually in eval mode. It is not changed.
        x: n samples: a tensor or array (n, ...), a tuple of positional arguments, a mapping of
            keywords, a `Dataset` or a `DataLoader`. The kernel has their device and dtype, or the
            model's dtype if some are integers, and is never narrower than float32.
        x2: n2 samples; by default `x`.
        outputs: "sum" gives Σ_c K[i, j, c, c], (n, n2). "full" gives K, (n, n2, k, k).
        diagonal: Only i = j, (n,) or (n, k, k), at a cost linear in n.
        parameters: Names of parameters or modules, patterns such as "*.bias", or the tensors; by
            default all that require grad.
        select: Takes f from what the model returns: a key, an index, or a function of the
            output, or of the output and the batch.
        dtype: `torch.float32` or `torch.float64`, for the work and the kernel, whatever x's is.
        differentiable: Whether gradients flow from the kernel to `x`, `x2` and the parameters.
            That holds whole Jacobians, whatever `memory` is. By default the kernel is detached.
        method: "auto" takes the cheapest exact route for each parameter. "jacobian" takes plain
            per-sample Jacobians for all of them, as a cross-check.
        memory: About how many bytes to use, besides the result and a few copies of the
            parameters. It changes the speed, and the result only by rounding.
        backend: For float32 products on the CPU: "torch", "onednn", or "auto" for the faster.
        progress: Whether a call that lasts over two seconds shows a bar.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.empirical_ntk(torch.nn.Linear(2, 1), torch.eye(2))  # XXᵀ, and 1 from the bias
        tensor([[2., 1.],
                [1., 2.]])
    """
    options = parameters, select, dtype, differentiable, method, memory, backend, progress
    return _kernels(model, x, x2, outputs, diagonal, *options, by_layer=False)[""]


def empirical_ntk_by_layer(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    outputs: Outputs = "sum",
    *,
    diagonal: bool = False,
    parameters: Selection = None,
    select: Select = None,
    dtype: torch.dtype | None = None,
    differentiable: bool = False,
    method: Method = "auto",
    memory: float = 1e9,
    backend: str = "auto",
    progress: bool = True,
) -> dict[str, Tensor]:
    """Each layer's share of the neural tangent kernel.

    K = Σ_layer K_layer, with the arguments and shapes of `empirical_ntk`. A layer is named as in
    `model.named_modules()`. A parameter of the model itself, or of a `ParameterList` or
    `ParameterDict`, is a layer under its own name. A tied parameter counts once, in the first
    layer that holds it.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.empirical_ntk_by_layer(torch.nn.Linear(2, 1), torch.eye(2), diagonal=True)
        {'weight': tensor([1., 1.]), 'bias': tensor([1., 1.])}
    """
    options = parameters, select, dtype, differentiable, method, memory, backend, progress
    return _kernels(model, x, x2, outputs, diagonal, *options, by_layer=True)


def check_options(method: str, memory: float, backend: str) -> None:
    if method not in ("auto", "jacobian"):
        raise InputError(f'method must be "auto" or "jacobian", not {method!r}.')
    if not 0 < memory < math.inf:
        raise InputError(f"memory must be a positive number of bytes, such as 1e9, not {memory}.")
    if backend != "auto":
        resolve_backend(backend)


def _kernels(
    model: nn.Module,
    x: Source,
    x2: "Source | None",
    outputs: Outputs,
    diagonal: bool,
    parameters: Selection,
    select: Select,
    dtype: torch.dtype | None,
    differentiable: bool,
    method: Method,
    memory: float,
    backend: str,
    progress: bool,
    by_layer: bool,
) -> dict[str, Tensor]:
    check_options(method, memory, backend)
    if outputs not in ("sum", "full"):
        raise InputError(f'outputs must be "sum" or "full", not {outputs!r}.')
    if diagonal and x2 is not None and x2 is not x:
        raise InputError("diagonal=True pairs each sample of x with itself. Leave x2 out.")
    inputs = Inputs(model, x, x2, dtype)
    if not differentiable:
        inputs.warn_of_detaching("Pass differentiable=True.", stacklevel=3)
    layers = {n: layer_of(model, n) if by_layer else "" for n in chosen(model, parameters)}
    partners = 1 if diagonal else len(inputs.x2)
    pairing = Pairing(outputs == "full", diagonal, partners, int(WORKSPACE * memory), backend)

    with plain_autograd(inputs.device):
        function = Function(model, list(layers), inputs.dtype, select)
        taped = set(layers) if method == "auto" and not differentiable else set()
        gradients = Gradients(function, layers, taped, pairing)
        if differentiable:
            kernels = attached_kernels(gradients, inputs.x, inputs.x2)
        else:
            kernels = gradients.run(
                lambda proven: blocked_kernels(proven, inputs.x, inputs.x2, memory, progress)
            )

    def shaped(kernel: Tensor) -> Tensor:
        kernel = kernel.transpose(1, 2) if pairing.full else kernel[:, 0, :, 0]
        return inputs.result(kernel[:, 0] if diagonal else kernel)

    return {layer: shaped(kernels.pop(layer)) for layer in list(kernels)}
