"""Preprocessing. Each step is fitted on the training rows, and returns the map for any rows."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory

Map = Callable[[Tensor], Tensor]


def centre(x: Tensor) -> Map:
    """Subtract the mean row."""
    mean = x.mean(0)
    return lambda rows: rows - mean


def scale(x: Tensor) -> Map:
    """Divide by one number, so that the mean squared norm of a row is 1."""
    squares = x.new_empty(len(x))
    for block, out in zip(blocks := _blocks(x), squares.split(len(blocks[0])), strict=True):
        torch.sum(block.square(), 1, out=out)
    size = squares.mean().sqrt()
    return lambda rows: rows / size


def standardise(x: Tensor) -> Map:
    """Give every column that varies the same variance, with a sum of 1. Others become 0."""
    std = x.std(0, correction=0)
    varies = std > 1e-12 * torch.maximum(x.amax(0), -x.amin(0))
    gain = torch.where(varies, 1 / std, 0) / math.sqrt(max(int(varies.sum()), 1))
    return lambda rows: rows * gain


def unit_norm(x: Tensor) -> Map:
    """Divide each row by its own norm. A row of zeros stays."""
    return lambda rows: torch.nn.functional.normalize(rows, dim=1, eps=1e-300)


def whiten(x: Tensor) -> Map:
    """Make XᵀX/n the projection on the span of the training rows, over its rank (ZCA)."""
    require_memory(24 * x.numel(), f"data.preprocess=whiten on {len(x)} rows")
    _, singular, axes = torch.linalg.svd(x, full_matrices=False)
    kept = singular > 1e-7 * singular[0]  # below that is the rounding of a float32 file
    axes, gain = axes[kept], math.sqrt(len(x) / int(kept.sum())) / singular[kept]
    return lambda rows: (rows @ axes.T * gain) @ axes


STEPS = {step.__name__: step for step in (centre, scale, standardise, unit_norm, whiten)}


def preprocess(x: Tensor, x_test: Tensor, steps: Sequence[str]) -> tuple[Tensor, Tensor]:
    """In place, and a block at a time, so that a large data set is never held twice."""
    for name in steps:
        _require_signal(x)
        fitted = STEPS[name](x)
        for block in (*_blocks(x), *_blocks(x_test)):
            block.copy_(fitted(block))
    _require_signal(x)
    return x, x_test


def _blocks(rows: Tensor) -> tuple[Tensor, ...]:
    return rows.split(max(2**20 // max(rows.shape[1], 1), 1))


def _require_signal(x: Tensor) -> None:
    if not x.any():
        raise InputError(
            "the training rows are all 0, or all alike and then centred: "
            "check the data and data.preprocess, or raise n."
        )
