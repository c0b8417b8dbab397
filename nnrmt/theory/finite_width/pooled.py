"""One convolution with global pooling, whose channels are the neurons of a sample covariance.

A channel's output is a weighted mean over the positions of σ(w·patch). Channels are independent, so
the CK obeys the equations of one dense layer, with the moments of that output. Those are taken from
a fixed sample of channels, far larger than n, which no measured network shares.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from nnrmt.theory.answers import require
from nnrmt.theory.finite_width.bordered import outer
from nnrmt.theory.finite_width.kinds import Kinds
from nnrmt.theory.finite_width.moments import ChainMoments
from nnrmt.theory.finite_width.neurons import FIRST_LAYER_NEURONS, first_layer

_LEAST_CHANNELS, _CHANNELS_A_ROW = 2**13, 32  # which leave Φ's eigenvalues about 3% low
_MOST_OUTPUTS = 1e10  # of σ, over the channels, the positions and the rows: about a minute
_BLOCK = 2**23  # of those outputs, that are held at once


class _Sample(NamedTuple):
    outputs: Tensor


class PooledMoments(ChainMoments):
    """The moments of a chain that has `patches`. They serve the CK alone."""

    @cached_property
    def kernels(self) -> list[Tensor]:
        """Φ, twice: the kernel of the inputs plays no part."""
        return [outer(self._outputs, self._outputs, self.n) / len(self._outputs)] * 2

    @cached_property
    def kinds(self) -> list[Kinds]:
        return [Kinds.by_load(self._outputs, self.kernels[0], self.kernels[1], self.eigenpairs(1))]

    @cached_property
    def samples(self) -> list[_Sample]:  # type: ignore[override]
        return [_Sample(self._outputs[:FIRST_LAYER_NEURONS, : self.n])]

    @cached_property
    def _outputs(self) -> Tensor:
        """The sampled channels on all the rows, of shape (channels, rows)."""
        assert self.chain.patches is not None
        (dense,), rows = self.layers, self.n + len(self.x_test)
        count = max(_LEAST_CHANNELS, _CHANNELS_A_ROW * self.n)
        patches, weights = self.chain.patches(rows)
        cause = "the convolution has too many positions on so many rows; take fewer rows"
        require(count * rows * len(weights) <= _MOST_OUTPUTS, cause)
        self.require_memory(8 * 4 * count * rows)
        means = []
        for block in patches.split(max(_BLOCK // (count * len(weights)), 1)):
            u, _ = first_layer(dense, block.flatten(0, 1), count)
            means.append(dense.sigma.value(u).view(count, len(block), -1) @ weights)
        return torch.cat(means, dim=1)
