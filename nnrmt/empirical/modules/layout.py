"""Finds which sample each row of a layer belongs to, where `tracing.rowwise` has no proof.

The rows are taken to lie as (outer, n, stride). That covers a batch on any axis, and a batch
folded together with other axes.
"""

import torch
from torch import Tensor

from nnrmt.tracing.independence import noise, tolerance


def find_stride(signals: Tensor, probe: Tensor, weights: Tensor) -> int | None:
    """The stride under which every row feeds the outputs of its own sample alone, if there is one.

    Weighting the outputs of each sample at random must then weight the gradients of its rows
    alike (Freivalds' test). Each sample is held to its own scale, however small that is.

    Args:
        signals: The gradients of k outputs at the R rows, (R, k, size).
        probe: The gradient of the weighted sum of all outputs, (R, size).
        weights: Those weights, (n, k).
    """
    (n, k), mixture = weights.shape, noise(probe, probe.shape[1])
    sketch, found = signals @ mixture, probe @ mixture
    norms = torch.linalg.vector_norm(signals, dim=(1, 2))
    each = 0 if len(probe) % n else len(probe) // n
    for stride in (size for size in range(each, 0, -1) if each % size == 0):
        expected = (sketch.reshape(-1, n, stride, k) * weights[:, None]).sum(3)
        gaps = (expected - found.view_as(expected)).abs().amax((0, 2))
        # No route can cure a NaN, so it passes, and is reported with the kernel.
        if not (gaps > tolerance(probe) * norms.view_as(expected).amax((0, 2))).any():
            return stride
    return None


def by_sample(rows: Tensor, n: int, stride: int) -> Tensor:
    """(R, ...) -> (n, R / n, ...)."""
    return rows.unflatten(0, (-1, n, stride)).transpose(0, 1).flatten(1, 2)
