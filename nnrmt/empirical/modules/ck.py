"""The empirical conjugate kernel of any module."""

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.checks import positive
from nnrmt.numerics.gram import gram
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.samples import Samples, Source
from nnrmt.tracing.capture import Capture
from nnrmt.tracing.function import Function, plain_autograd
from nnrmt.tracing.independence import refusing_a_fixed_batch, repeats
from nnrmt.tracing.inputs import Inputs
from nnrmt.tracing.selection import Select

_BATCHES = 8, 2048  # the fewest and the most samples in a forward pass


def empirical_ck(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    layer: str | None = None,
    *,
    select: Select = None,
    differentiable: bool = False,
    memory: float = 1e9,
    progress: bool = True,
) -> Tensor:
    """The conjugate kernel of a model: the Gram matrix of one layer's features.

    K[i, j] = ⟨h(x_i), h(x2_j)⟩ / size(h), of shape (n, n2), for the flattened features h.

    Args:
        model: Deterministic, with no batch statistics; usually in eval mode. It is not changed.
        x: n samples, in any form that `empirical_ntk` takes.
        x2: n2 samples; by default `x`.
        layer: A name from `model.named_modules()`; h is its output, or the first item of that.
            By default h is the input of the last `nn.Linear` that runs or, without one, of the
            last `F.linear`. A layer that runs more than once is read the last time.
        select: In place of `layer`, takes h from what the model returns: a key, an index, or a
            function of the output, or of the output and the batch.
        differentiable: Whether gradients flow from the kernel to `x`, `x2` and the parameters.
            By default it is detached.
        memory: About how many bytes a forward pass may use.
        progress: Whether a call that lasts over two seconds shows a bar.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Example:
        >>> import torch, nnrmt
        >>> nnrmt.empirical_ck(torch.nn.Linear(2, 1), torch.tensor([[1.0, 1.0], [2.0, 0.0]]))
        tensor([[1., 1.],
                [1., 2.]])
    """
    inputs = Inputs(model, x, x2)
    if not differentiable:
        inputs.warn_of_detaching("Pass differentiable=True.", stacklevel=2)
    with plain_autograd(inputs.device):
        function = Function(model, [], inputs.dtype, select, attached=differentiable)
        left, right = layer_features(function, inputs, layer, memory, progress)
        if differentiable:
            return inputs.result(left @ right.T / left.shape[1])
        return inputs.result(gram(left, None if right is left else right).div_(left.shape[1]))


def layer_features(
    function: Function, inputs: Inputs, layer: str | None, memory: float, progress: bool
) -> tuple[Tensor, Tensor]:
    """h(x) and h(x2), of shapes (n, size) and (n2, size). They are one tensor if x2 is x."""
    if function.select is not None and layer:
        raise InputError(
            f"layer={layer!r} and select= both say where the features are. Pass one of them: "
            "select= takes them from what the model returns."
        )
    capture = Capture(function, layer if function.select is None else "")
    memory, size = positive("memory", memory), None

    def of(x: Samples) -> Tensor:
        nonlocal size
        probe, start = x.probe(), 0
        with refusing_a_fixed_batch(function, x):
            block = capture(probe)
            if not repeats(block, capture(probe)):
                capture.one_by_one(probe)
            function.run(probe)
        size = size or block.shape[1]
        fitting = int(memory / 2 * len(probe) / max(1, function.guard.nbytes))
        features = torch.empty(len(x), size, dtype=function.dtype, device=x.device)
        with progress_bar(len(x), "CK", "samples", progress) as bar:
            for batch in x.batches(min(max(_BATCHES[0], fitting), _BATCHES[1])):
                block = capture(batch)
                if block.shape[1] != size:
                    raise InputError(
                        f"The layer has {size} features for some samples and {block.shape[1]} "
                        "for others, so they cannot be paired. Pad the samples to one shape, or "
                        "pool the features with select=."
                    )
                features[start : start + len(batch)] = block
                start += len(batch)
                bar.update(len(batch))
        return features

    left = of(inputs.x)
    return left, left if inputs.x2 is inputs.x else of(inputs.x2)
