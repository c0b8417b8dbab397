"""Products with the matrix F, (n, P), whose rows are one feature of n samples.

For a factored feature each is one GEMM, and F is never formed.
"""

from dataclasses import replace

import torch
from torch import Tensor

from nnrmt.empirical.modules.features import Feature, Outer
from nnrmt.empirical.modules.linear import inner


def pull(feature: Feature, vectors: Tensor, backend: str) -> Tensor:
    """vectors @ F: (m, n) -> (m, P)."""
    if isinstance(feature, Tensor):
        return inner(vectors.contiguous(), feature[:, 0].T, backend)
    signals = _channels_first(feature)
    weighted = signals.new_empty(len(vectors), *signals.shape)  # by rows, as the back end needs
    weighted = torch.mul(signals, vectors[:, None, :, None], out=weighted).flatten(2).flatten(0, 1)
    inputs = feature.activations().flatten(0, 1)
    if feature.expand:
        return inner(weighted, inputs.T, backend).view(len(vectors), -1)
    table = weighted.new_zeros(len(weighted), feature.width)
    return table.index_add_(1, inputs, weighted).view(len(vectors), -1)


def push(feature: Feature, tangents: Tensor, backend: str) -> Tensor:
    """tangents @ Fᵀ: (m, P) -> (m, n)."""
    if isinstance(feature, Tensor):
        return inner(tangents, feature[:, 0], backend)
    signals, inputs = _channels_first(feature), feature.activations().flatten(0, 1)
    weights = tangents.reshape(-1, feature.width)
    changes = inner(weights, inputs, backend) if feature.expand else weights[:, inputs]
    return changes.view(-1, *signals.shape).mul_(signals).sum((1, 3))


def laid_out(feature: Feature) -> Feature:
    """The same feature, with its memory in the order in which the products read it."""
    if isinstance(feature, Tensor):
        return feature
    signals = _channels_first(feature).contiguous()
    return replace(feature, signals=signals.permute(1, 2, 0)[:, None])


def width_of(feature: Feature) -> int:
    """P."""
    if isinstance(feature, Tensor):
        return feature.shape[2]
    return feature.signals.shape[3] * feature.width


def _channels_first(feature: Outer) -> Tensor:
    """The signals as (O, n, T)."""
    return feature.signals[:, 0].permute(2, 0, 1)
