"""Which axis of a hidden tensor holds its features. The others hold its tokens or pixels.

Shapes cannot tell, since 64 patches may have 64 channels. So the axis is followed from the layer of
weights that made it. Where a branch joins the residual stream, the stream keeps its axis.
"""

from itertools import count
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nnrmt.numerics.samples import tensors_in
from nnrmt.numerics.torch_internals import is_view

_MADE_BY: dict[Any, int] = {
    **dict.fromkeys([F.linear, F.embedding], -1),
    **dict.fromkeys([F.conv1d, F.conv_transpose1d], -2),
    **dict.fromkeys([F.conv2d, F.conv_transpose2d], -3),
    **dict.fromkeys([F.conv3d, F.conv_transpose3d], -4),
}


class FeatureAxes(TorchFunctionMode):
    """While active, notes the axis of each tensor's features, counted from the end."""

    def __init__(self) -> None:
        super().__init__()
        self._axes, self._ages, self._clock = WeakIdKeyDictionary(), WeakIdKeyDictionary(), count()

    def of(self, tensor: Tensor) -> int:
        """The axis that was followed, or else an image's channels or a sequence's last axis."""
        return self._axes.get(tensor, 1 - tensor.ndim if tensor.ndim > 3 else -1)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        sources = [t for t in tensors_in((args, kwargs)) if t in self._axes]
        for result in tensors_in(output):
            axis = _MADE_BY.get(func) if result.ndim else None
            if sources and not axis:
                alike = [t for t in sources if t.shape == result.shape]
                source = min(alike, key=self._ages.__getitem__, default=sources[0])
                axis = _carried(source, self._axes[source], result)
            if axis:
                self._axes[result], self._ages[result] = axis, next(self._clock)
        return output


def _carried(source: Tensor, axis: int, result: Tensor) -> int | None:
    """Where a function of `source` has that axis. A view shows it by its stride."""
    if -axis > source.ndim:
        return None
    same = [a for a in range(-1, -result.ndim - 1, -1) if result.shape[a] == source.shape[axis]]
    if is_view(result):
        same = [a for a in same if result.stride(a) == source.stride(axis)]
    elif result.ndim == source.ndim:
        return axis
    return axis if axis in same else same[0] if len(same) == 1 else None
