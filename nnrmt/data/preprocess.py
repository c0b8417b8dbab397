"""Preprocessing. Each step is fitted on the training rows, and returns the map for any rows."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nnrmt.errors import InputError

Map = Callable[[Tensor], Tensor]


def centre(x: Tensor) -> Map:
    """Subtract the mean row."""
    mean = x.mean(0)
    return lambda rows: rows - mean


def scale(x: Tensor) -> Map:
    """Divide by one number, so that the mean squared norm of a row is 1."""
    size = x.square().sum(1).mean().sqrt()
    return lambda rows: rows / size


def standardise(x: Tensor) -> Map:
    """Give every column that varies the same variance, with a sum of 1. Others become 0."""
    std = x.std(0, correction=0)
    varies = std > 1e-12 * x.abs().amax(0)
    gain = torch.where(varies, 1 / std, 0) / math.sqrt(max(int(varies.sum()), 1))
    return lambda rows: rows * gain


def unit_norm(x: Tensor) -> Map:
    """Divide each row by its own norm. A row of zeros stays."""
    return lambda rows: torch.nn.functional.normalize(rows, dim=1, eps=1e-300)


def whiten(x: Tensor) -> Map:
    """Make XᵀX/n the projection on the span of the training rows, over its rank (ZCA)."""
    _, singular, axes = torch.linalg.svd(x, full_matrices=False)
    kept = singular > 1e-7 * singular[0]  # below that is the rounding of a float32 file
    axes, gain = axes[kept], math.sqrt(len(x) / int(kept.sum())) / singular[kept]
    return lambda rows: (rows @ axes.T * gain) @ axes


STEPS = {step.__name__: step for step in (centre, scale, standardise, unit_norm, whiten)}


def preprocess(x: Tensor, x_test: Tensor, steps: Sequence[str]) -> tuple[Tensor, Tensor]:
    for name in steps:
        _require_signal(x)
        fitted = STEPS[name](x)
        x, x_test = fitted(x), fitted(x_test)
    _require_signal(x)
    return x, x_test


def _require_signal(x: Tensor) -> None:
    if not x.any():
        raise InputError(
            "the training rows are all 0, or all alike and then centred: "
            "check the data and data.preprocess, or raise n."
        )
