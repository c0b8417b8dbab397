"""Per-sample Jacobians by plain autograd, each sample in a forward pass of its own."""

import warnings

import torch
from torch import Tensor

from nnrmt.numerics.samples import Batch
from nnrmt.tracing.function import Function


class Jacobians:
    """∇θ ⟨direction, f(sample)⟩ for each of the parameters `names`, (n, k, P).

    Unless the function is attached, it must have run on the batch last, so that its guard tells
    what the model does.
    """

    def __init__(self, function: Function, names: list[str]) -> None:
        self.function, self.names, self._needs_loops = function, names, False

    def __call__(self, batch: Batch, directions: Tensor) -> dict[str, Tensor]:
        if not self.names:
            return {}
        # Under vmap no sample requires grad, and a layer norm's second derivatives are wrong.
        self._needs_loops |= self.function.attached or self.function.guard.differentiates
        if not self._needs_loops:
            try:
                return self._vectorised(batch, directions)
            except RuntimeError:  # vmap rejects RNNs, and control flow that reads the data
                self._needs_loops = True
        return self._looped(batch, directions)

    def _vectorised(self, batch: Batch, directions: Tensor) -> dict[str, Tensor]:
        function = self.function
        constants = {name: value.detach() for name, value in function.state.parameters.items()}

        def jacobian(tensors: list[Tensor]) -> dict[str, Tensor]:
            sample = batch.with_tensors([tensor[None] for tensor in tensors])
            pullback = torch.func.vjp(
                lambda values: function.outputs(sample, constants | values)[0],
                {name: constants[name] for name in self.names},
            )[1]
            return torch.vmap(pullback)(directions)[0]

        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            gradients = torch.vmap(jacobian)(batch.tensors)
        shape = len(batch), len(directions), -1
        return {name: gradient.reshape(shape).contiguous() for name, gradient in gradients.items()}

    def _looped(self, batch: Batch, directions: Tensor) -> dict[str, Tensor]:
        function = self.function
        leaves = [function.leaves[name] for name in self.names]
        blocks = [leaf.new_empty(len(batch), len(directions), leaf.numel()) for leaf in leaves]
        for i in range(len(batch)):
            output = function.outputs(batch[i : i + 1])[0]
            for c, direction in enumerate(directions):
                gradients = function.derivatives(output, leaves, direction)
                for block, gradient in zip(blocks, gradients, strict=True):
                    block[i, c] = gradient.flatten()
        return dict(zip(self.names, blocks, strict=True))
