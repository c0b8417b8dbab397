"""`ntk_operator` and `ck_operator`."""

import math
from functools import partial

import torch
from torch import nn

from nnrmt.empirical.modules.blocking import WORKSPACE, Plan, blocks_of
from nnrmt.empirical.modules.ck import LayerFeatures
from nnrmt.empirical.modules.features import Pairing
from nnrmt.empirical.modules.gradients import Features, Gradients
from nnrmt.empirical.modules.ntk import Method, check_options
from nnrmt.empirical.modules.operators.tiled import NarrowOperator, Tile, TiledOperator
from nnrmt.numerics.operators import FactorOperator, Operator
from nnrmt.numerics.samples import Samples, Source
from nnrmt.tracing.function import Function, plain_autograd
from nnrmt.tracing.inputs import Inputs
from nnrmt.tracing.parameters import Selection, chosen
from nnrmt.tracing.selection import Select

_REMEDY = "Only the dense kernels take differentiable=True."


def ntk_operator(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    *,
    parameters: Selection = None,
    select: Select = None,
    dtype: torch.dtype | None = None,
    method: Method = "auto",
    memory: float = 1e9,
    backend: str = "auto",
    progress: bool = True,
) -> Operator:
    """The neural tangent kernel of more samples than its matrix has room for.

    K v = Σ_c J_c(x) (J_c(x2)ᵀ v), of shape (n, n2), where J_c is the Jacobian of output c. This is
    the kernel of `empirical_ntk` with outputs="sum", and the arguments are the same. It keeps the
    weights that the model has now. As many of the samples' gradients as fit in `memory` bytes are
    held, in factors where they can be, and each product computes the rest again.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Examples:
        >>> import torch, nnrmt
        >>> op = nnrmt.ntk_operator(torch.nn.Linear(1, 1), torch.ones(100_000, 1))  # all twos
        >>> op.shape, float((op @ torch.ones(100_000))[0])
        ((100000, 100000), 200000.0)
    """
    check_options(method, memory, backend)
    inputs = Inputs(model, x, x2, dtype)
    inputs.warn_of_detaching(_REMEDY, stacklevel=2)
    names = chosen(model, parameters)

    def operator(gradients: Gradients) -> Operator:
        leaves = sum(leaf.nbytes for leaf in gradients.function.leaves.values())
        most = int(WORKSPACE * memory / 2 / leaves)  # a product sums a gradient for each output
        plan = Plan.of(gradients, inputs.x, inputs.x2, memory, held=1, most_outputs=most)
        sides = [blocks_of(samples, plan.batch) for samples in inputs.sets]
        terms = []
        for chunk in plan.chunks:
            directions = plan.directions(chunk, inputs.dtype, inputs.device)
            make = partial(gradients.features, directions=directions, batch_size=plan.batch)
            tiles = [[Tile(block.rows, partial(make, block)) for block in side] for side in sides]
            terms.append((tiles[0], tiles[-1]))
        return TiledOperator(terms, inputs, memory, backend, progress)

    with plain_autograd(inputs.device):
        function = Function(model, names, inputs.dtype, select)
        # With one partner to a sample, building a gradient weighs fully against its factors.
        pairing = Pairing(False, False, 1, int(WORKSPACE * memory), backend)
        taped = set(names) if method == "auto" else set()
        return Gradients(function, dict.fromkeys(names, ""), taped, pairing).run(operator)


def ck_operator(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    layer: str | None = None,
    *,
    select: Select = None,
    dtype: torch.dtype | None = None,
    memory: float = 1e9,
    progress: bool = True,
) -> Operator:
    """The conjugate kernel of more samples than its matrix has room for.

    K v = H(x) (H(x2)ᵀ v) / size, of shape (n, n2), where the rows of H are the features of
    `empirical_ck`, whose arguments it takes. If a sample has at most n features, the spectrum is
    exact, from the size × size matrix HᵀH, provided that fits in `memory` bytes. Features that do
    not fit are computed again for each product, with the weights that the model has now.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Examples:
        >>> import torch, nnrmt
        >>> op = nnrmt.ck_operator(torch.nn.Linear(2, 1), torch.ones(100_000, 2))  # all ones
        >>> round(float(op.top(1)[0]))
        100000
    """
    inputs = Inputs(model, x, x2, dtype)
    inputs.warn_of_detaching(_REMEDY, stacklevel=2)
    with plain_autograd(inputs.device):
        features = LayerFeatures(Function(model, [], inputs.dtype, select), inputs, layer, memory)
        size, scale = features.size, 1 / math.sqrt(features.size)
        if sum(map(len, inputs.sets)) * size * inputs.dtype.itemsize <= (1 - WORKSPACE) * memory:
            factors = [features(samples, progress).mul_(scale) for samples in inputs.sets]
            inputs.finite(torch.cat([factor.norm(dim=1).square() for factor in factors]))
            operator = FactorOperator(*factors)
            operator.progress = progress
            return operator

    def make(samples: Samples) -> Features:
        return {(): features(samples, progress=False).mul_(scale)[:, None]}

    sides = [blocks_of(samples, features.batch) for samples in inputs.sets]
    tiles = [[Tile(block.rows, partial(make, block.samples)) for block in side] for side in sides]
    kind = NarrowOperator if size <= len(inputs.x) and 8 * size**2 <= memory else TiledOperator
    return kind([(tiles[0], tiles[-1])], inputs, memory, "auto", progress)
