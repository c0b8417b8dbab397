"""The labels of a regression as a block of numbers, and the way back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of
from nnrmt.numerics.classes import TASKS, as_labels, encode_classes, names_classes
from nnrmt.numerics.tensors import as_real
from nnrmt.ridge.solver import Layout


class Targets:
    """`values` has a row for each row of the flattened kernel. `classes` is None for numbers."""

    def __init__(self, y: Any, layout: Layout, task: str) -> None:
        labels, self._device = as_labels(y), y.device if isinstance(y, Tensor) else None
        if labels.ndim not in (1, 2) or len(labels) != layout.n or not labels.size:
            raise InputError(
                f"the kernel has {layout.n} samples and y has shape {labels.shape}: "
                f"pass labels of shape ({layout.n},) or ({layout.n}, k)."
            )
        self.classes: np.ndarray | None = None
        task = one_of("task", task, TASKS)
        if task == "classification" or (task == "auto" and names_classes(labels)):
            values, self.classes = _encode(labels, layout.outputs)
        elif labels.dtype.kind in "biuf":
            values = as_real(labels.astype(float), "y")
        else:
            raise InputError(
                f"y holds {labels.dtype}: pass real numbers, or one column of classes."
            )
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


def _encode(labels: np.ndarray, outputs: int) -> tuple[Tensor, np.ndarray]:
    if labels.size != len(labels):
        raise InputError("classes must be in one column: for one-hot rows, pass y.argmax(1).")
    column = labels.ravel()
    if column.dtype.kind == "f":
        as_real(column, "y")
    if outputs == 1:
        codes, classes = encode_classes(column, "task")
        return codes[:, 0] if len(classes) == 2 else codes, classes
    # Integers name the outputs, as for cross-entropy, so some may be absent.
    numbered = column.dtype.kind in "iu" and column.min() >= 0 and column.max() < outputs
    classes = np.arange(outputs, dtype=column.dtype) if numbered else np.unique(column)
    return torch.from_numpy((column[:, None] == classes).astype(float)), classes
