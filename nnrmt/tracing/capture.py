"""The features of one layer of a model, sorted by sample."""

from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Batch, first_tensor, is_finite
from nnrmt.tracing.function import Function, even_alone
from nnrmt.tracing.independence import agree, coupling_error, halves, is_blend
from nnrmt.tracing.readout import Features, Readout
from nnrmt.tracing.torch_internals import unwrapped


class Capture:
    """h(x): n samples -> (n, size), the flattened features of `layer`.

    They are the output of the module of that name, or its first item, when it last runs. The
    name "" stands for the model's own output, after `select`, and None for the readout's input.
    """

    def __init__(self, function: Function, layer: str | None) -> None:
        names = [name for name, _ in function.model.named_modules(remove_duplicate=False)]
        if layer is not None and layer not in names:
            choices = ", ".join(names[1:])
            raise InputError(f"The model has no layer {layer!r}. Choose from: {choices}.")
        self.function, self.layer = function, layer

    def __call__(self, batch: Batch) -> Tensor:
        """Unless the samples are proven to stay apart, every one of them is tested."""
        if self.function.batch_statistics:
            return self._of_one_batch(batch)
        found = self._features(batch) if len(batch) > 1 else None
        if found and found.is_rowwise:
            return found.values.reshape(len(batch), -1)
        block = self._by_sample(batch, found.values, halves(len(batch))) if found else None
        return self.one_by_one(batch) if block is None else block

    def one_by_one(self, batch: Batch) -> Tensor:
        """The features of each sample alone, once they are shown to be those in the batch."""
        alone = [self._flat(batch[[row]]) for row in range(len(batch))]
        if len({len(features) for features in alone}) > 1:
            raise InputError(
                "The layer has more features for some samples than for others, so they cannot be "
                "paired. Name a layer that every sample passes through with layer=."
            )
        block = torch.stack(alone)
        if not self._is_reordering(batch, block):
            if self.function.dtype == torch.float64 or block.is_mps:
                raise coupling_error(self.function, batch)
            Capture(self.function.variant(torch.float64), self.layer).one_by_one(batch)
        return block

    def _of_one_batch(self, batch: Batch) -> Tensor:
        """The features under batch statistics, whose layout shows when the batch is shuffled."""
        values, n = self._features(batch).values, len(batch)
        shuffled = [row for half in halves(n)[::-1] for row in half] if n > 1 else [0]
        block = self._by_sample(batch, values, [shuffled])
        if block is not None:
            return block
        if values.dtype == torch.float64 or values.is_mps:
            raise InputError(
                "The layer's features do not follow their samples when the batch is shuffled. "
                "Name a layer with features for each sample with layer=, and give sequence "
                "layers batch_first=True."
            )
        wide = self.function.variant(torch.float64, self.function.attached)
        return Capture(wide, self.layer)(batch).to(values.dtype)  # rounding may be the cause

    def _by_sample(self, batch: Batch, values: Tensor, subsets: list[list[int]]) -> Tensor | None:
        """`values` as (n, size), if some layout (outer, n, inner) explains the subsets too."""
        n, values = len(batch), values.flatten()
        size, parts = len(values) // n, [(rows, self._flat(batch[rows])) for rows in subsets]
        if len(values) != n * size or any(len(part) != len(rows) * size for rows, part in parts):
            return None
        for inner in (inner for inner in range(size, 0, -1) if size % inner == 0):
            grid = values.view(-1, n, inner)
            if all(agree(grid[:, rows].flatten(), part) for rows, part in parts):
                return grid.transpose(0, 1).flatten(1)
        return None

    def _is_reordering(self, batch: Batch, block: Tensor) -> bool:
        """Tells a model that only reorders its samples from one that couples them."""
        together = self._flat(batch)
        if len(batch) > 1 and len(together) == block.shape[1]:
            if self.layer is None:
                raise InputError(
                    "The last linear layer does not run on the samples, so all would have the "
                    "same features. Name a layer with a row for each sample with layer=. In a "
                    "graph model, take the rows of the nodes before the head."
                )
            together = together.repeat(len(batch))
        runs = [self._flat(batch[rows]) for rows in ([0, -1], [0, 0], [-1, -1])]
        return is_blend(*runs) and agree(together.sort().values, block.flatten().sort().values)

    def _flat(self, batch: Batch) -> Tensor:
        """The layer's entries in the order in which the model has them."""
        return even_alone(lambda some: self._features(some).values, batch).flatten()

    def _features(self, batch: Batch) -> Features:
        found = self._of_module(batch) if self.layer else self._of_model(batch)
        if found is None or found.values.numel() == 0:
            cause = f"Layer {self.layer!r} returns no tensor"
            raise InputError(
                f"{'No linear layer runs' if self.layer is None else cause} for some samples, so "
                "there are no features to compare. Name a layer that runs on all of them with "
                "layer=..., from model.named_modules()."
            )
        values = unwrapped(found.values).to(self.function.dtype)
        if not is_finite(values):
            raise InputError(
                "The layer's features are not finite: the model overflows or holds NaN weights. "
                "Check model(x), or pass x in float64."
            )
        return Features(values if self.function.attached else values.detach(), found.is_rowwise)

    def _of_model(self, batch: Batch) -> Features | None:
        if self.layer is None:
            with Readout(self.function) as readout:
                self.function.run(batch, listener=readout.listen)
            return readout.features
        output = first_tensor(self.function.run(batch))
        return None if output is None else Features.of(output, self.function)

    def _of_module(self, batch: Batch) -> Features | None:
        target, found = self.function.model.get_submodule(self.layer or ""), None

        def listen(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            nonlocal found
            if module is target and (tensor := first_tensor(output)) is not None:
                found = Features.of(tensor, self.function)

        self.function.run(batch, listener=listen)
        return found
