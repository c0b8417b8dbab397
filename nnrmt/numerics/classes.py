"""Class labels as columns of numbers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnrmt.errors import InputError

TASKS = ("auto", "classification", "regression")
MOST_CLASSES = 1000


def as_labels(y: Any) -> np.ndarray:
    """An array that is of floats only if `y` is."""
    if not isinstance(y, Tensor):
        labels = np.asarray(y)
        return np.array(labels.tolist()) if labels.dtype == object else labels
    y = y.detach().cpu()
    return (y.double() if y.is_floating_point() else y).numpy()


def names_classes(labels: np.ndarray) -> bool:
    """Whether the labels are classes by their type: one column of integers, booleans or text."""
    return labels.dtype.kind in "biuSU" and labels.ndim > 0 and labels.size == len(labels)


def encode_classes(column: np.ndarray, task_key: str) -> tuple[Tensor, np.ndarray]:
    """The codes (n, k), and the sorted classes. Two become −1 and +1, and others one-hot rows."""
    classes, index = np.unique(column, return_inverse=True)
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"the labels have {len(classes)} classes, and at most {MOST_CLASSES} are allowed: "
            f"check which column holds them, or set {task_key}=regression."
        )
    codes = 2.0 * index[:, None] - 1 if len(classes) == 2 else np.eye(len(classes))[index]
    return torch.from_numpy(codes), classes
