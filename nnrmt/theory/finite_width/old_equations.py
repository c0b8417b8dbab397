"""The self-consistent equations for the kernel K̃ whose resolvent R is a network's mean one.

A state is one vector: log s for each layer and kind of neuron, and for the NTK also log ‖R‖ and
R/‖R‖. In that form a change of 1e-3 is one of 0.1% in any part.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nnrmt.errors import AccuracyError
from nnrmt.theory.finite_width.layers import KINDS, Layer
from nnrmt.theory.finite_width.tangents import Tangent


@dataclass(frozen=True)
class Equations:
    """For the kernel scale·K_L + offset + the `tangents`, of which the CK has none."""

    layers: Sequence[Layer]
    widths: Sequence[int]
    scale: float
    offset: float
    tangents: Sequence[Tangent]

    @property
    def n(self) -> int:
        return len(self.layers[0].probe)

    def undamped(self) -> Tensor:
        """The state at infinite width."""
        s = self.layers[0].below.new_ones(len(self.layers), KINDS)
        return self._packed(s, s.new_full((self.n, self.n), 1e-30))

    def dampings(self, state: Tensor) -> Tensor:
        """s, of shape (layers, kinds)."""
        return state[: len(self.layers) * KINDS].exp().view(-1, KINDS)

    def kernel(self, state: Tensor) -> Tensor:
        """K̃."""
        s, resolvent = self._unpacked(state)
        hidden = self._hidden(s)
        kernel = self.scale * hidden[-1] + self.offset
        for tangent, layer, below in zip(self.tangents, self.layers, hidden, strict=False):
            kernel += tangent.damped(below, resolvent)
            if below is not layer.below:
                kernel += tangent.unfelt(layer.below - below)
        return kernel

    def guesswork(self, state: Tensor, resolvent: Tensor) -> float:
        """The share of Tr K̃R that rests on the estimate of what is `unfelt`."""
        if len(self.tangents) < 2:
            return 0.0
        parts = zip(self.tangents, self.layers, self._hidden(self.dampings(state)), strict=False)
        stakes = (tangent.at_stake(layer.below - below) for tangent, layer, below in parts)
        total = sum(float((stake * resolvent).sum()) for stake in stakes)
        return total / float((self.kernel(state) * resolvent).sum())

    def following(self, state: Tensor, resolvent: Tensor, extra: Tensor | float = 0.0) -> Tensor:
        """The next state, from the resolvent of this one's K̃. `extra` is added to the loads."""
        following = self._packed(1 / (1 + self.loads(state, resolvent) + extra), resolvent)
        if not following.isfinite().all():
            raise AccuracyError("they have no positive solution")
        return following

    def loads(self, state: Tensor, weights: Tensor) -> Tensor:
        """Tr(P̃R)/width for each layer and kind, if `weights` is R.

        R is carried down the layers by the transpose of the map that carries K̃ up: by autograd.
        """
        pulls = [t.dense.weight_rate * t.coherent * weights for t in self.tangents[1:]]
        with torch.enable_grad():
            s = self.dampings(state).requires_grad_()
            _, *inner, last = self._hidden(s)
            pulled = zip([last, *inner], [self.scale * weights, *pulls], strict=False)
            total = torch.stack([kernel.flatten() @ pull.flatten() for kernel, pull in pulled])
            (traces,) = torch.autograd.grad(total.sum(), s)
        counts = [layer.shares * m for layer, m in zip(self.layers, self.widths, strict=True)]
        return traces / torch.stack(counts)

    def tangent_shift(self, state: Tensor, weights: Tensor) -> Tensor:
        """The derivative of the tangents on the training rows, as R moves along `weights`."""
        s, resolvent = self._unpacked(state)
        pairs = zip(self.tangents, self._hidden(s), strict=False)
        parts = (tangent.derivative(below, resolvent, weights) for tangent, below in pairs)
        return sum(parts, start=weights.new_zeros(self.n, self.n))

    def _hidden(self, s: Tensor) -> list[Tensor]:
        """K̃_0, …, K̃_L."""
        kernels = [self.layers[0].below]
        for layer, damping in zip(self.layers, s, strict=True):
            kernels.append(layer.output(damping, kernels[-1]))
        return kernels

    def _packed(self, s: Tensor, resolvent: Tensor) -> Tensor:
        if not self.tangents:
            return s.log().flatten()
        size = resolvent.norm()
        return torch.cat([s.log().flatten(), size.log()[None], resolvent.flatten() / size])

    def _unpacked(self, state: Tensor) -> tuple[Tensor, Tensor]:
        s, rest = self.dampings(state), state[len(self.layers) * KINDS :]
        return s, (rest[0].exp() * rest[1:].view(self.n, self.n) if self.tangents else rest)
