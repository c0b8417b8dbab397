"""Per-sample Jacobians by plain autograd, each sample in a forward pass of its own."""

import warnings

import torch
from torch import Tensor

from nnrmt.empirical.modules.function import Function, derivatives


def vectorised(
    function: Function, names: list[str], batch: Tensor, directions: Tensor
) -> dict[str, Tensor]:
    """∇θ ⟨direction, f(sample)⟩ for each parameter, (n, k, P), in one pass under vmap."""
    constants = {name: value.detach() for name, value in function.copies.items()}

    def jacobian(sample: Tensor) -> dict[str, Tensor]:
        pullback = torch.func.vjp(
            lambda values: function.alone(sample, constants | values),
            {name: constants[name] for name in names},
        )[1]
        return torch.vmap(pullback)(directions)[0]

    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        gradients = torch.vmap(jacobian)(batch)
    shape = len(batch), len(directions), -1
    return {name: gradient.reshape(shape).contiguous() for name, gradient in gradients.items()}


def looped(
    function: Function, names: list[str], batch: Tensor, directions: Tensor
) -> dict[str, Tensor]:
    """The same by loops, for what vmap rejects: RNNs, and control flow that reads the data."""
    leaves = [function.leaves[name] for name in names]
    blocks = [leaf.new_empty(len(batch), len(directions), leaf.numel()) for leaf in leaves]
    for i, sample in enumerate(batch):
        output = function.alone(sample)
        for c, direction in enumerate(directions):
            for block, gradient in zip(blocks, derivatives(output, leaves, direction), strict=True):
                block[i, c] = gradient.flatten()
    return dict(zip(names, blocks, strict=True))
