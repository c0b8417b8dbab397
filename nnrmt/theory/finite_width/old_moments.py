"""The moments of a chain's layers on given rows, which a whole ladder of widths can share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from nnrmt.numerics.tensors import require_memory
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.edgeworth import weight_shift
from nnrmt.theory.finite_width.layers import KINDS, Layer, conditioned, expectation
from nnrmt.theory.finite_width.old_bordered import bordered, square
from nnrmt.theory.finite_width.old_neurons import Neurons
from nnrmt.theory.finite_width.tangents import inputs, rank_one, thin_root


class Moments:
    """Each is computed when it is first asked for. The matrices are bordered by the test rows."""

    def __init__(self, chain: Chain, x: Tensor, x_test: Tensor) -> None:
        self._chain, (self.n, self.dim), self._rows = chain, x.shape, torch.cat([x, x_test])
        self.has_test_rows = bool(len(x_test))

    def serves(self, chain: Chain) -> bool:
        return _essence(chain) == _essence(self._chain)

    @cached_property
    def kernels(self) -> list[Tensor]:
        """Φ_0, …, Φ_L."""
        rows, n = self._rows, self.n
        self._require_memory(4)
        kernels = [bordered(rows[:n] @ rows.T, rows.square().sum(1)) / self.dim]
        for dense in self._chain.hidden:
            kernels.append(expectation(dense, kernels[-1], n))
        return kernels

    @cached_property
    def slopes(self) -> list[Tensor]:
        """E σ′(u)σ′(u)ᵀ at each layer."""
        return [expectation(dense, below, self.n, derivative=True) for dense, below in self._stack]

    @cached_property
    def backward(self) -> list[Tensor]:
        """B_1, …, B_L."""
        top = self._chain.read_out
        product, found = torch.tensor(top.width * top.gain, dtype=torch.float64, device="cpu"), []
        for dense, slopes in zip(self._chain.hidden[::-1], self.slopes[::-1], strict=True):
            found.append(product * slopes)
            product = dense.gain * found[-1]
        return found[::-1]

    @cached_property
    def coherent(self) -> list[Tensor]:
        return [rank_one(backward, self.n) for backward in self.backward]

    @cached_property
    def first_root(self) -> Tensor:
        """That of the first layer's A."""
        return thin_root(inputs(self._chain.hidden[0], self.kernels[0]), self.n)

    @cached_property
    def layers(self) -> list[Layer]:
        self._require_memory(2 * KINDS + 12)
        pairs = zip(self._stack, self.kernels[1:], strict=True)
        return [conditioned(dense, below, mean, self.n) for (dense, below), mean in pairs]

    @cached_property
    def training_layers(self) -> list[Layer]:
        return [layer.on_training_rows() for layer in self.layers]

    @cached_property
    def neurons(self) -> list[Neurons]:
        return [
            Neurons(dense, square(below, self.n), index)
            for index, (dense, below) in enumerate(self._stack)
        ]

    @cached_property
    def shifts(self) -> list[Tensor]:
        """Roughly how Φ_1, …, Φ_L move on the training rows with the first weights' true law."""
        first, *others = self._chain.hidden
        shifts = [weight_shift(first, self._rows[: self.n])]
        for index, dense in enumerate(others, start=1):
            shifts.append(dense.gain * square(self.slopes[index], self.n) * shifts[-1])
        return shifts

    @cached_property
    def backward_shift(self) -> Tensor:
        """The same of B_1."""
        first, *others = self._chain.hidden
        top = self._chain.read_out
        above = (
            others[0].gain * square(self.backward[1], self.n) if others else top.width * top.gain
        )
        return above * weight_shift(first, self._rows[: self.n], derivative=True)

    @property
    def _stack(self) -> list[tuple[Dense, Tensor]]:
        return list(zip(self._chain.hidden, self.kernels, strict=False))

    def _require_memory(self, matrices_a_layer: int) -> None:
        depth = len(self._chain.hidden)
        size = 8 * matrices_a_layer * (depth + 1) * self.n * len(self._rows)
        require_memory(size, f"n={self.n} at depth {depth}")


def _essence(chain: Chain) -> Sequence[object]:
    """All that the moments depend on."""
    top = chain.read_out
    return [*(replace(dense, width=0) for dense in chain.hidden), top.width * top.gain]
