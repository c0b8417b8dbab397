"""The empirical neural tangent kernel of any module."""

import math
from typing import Literal

from torch import Tensor, nn

from nnrmt.empirical.modules.arguments import Inputs, Samples, Selection, layer_of, select
from nnrmt.empirical.modules.blocking import WORKSPACE, blocked_kernels
from nnrmt.empirical.modules.features import Pairing
from nnrmt.empirical.modules.function import Function, plain_autograd
from nnrmt.empirical.modules.gradients import Gradients, Unproven
from nnrmt.errors import InputError

Outputs = Literal["sum", "full"]
Method = Literal["auto", "jacobian"]


def empirical_ntk(
    model: nn.Module,
    x: Samples,
    x2: Samples | None = None,
    outputs: Outputs = "sum",
    *,
    diagonal: bool = False,
    parameters: Selection = None,
    method: Method = "auto",
    memory: float = 1e9,
) -> Tensor:
    """K[i, j, c, e] = ⟨∇θ f_c(x_i), ∇θ f_e(x2_j)⟩, for a model (n, ...) -> (n, ...) with k outputs.

    Args:
        model: Deterministic, with no batch statistics; usually in eval mode. It is not changed.
        x: (n, ...). The kernel has its device and dtype, or the model's dtype if it is integer.
        x2: (n2, ...); by default `x`.
        outputs: "sum" gives Σ_c K[i, j, c, c], (n, n2). "full" gives K, (n, n2, k, k).
        diagonal: Only i = j, (n,) or (n, k, k), at a cost linear in n.
        parameters: Names of parameters or modules, or the tensors; by default all that require
            grad.
        method: "auto" takes the cheapest exact route for each parameter. "jacobian" takes plain
            per-sample Jacobians for all of them, as a cross-check.
        memory: About how many bytes to use, besides the result and a few copies of the
            parameters. It changes the speed, and the result only by rounding.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.
    """
    return _kernels(model, x, x2, outputs, diagonal, parameters, method, memory, by_layer=False)[""]


def empirical_ntk_by_layer(
    model: nn.Module,
    x: Samples,
    x2: Samples | None = None,
    outputs: Outputs = "sum",
    *,
    diagonal: bool = False,
    parameters: Selection = None,
    method: Method = "auto",
    memory: float = 1e9,
) -> dict[str, Tensor]:
    """K = Σ_layer K_layer: the terms of `empirical_ntk`, with the same arguments and shapes.

    A layer is named as in `model.named_modules()`. A parameter of the model itself, or of a
    `ParameterList` or `ParameterDict`, is a layer under its own name. A tied parameter counts
    once, in the first layer that holds it.
    """
    return _kernels(model, x, x2, outputs, diagonal, parameters, method, memory, by_layer=True)


def _kernels(
    model: nn.Module,
    x: Samples,
    x2: Samples | None,
    outputs: Outputs,
    diagonal: bool,
    parameters: Selection,
    method: Method,
    memory: float,
    by_layer: bool,
) -> dict[str, Tensor]:
    _check_options(outputs, method, memory)
    if diagonal and x2 is not None and x2 is not x:
        raise InputError("diagonal=True pairs each sample of x with itself. Leave x2 out.")
    inputs = Inputs(model, x, x2)
    layers = {n: layer_of(model, n) if by_layer else "" for n in select(model, parameters)}
    partners = 1 if diagonal else len(inputs.x2)
    pairing = Pairing(outputs == "full", diagonal, partners, int(WORKSPACE * memory))

    with plain_autograd(inputs.x.device):
        function = Function(model, list(layers), inputs.dtype)
        taped = set(layers) if method == "auto" else set()
        while True:
            gradients = Gradients(function, layers, taped, pairing)
            try:
                kernels = blocked_kernels(gradients, inputs.x, inputs.x2, memory)
                break
            except Unproven as failure:
                if not failure.names & taped:
                    raise
                taped -= failure.names

    def shaped(kernel: Tensor) -> Tensor:
        kernel = kernel.transpose(1, 2) if pairing.full else kernel[:, 0, :, 0]
        return inputs.result(kernel[:, 0] if diagonal else kernel)

    return {layer: shaped(kernels.pop(layer)) for layer in list(kernels)}


def _check_options(outputs: str, method: str, memory: float) -> None:
    if outputs not in ("sum", "full"):
        raise InputError(f'outputs must be "sum" or "full", not {outputs!r}.')
    if method not in ("auto", "jacobian"):
        raise InputError(f'method must be "auto" or "jacobian", not {method!r}.')
    if not 0 < memory < math.inf:
        raise InputError(f"memory must be a positive number of bytes, such as 1e9, not {memory}.")
