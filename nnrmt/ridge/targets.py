"""The labels of a regression as a block of numbers, and the way back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.labels import as_labels, is_indicator, read_labels
from nnrmt.ridge.solver import SampleBlocks


class Targets:
    """Labels with a row of `values` for each row of the flattened kernel.

    One-hot rows, and floats that are 0 and 1 or ±1, are fitted as they stand, so that predictions
    come back in the caller's own units. `classes` is None for those, as it is for other numbers.
    """

    def __init__(self, y: Any, layout: SampleBlocks, task: str) -> None:
        labels, self._device = as_labels(y), y.device if isinstance(y, Tensor) else None
        if labels.ndim not in (1, 2) or len(labels) != layout.n or not labels.size:
            raise InputError(
                f"the kernel has {layout.n} samples and y has shape {labels.shape}: "
                f"pass labels of shape ({layout.n},) or ({layout.n}, k)."
            )
        if task == "auto" and is_indicator(labels):
            task = "regression"
        elif task == "auto" and layout.outputs > 1 and _are_ids(labels):
            task = "classification"
        values, self.classes = read_labels(labels, task)
        if self.classes is None:
            values = values.reshape(labels.shape)
        elif layout.outputs > 1:
            values, self.classes = _by_output(values, self.classes, layout.outputs)
        elif len(self.classes) == 2:
            values = values[:, 0]
        self._shape = values.shape[1:]
        if layout.outputs not in (1, self._shape.numel()):
            raise InputError(
                f"the kernel has {layout.outputs} outputs and y has {self._shape.numel()} columns "
                "or classes: make them agree, or use the kernel with outputs='sum'."
            )
        self.values = values.reshape(layout.n * layout.outputs, -1)

    def shaped(self, block: Tensor) -> Tensor:
        """A block in the layout of `values`, with a row for each sample."""
        return block.reshape(-1, *self._shape)

    def picked(self, block: Tensor) -> np.ndarray:
        """The index of the class that each sample's scores pick."""
        scores = self.shaped(block)
        return (scores.argmax(1) if scores.ndim == 2 else (scores > 0).long()).cpu().numpy()

    def decoded(self, block: Tensor) -> Tensor | np.ndarray:
        if self.classes is None:
            return self.shaped(block)
        labels = self.classes[self.picked(block)]
        return labels if self._device is None else torch.from_numpy(labels).to(self._device)


def _are_ids(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "iu" and labels.size == len(labels)


def _by_output(codes: Tensor, classes: np.ndarray, outputs: int) -> tuple[Tensor, np.ndarray]:
    """One-hot rows for a kernel with several outputs, and the class that each output stands for."""
    one_hot = torch.cat([codes < 0, codes > 0], 1).double() if len(classes) == 2 else codes
    if not _are_ids(classes) or classes[0] < 0 or classes[-1] >= outputs:
        return one_hot, classes
    # Integers name the outputs, as for cross-entropy, so some may be absent.
    named = np.arange(outputs, dtype=classes.dtype)
    return one_hot @ torch.from_numpy(classes[:, None] == named).double(), named
