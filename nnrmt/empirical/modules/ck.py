"""The empirical conjugate kernel of any module."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nnrmt.empirical.modules.arguments import Inputs, Samples, is_finite
from nnrmt.empirical.modules.function import Function, plain_autograd
from nnrmt.empirical.modules.independence import agree, coupling_error, first_tensor, is_blend
from nnrmt.errors import InputError

_BATCH = 512


def empirical_ck(
    model: nn.Module, x: Samples, x2: Samples | None = None, layer: str | None = None
) -> Tensor:
    """K[i, j] = ⟨h(x_i), h(x2_j)⟩ / size(h), (n, n2), for the flattened features h of one layer.

    Args:
        model: Deterministic, with no batch statistics; usually in eval mode. It is not changed.
        x: (n, ...). The kernel has its device and dtype, or the model's dtype if it is integer.
        x2: (n2, ...); by default `x`.
        layer: A name from `model.named_modules()`; h is its output, or the first item of that.
            By default h is the input of the last `nn.Linear` that runs or, without one, of the
            last `F.linear`. A layer that runs more than once is read the last time.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.
    """
    inputs = Inputs(model, x, x2)
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    if layer is not None and layer not in names:
        raise InputError(f"The model has no layer {layer!r}. Choose from: {', '.join(names[1:])}.")
    with plain_autograd(inputs.x.device), torch.no_grad():
        function = Function(model, [], inputs.dtype)
        left = _features(function, layer, inputs.x)
        right = left if inputs.x2 is inputs.x else _features(function, layer, inputs.x2)
        if left.shape[1] != right.shape[1]:
            raise InputError(
                f"The layer has {left.shape[1]} features on x and {right.shape[1]} on x2, so they "
                "cannot be paired. Pad the samples to one shape."
            )
        kernel = (left @ right.T).div_(left.shape[1])
        return inputs.result(kernel.triu() + kernel.triu(1).T if left is right else kernel)


def _features(function: Function, layer: str | None, x: Tensor) -> Tensor:
    """(n, ...) -> (n, size)."""
    blocks = []
    for batch in x.tensor_split(-(-len(x) // _BATCH)):
        block = _by_sample(function, layer, batch)
        if block is None:
            _check_independence(function.in_float64(), layer, batch)
            block = torch.stack([_alone(function, layer, sample) for sample in batch])
        blocks.append(block)
    return torch.cat(blocks)


def _by_sample(function: Function, layer: str | None, batch: Tensor) -> Tensor | None:
    """The layer's entries sorted by sample, if some layout (outer, n, inner) is shown to do so.

    It must reproduce the first and last samples alone, and follow a rotation of the batch.
    """
    n = len(batch)
    ends = [_alone(function, layer, sample) for sample in (batch[0], batch[-1])]
    if n == 1:
        return ends[0][None] if agree(*ends) else None
    values, rolled = _capture(function, layer, batch), _capture(function, layer, batch.roll(1, 0))
    size = len(ends[0])
    if not len(values) == len(rolled) == n * size:
        return None
    for inner in (inner for inner in range(size, 0, -1) if size % inner == 0):
        grid = values.view(-1, n, inner)
        matches = agree(ends[0], grid[:, 0].flatten()) and agree(ends[1], grid[:, -1].flatten())
        if matches and agree(grid.roll(1, 1), rolled.view_as(grid)):
            return grid.transpose(0, 1).flatten(1)
    return None


def _check_independence(function: Function, layer: str | None, batch: Tensor) -> None:
    """Tells a model that only reorders its samples from one that couples them."""
    runs = [_capture(function, layer, batch[rows]) for rows in ([0, -1], [0, 0], [-1, -1])]
    together = _capture(function, layer, batch)
    apart = torch.cat([_alone(function, layer, sample) for sample in batch])
    is_shared = len(together) * len(batch) == len(apart)  # a layer that ignores the samples
    if is_shared:
        together = together.repeat(len(batch))
    if not (is_blend(*runs) and agree(together.sort().values, apart.sort().values)):
        raise coupling_error(function, batch)


def _alone(function: Function, layer: str | None, sample: Tensor) -> Tensor:
    try:
        return _capture(function, layer, sample[None])
    except InputError:
        raise
    except (IndexError, RuntimeError, ValueError):
        # A model that calls squeeze() loses the axis of a batch of one.
        return _capture(function, layer, torch.stack([sample, sample])).view(2, -1)[0]


def _capture(function: Function, layer: str | None, batch: Tensor) -> Tensor:
    """The layer's entries on one batch, flat, in the order in which the model has them."""
    with _Capture(None if layer is None else function.model.get_submodule(layer)) as capture:
        function.run(batch, listener=capture.listen)
    found = (
        capture.of_function if capture.of_module is None and layer is None else capture.of_module
    )
    if found is None:
        cause = "No linear layer runs" if layer is None else f"Layer {layer!r} returns no tensor"
        raise InputError(
            f"{cause} in the forward pass, so there are no features to compare. Name a layer "
            "that runs with layer=..., from model.named_modules()."
        )
    if not is_finite(found):
        raise InputError(
            "The layer's features are not finite: the model overflows or holds NaN weights. "
            "Check model(x), or pass x in float64."
        )
    return found.to(function.dtype).flatten()


class _Capture(TorchFunctionMode):
    """Copies the output of `target` or, without one, the inputs of linear layers."""

    def __init__(self, target: nn.Module | None) -> None:
        super().__init__()
        self.target = target
        self.of_module: Tensor | None = None
        self.of_function: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and self.target is None:
            self.of_function = (args[0] if args else kwargs["input"]).clone()
        return func(*args, **kwargs)

    def listen(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if module is self.target and (tensor := first_tensor(output)) is not None:
            self.of_module = tensor.clone()
        elif self.target is None and isinstance(module, nn.Linear):
            self.of_module = inputs[0].clone() if inputs else self.of_function
