"""Each layer's share of the trace of the NTK, Σ_i Σ_c ‖∇f_c(x_i)‖²."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnrmt.empirical.ntk import empirical_ntk_by_layer
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.randomness import gaussian
from nnrmt.numerics.samples import Batch, Samples
from nnrmt.tracing.function import Function, Select, plain_autograd, selected
from nnrmt.tracing.inputs import Inputs, layer_of

_EXACT_OUTPUTS = 10  # the most outputs that each take a backward pass
_GRADIENTS = 32  # the fewest, over all the samples, in an estimate
_ENTRIES = 7e8  # of all the samples' gradients, beyond which only some samples are taken


class Shares(NamedTuple):
    """The share of each layer, and the largest standard error among them, which is 0 if exact.

    `samples` is the number of those that were taken.
    """

    values: dict[str, float]
    error: float
    samples: int


def ntk_shares(
    model: nn.Module,
    x: Samples,
    owners: Mapping[str, Sequence[str]],
    select: Select,
    seed: int,
    **options: Any,
) -> Shares:
    """The shares of the layers that own these parameters. `options` are those of `empirical_ntk`.

    Of many outputs, each sample takes a random mixture of its own (Hutchinson, 1989). A large model
    takes only some of the samples, which under batch statistics are a batch of their own.
    """
    inputs = Inputs(model, x)
    with plain_autograd(inputs.device):
        uses_batch = options["batch_statistics"]
        function = Function(model, [], inputs.dtype, select, batch_statistics=uses_batch)
        outputs = function(inputs.x.probe()).shape[1]
    most = _ENTRIES / max(sum(parameter.numel() for parameter in model.parameters()), 1)
    n = min(max(int(most**0.5 if uses_batch else most), _GRADIENTS), len(x))
    if is_part := n < len(x):
        x = x[gaussian((len(x),), seed, "samples").argsort()[:n].tolist()]
    (batch,) = x.parts
    count, prefix = -(-_GRADIENTS // n), ""
    if is_mixed := outputs > max(_EXACT_OUTPUTS, count):
        remedy = "pick fewer with select=, or leave ntk_share out of `quantities`"
        require_memory(24 * n * count * outputs, f"The NTK of {outputs:,} outputs", remedy=remedy)
        signs = gaussian((n, count, outputs), seed, "mixtures").sign().to(x.device, inputs.dtype)
        x = Samples([Batch((signs, *batch.args), batch.kwargs)])
        model, select, prefix = _Mixed(model, select), None, "model."

    layers = {prefix + name: layer for layer, names in owners.items() for name in names}
    squares = empirical_ntk_by_layer(
        model, x, diagonal=True, parameters=list(layers), select=select, **options
    )
    owner_of = {layer_of(model, name): layer for name, layer in layers.items()}
    by_sample = torch.zeros(len(owners), n, dtype=torch.float64, device="cpu")
    for module, values in squares.items():
        by_sample[list(owners).index(owner_of[module])] += values.cpu()
    shares = by_sample.sum(1) / by_sample.sum()
    error = (by_sample - shares[:, None] * by_sample.sum(0)).norm(dim=1).max() / by_sample.sum()
    by_layer = dict(zip(owners, shares.tolist(), strict=True))
    return Shares(by_layer, float(error) if is_part or is_mixed else 0.0, n)


class _Mixed(nn.Module):
    """A model's outputs, mixed by the signs that come with each sample."""

    def __init__(self, model: nn.Module, select: Select) -> None:
        super().__init__()
        self.model, self._select = model, select

    def forward(self, signs: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        output = selected(self.model(*args, **kwargs), Batch(args, kwargs), self._select)
        return (signs * output.reshape(len(signs), 1, -1)).sum(2)
