"""A Monte Carlo sample of one layer's neurons, for the fourth moments that the checks need.

It comes from a stream of its own, at infinite width, and no kernel is formed from it.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nnrmt.numerics.seeds import gaussian
from nnrmt.theory.chain import Dense
from nnrmt.theory.finite_width.tangents import thin_root

_COUNT = 1024
_DIRECTIONS = 48


@dataclass(frozen=True, eq=False)
class Neurons:
    """`below` is the expected kernel of the layer's inputs, on the training rows."""

    dense: Dense
    below: Tensor
    index: int

    @cached_property
    def values(self) -> Tensor:
        """σ(u), of shape (neurons, n)."""
        return self.dense.sigma.value(self._drawn[0])

    @cached_property
    def gradients(self) -> Tensor:
        """σ′(u) ⊙ a for two independent a ~ N(0, A), of shape (2, neurons, n).

        A neuron's part of the NTK, σ′σ′ᵀ ⊙ A, is the mean of the outer product of either.
        """
        u, inputs = self._drawn[0], self._drawn[1:]
        return self.dense.sigma.slope(u).nan_to_num(0, 0, 0) * inputs

    @cached_property
    def _drawn(self) -> Tensor:
        dense, root = self.dense, thin_root(self.below, len(self.below))
        shape = 3, _COUNT, root.shape[1] + 1
        normal = gaussian(shape, 0, "theory", "layer", self.index)
        variances = [(dense.gain, dense.bias), *[(dense.weight_rate, dense.bias_rate)] * 2]
        weight, bias = root.new_tensor(variances).sqrt().T[..., None, None]
        return weight * normal[..., 1:] @ root.T + bias * normal[..., :1]


def directions_of(resolvent: Tensor) -> Tensor:
    """A few columns of R, each as often as its squared norm asks.

    Column i is what is left of row i once the other rows have explained what they can.
    """
    mass = resolvent.square().sum(0).cumsum(0)
    marks = (torch.arange(_DIRECTIONS, device="cpu").to(mass) + 0.5) * (mass[-1] / _DIRECTIONS)
    return resolvent[:, torch.searchsorted(mass, marks)]
