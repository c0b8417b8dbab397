"""Labels as columns of numbers: recorded ones encoded, and synthetic ones drawn."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nnrmt.activations import as_activation
from nnrmt.activations.builtin import BUILTIN
from nnrmt.errors import InputError
from nnrmt.numerics.checks import non_negative, one_of
from nnrmt.numerics.classes import MOST_CLASSES, TASKS, as_labels, encode_classes, names_classes
from nnrmt.numerics.seeds import gaussian
from nnrmt.numerics.tensors import as_real

_FEW_CLASSES = 20


class Encoded(NamedTuple):
    values: Tensor  # (n, k), in float64
    classes: list[object] | None


def encode_labels(labels: np.ndarray, task: str = "auto", key: str = "data.task") -> Encoded:
    """Two classes become −1 and +1, in sorted order, and more become one-hot rows."""
    one_of(key, task, TASKS)
    labels = labels.reshape(len(labels), -1)
    if labels.dtype.kind in "biuf":
        numbers = as_real(labels.astype(float), "labels")
        if task == "regression" or (task == "auto" and not _look_like_classes(labels)):
            return Encoded(numbers, None)
    elif task == "regression":
        raise InputError(f"{key}=regression needs numbers, but the labels are text: use auto.")
    if labels.shape[1] > 1 and not _is_one_hot(labels):
        raise InputError("labels in several columns are classes only if one-hot: use regression.")
    column = labels.argmax(1) if labels.shape[1] > 1 else labels[:, 0]
    values, classes = encode_classes(column, key)
    # With one class there is nothing to tell apart, and so no accuracy.
    return Encoded(values, classes.tolist() if len(classes) > 1 else None)


def encode_given(y: Any, task: str = "auto") -> Tensor:
    """Labels that come from code, where by torch's custom a column of integers holds classes.

    Many distinct whole numbers could be either kind, so the reading taken is then announced.
    """
    labels = as_labels(y)
    if not labels.ndim or not labels.size:
        raise InputError(f"y has shape {labels.shape}: pass one label for each sample.")
    distinct = np.unique(labels) if task == "auto" else labels[:0]
    by_type = task == "auto" and names_classes(labels) and len(distinct) <= MOST_CLASSES
    values, classes = encode_labels(labels, "classification" if by_type else task, "task")
    many = labels.dtype.kind in "iuf" and len(distinct) > _FEW_CLASSES and not (distinct % 1).any()
    if many and (classes is None or 2 * len(distinct) > len(labels)):
        warnings.warn(
            f"y holds {len(distinct)} distinct whole numbers, which are read as "
            f"{'numbers' if classes is None else 'classes'}: say which they are, with "
            "task='classification' or task='regression'.",
            stacklevel=3,
        )
    return values


def _look_like_classes(labels: np.ndarray) -> bool:
    """Whole numbers that are few, or that count 0, 1, 2, … with each one recurring."""
    if labels.shape[1] > 1:
        return _is_one_hot(labels)
    distinct = np.unique(labels).astype(float)
    recurring = 5 * len(distinct) <= len(labels)
    counting = recurring and np.array_equal(distinct, np.arange(len(distinct)))
    return counting or (len(distinct) <= _FEW_CLASSES and not (distinct % 1).any())


def _is_one_hot(labels: np.ndarray) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def accuracy(outputs: Tensor, labels: Tensor) -> float:
    """The share of outputs, of shape (..., n, k), that pick the class of the encoded labels."""
    if labels.shape[1] == 1:
        return float(((outputs > 0) == (labels > 0)).double().mean())
    return float((outputs.argmax(-1) == labels.argmax(-1)).double().mean())


@dataclass(frozen=True)
class Teacher:
    """y = xᵀβ + ε with β ~ N(0, signal² I), or y = signal·link(xᵀu) + ε with ‖u‖² = dim."""

    signal: float
    noise: float
    link: str | None = None

    def __post_init__(self) -> None:
        non_negative("data.signal", self.signal)
        non_negative("data.noise", self.noise)
        if self.link is not None:
            one_of("data.link", self.link, BUILTIN)

    def draw(self, x: Tensor, x_test: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """Noisy labels of x and noiseless ones of x_test, each in one column."""
        direction = gaussian((x.shape[1], 1), seed, "direction")
        if self.link is None:
            clean, target = x @ direction, x_test @ direction
        else:
            link, direction = as_activation(self.link), direction * _sphere_scale(direction)
            clean, target = link(x @ direction), link(x_test @ direction)
        noise = self.noise * gaussian((len(x), 1), seed, "noise")
        return self.signal * clean + noise, self.signal * target


def _sphere_scale(direction: Tensor) -> float:
    return math.sqrt(len(direction)) / float(direction.norm())
