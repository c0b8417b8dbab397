"""The empirical conjugate kernel of any module."""

import torch
from torch import Tensor, nn

from nnrmt.empirical.batch_norm import normalised_by
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import flag, positive
from nnrmt.numerics.products import gram
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.samples import Samples, Source
from nnrmt.tracing.capture import Capture
from nnrmt.tracing.function import Function, Select, plain_autograd
from nnrmt.tracing.independence import refusing_a_fixed_batch, repeats
from nnrmt.tracing.inputs import Inputs

_USE_AN_OPERATOR = "pass fewer samples, or use ck_operator, which holds no n × n matrix"
_BATCHES = 8, 2048  # the fewest and the most samples in a forward pass


def empirical_ck(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    layer: str | None = None,
    *,
    batch_statistics: bool = False,
    select: Select = None,
    dtype: torch.dtype | None = None,
    differentiable: bool = False,
    memory: float = 1e9,
    progress: bool = True,
) -> Tensor:
    """The conjugate kernel of a model: the Gram matrix of one layer's features.

    K[i, j] = ⟨h(x_i), h(x2_j)⟩ / size(h), of shape (n, n2), for the flattened features h.

    Args:
        model: Deterministic, so with its dropout in eval mode. It is not changed.
        x: n samples, in any form that `empirical_ntk` takes.
        x2: n2 samples; by default `x`.
        layer: A name from `model.named_modules()`; h is its output, or the first item of that.
            By default h is the input of the last `nn.Linear` that runs or, without one, of the
            last product with a weight. A layer that runs more than once is read the last time.
        batch_statistics: Whether `x` is one batch by whose statistics every batch norm works,
            as in training. The same statistics then normalise `x2`.
        select: In place of `layer`, takes h from what the model returns: a key, an index, or a
            function of the output, or of the output and the batch.
        dtype: `torch.float32` or `torch.float64`, for the work and the kernel.
        differentiable: Whether gradients flow from the kernel to `x`, `x2` and the parameters.
            By default it is detached.
        memory: About how many bytes a forward pass may use.
        progress: Whether a call that lasts over two seconds shows a bar.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.empirical_ck(torch.nn.Linear(2, 1), torch.tensor([[1.0, 1.0], [2.0, 0.0]]))
        tensor([[1., 1.],
                [1., 2.]])
    """
    inputs = Inputs(model, x, x2, dtype)
    if not differentiable:
        inputs.warn_of_detaching("Pass differentiable=True.")
    n, n2, itemsize = len(inputs.x), len(inputs.x2), inputs.dtype.itemsize
    name = f"The CK of {n:,} × {n2:,} samples"
    require_memory(n * n2 * itemsize, name, inputs.device, _USE_AN_OPERATOR)
    with plain_autograd(inputs.device):
        function = Function(model, [], inputs.dtype, select, attached=differentiable)
        features = LayerFeatures(function, inputs, layer, memory, batch_statistics)
        held = n * n2 + sum(map(len, inputs.sets)) * features.size
        require_memory(held * itemsize, name, inputs.device, _USE_AN_OPERATOR)
        factors = [features(samples, progress) for samples in inputs.sets]
        kernel = factors[0] @ factors[-1].T if differentiable else gram(*factors)
        return inputs.result(kernel.div_(features.size))


class LayerFeatures:
    """The features h(x) of a layer, from n samples to (n, size), made `batch` samples at a time."""

    def __init__(
        self,
        function: Function,
        inputs: Inputs,
        layer: str | None,
        memory: float,
        batch_statistics: bool,
    ) -> None:
        if function.select is not None and layer:
            raise InputError(
                f"layer={layer!r} and select= both say where the features are. Pass one of them: "
                "select= takes them from what the model returns."
            )
        if flag("batch_statistics", batch_statistics):
            function = normalised_by(inputs.x, function, follow=function.attached)
        self._capture = Capture(function, layer if function.select is None else "")
        room, self.batch = positive("memory", memory) / 4, _BATCHES[1]
        for samples in inputs.sets:
            probe = samples.probe()
            with refusing_a_fixed_batch(function, samples):
                block = self._capture(probe)
                if not repeats(block, self._capture(probe)):
                    self._capture.one_by_one(probe)
            each = max(function.guard.bytes_a_sample, block[0].nbytes)
            self.size, self.batch = block.shape[1], min(self.batch, int(room / each))
        self.batch = max(self.batch, _BATCHES[0])

    def __call__(self, x: Samples, progress: bool) -> Tensor:
        features = torch.empty(
            len(x), self.size, dtype=self._capture.function.dtype, device=x.device
        )
        start = 0
        with progress_bar(len(x), "CK", "samples", progress) as bar:
            for batch in x.batches(self.batch):
                block = self._capture(batch)
                if block.shape[1] != self.size:
                    raise InputError(
                        f"The layer has {self.size} features for some samples and "
                        f"{block.shape[1]} for others, so they cannot be paired. Pad the samples "
                        "to one shape, or pool the features with select=."
                    )
                features[start : start + len(batch)] = block
                start += len(batch)
                bar.update(len(batch))
        return features
