"""The infinite-width moments of a chain's layers on given rows, and a kernel as a sum of them.

Layer l has the pre-activations u ~ N(0, gain·Φ_{l−1} + bias), and Φ_l = E σ(u)σ(u)ᵀ. Its weights
and biases add A_l ⊙ B_l to the NTK, where A_l = weight_rate·Φ_{l−1} + bias_rate, and B_l is the
expected product of the output's gradients at u. Matrices are bordered by the test rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from nnrmt.numerics import capacity
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.finite_width.bordered import (
    bordered,
    diagonal_of,
    forms,
    rank_one_fit,
    square,
    thin_root,
)
from nnrmt.theory.finite_width.kinds import KINDS, InnerKinds, Kinds
from nnrmt.theory.finite_width.neurons import (
    FIRST_LAYER_NEURONS,
    Neuron,
    NeuronOutputs,
    NeuronSample,
    NeuronTerm,
    first_layer,
)
from nnrmt.theory.limits import cubature_size, layer_expectations

_NEURONS_A_ROW = 6  # at least, in the sample that the first layer's kinds are drawn from
_DIRECTIONS = 48  # along which a variance is averaged
_TOLERANCE = 1e-10  # of the layers' integrals
_EQUATION_MATRICES = 2 * KINDS + 12  # that the equations hold at once, for each layer
_SAMPLE_ROWS = 8 * FIRST_LAYER_NEURONS  # of length n, that the sample's statistics hold at once


def tangent_inputs(dense: Dense, below: Tensor) -> Tensor:
    """A, the kernel of a layer's inputs as its weights and biases pass it to the NTK."""
    return dense.weight_rate * below + dense.bias_rate


@dataclass
class _FirstLayer:
    """What has been sampled of a first layer."""

    dense: Dense
    has_test_rows: bool
    sample: NeuronSample | None = field(default=None, compare=False)
    kinds: Kinds | None = field(default=None, compare=False)


class ChainMoments:
    """The moments of every layer of a chain, each computed when it is first asked for.

    They do not depend on the hidden layers' widths, so a whole ladder of widths can share them.
    Where the variances change with the width, the `other` moments may still lend their first layer.
    """

    def __init__(
        self, chain: Chain, x: Tensor, x_test: Tensor, other: "ChainMoments | None" = None
    ) -> None:
        self.chain, self._x, self.x_test = chain, x, x_test
        self.layers, (self.n, self.dim), self.has_test_rows = chain.hidden, x.shape, len(x_test) > 0
        self.read_out_gain = chain.read_out.width * chain.read_out.gain
        self._eigenpairs: dict[int, tuple[Tensor, Tensor]] = {}
        self._first = _FirstLayer(replace(self.layers[0], width=0), self.has_test_rows)
        if other and other._first == self._first:
            self._first = other._first

    def serves(self, chain: Chain) -> bool:
        """Whether another chain has these moments too."""

        def essence(chain: Chain) -> list[object]:
            top = chain.read_out
            return [*(replace(dense, width=0) for dense in chain.hidden), top.width * top.gain]

        return essence(chain) == essence(self.chain)

    @property
    def most_bytes(self) -> int:
        """Roughly the memory that the moments take once all of them are computed."""
        return self._bytes(_EQUATION_MATRICES) + 8 * _SAMPLE_ROWS * self.n

    @cached_property
    def kernels(self) -> list[Tensor]:
        """Φ_0, …, Φ_L."""
        self.require_memory(self._bytes(4))
        return self._expectations("values")

    @cached_property
    def slopes(self) -> list[Tensor]:
        """E σ′(u)σ′(u)ᵀ at each layer."""
        self.require_memory(self._bytes(4))
        return self._expectations("slopes")

    @cached_property
    def backward(self) -> list[Tensor]:
        """B_1, …, B_L."""
        found: list[Tensor] = []
        above: Tensor | float = self.read_out_gain
        for dense, slopes in zip(self.layers[::-1], self.slopes[::-1], strict=True):
            found.append(above * slopes)
            above = dense.gain * found[-1]
        return found[::-1]

    def above(self, index: int) -> Tensor | float:
        """The expected product of the output's gradients at this layer's outputs."""
        if index + 1 == len(self.layers):
            return self.read_out_gain
        return self.layers[index + 1].gain * self.backward[index + 1]

    @cached_property
    def of_norms(self) -> Tensor | float:
        """What the gains and biases between the linear layers and σ add to the NTK."""
        above = [self.above(i) for i, dense in enumerate(self.layers) for _ in dense.responses]
        return sum(map(torch.mul, self._expectations("responses"), above)) if above else 0.0

    @cached_property
    def coherent(self) -> list[Tensor]:
        """The rank-one part of each B_l."""
        return [rank_one_fit(backward, self.n) for backward in self.backward]

    @cached_property
    def first_root(self) -> Tensor:
        """A thin square root of the first layer's A, whose rank is at most dim + 1."""
        return thin_root(tangent_inputs(self.layers[0], self.kernels[0]), self.n)

    def eigenpairs(self, layer: int) -> tuple[Tensor, Tensor]:
        """The eigenvalues and eigenvectors of Φ_layer on the training rows."""
        if layer not in self._eigenpairs:
            self._eigenpairs[layer] = torch.linalg.eigh(square(self.kernels[layer], self.n))
        return self._eigenpairs[layer]

    @cached_property
    def kinds(self) -> list[Kinds]:
        """Each layer's moments for every kind of neuron."""
        self.require_memory(self._bytes(_EQUATION_MATRICES + 2 * _NEURONS_A_ROW))
        pairs = zip(self.layers, self.kernels, strict=False)
        first, *others = (Neuron(dense, diagonal_of(below, self.n)) for dense, below in pairs)
        if self._first.kinds is None:
            count = max(FIRST_LAYER_NEURONS, _NEURONS_A_ROW * self.n)
            u, _ = first_layer(self.layers[0], torch.cat([self._x, self.x_test]), count)
            below, mean, *_ = self.kernels
            self._first.kinds = Kinds.by_load(first.outputs(u), below, mean, self.eigenpairs(1))
        inner = zip(others, self.kernels[1:], self.kernels[2:], strict=False)
        return [self._first.kinds, *(InnerKinds.of(*layer, self.n) for layer in inner)]

    @cached_property
    def kinds_on_training_rows(self) -> list[Kinds]:
        return [kinds.on_training_rows(self.n) for kinds in self.kinds]

    @cached_property
    def samples(self) -> list[NeuronSample]:
        """A Monte Carlo sample of each layer's neurons."""
        first, *others = (
            NeuronSample(dense, square(self.kernels[index], self.n), index, self._x)
            for index, dense in enumerate(self.layers)
        )
        self._first.sample = self._first.sample or first
        return [self._first.sample, *others]

    @cached_property
    def first_outputs(self) -> NeuronOutputs:
        """The law of a first-layer neuron's outputs."""
        phi = square(self.kernels[1], self.n)
        self.require_memory(8 * self.n * (8 * self.n + _SAMPLE_ROWS))
        return NeuronOutputs(self.samples[0], phi, self.eigenpairs(1))

    @cached_property
    def cubature_size(self) -> int:
        """The number of points that integrate the first layer, or 0 if it is taken as Gaussian."""
        return cubature_size(self.chain, self._x)

    def _expectations(self, of: Literal["values", "slopes", "responses"]) -> list[Tensor]:
        found = layer_expectations(self.chain, self._x, self.x_test, of, _TOLERANCE)
        return [bordered(*parts) for parts in found]

    def _bytes(self, matrices_a_layer: int) -> int:
        return 8 * matrices_a_layer * (len(self.layers) + 1) * self.n * (self.n + len(self.x_test))

    def require_memory(self, size: int) -> None:
        capacity.require_memory(size, f"n={self.n} at depth {len(self.layers)}")


@dataclass(frozen=True)
class KernelLimit:
    """One kernel of a chain at infinite width: scale·Φ_depth + offset + Σ_l A_l ⊙ B_l.

    Attributes:
        moments: The moments of the chain's layers.
        depth: The number of hidden layers below the kernel.
        scale: The factor of the last of those layers' kernel.
        offset: What the read-out's bias adds to every entry of the NTK.
        outgoing_variances: For each layer, the variance over its neurons of the mean square of
            their outgoing weights, scaled to mean 1. A CK has none, nor the sum over l.
    """

    moments: ChainMoments
    depth: int
    scale: float
    offset: float = 0.0
    outgoing_variances: tuple[float, ...] = ()

    @classmethod
    def named(cls, name: str, chain: Chain, moments: ChainMoments) -> "KernelLimit":
        """One of ck, ck_1, ck_2, …, ntk, or psi for the NTK without the read-out's part."""
        top, depth = chain.read_out, len(chain.hidden)
        if name.startswith("ck"):
            return cls(moments, int(name[3:] or depth), chain.ck_scale)
        # Below the last layer a neuron's gradient is a long sum, and so Gaussian.
        variances = (*[2 / top.width] * (depth - 1), (top.kurtosis - 1) / top.width)
        outputs = top.width * (name == "ntk")
        return cls(moments, depth, outputs * top.weight_rate, outputs * top.bias_rate, variances)

    @property
    def n(self) -> int:
        return self.moments.n

    @property
    def is_tangent(self) -> bool:
        """Whether this is the NTK or Ψ, rather than a CK."""
        return bool(self.outgoing_variances)

    @property
    def family(self) -> str:
        """The name under which the kernel's cut-offs are listed."""
        return ("deep ntk" if self.depth > 1 else "ntk") if self.is_tangent else "ck"

    @property
    def layers(self) -> Sequence[Dense]:
        """The hidden layers below the kernel. Their `width` is that of any rung of the ladder."""
        return self.moments.layers[: self.depth]

    def inputs(self, index: int) -> Tensor:
        """A of the layer with this index, on the training rows."""
        return tangent_inputs(self.layers[index], square(self.moments.kernels[index], self.n))

    @property
    def top(self) -> Tensor:
        """scale·Φ_depth, the part that is a sample covariance at a finite width."""
        return self.scale * self.moments.kernels[self.depth]

    @property
    def fixed(self) -> Tensor | float:
        """The part that is taken as the same in every draw: the offset, and the norms' part."""
        return self.offset + self.moments.of_norms if self.is_tangent else 0.0

    @property
    def rest(self) -> Tensor:
        """`fixed` + Σ_l A_l ⊙ B_l, the other part of a tangent kernel."""
        parts = zip(self.layers, self.moments.kernels, self.moments.backward, strict=False)
        first, *others = (tangent_inputs(dense, below) * b for dense, below, b in parts)
        return sum(others, start=first) + self.fixed

    @cached_property
    def matrix(self) -> Tensor:
        """The whole kernel, bordered by the test rows."""
        return self.top + self.rest if self.is_tangent else self.top

    @property
    def training(self) -> Tensor:
        """The whole kernel on the training rows."""
        return self.matrix[: self.n, : self.n]

    @cached_property
    def eigenpairs(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues and eigenvectors of the kernel on the training rows."""
        if self.is_tangent:
            values, vectors = torch.linalg.eigh(self.training)
            return values, vectors
        values, vectors = self.moments.eigenpairs(self.depth)
        return self.scale * values, vectors

    @cached_property
    def variances_of_rows(self) -> list[float]:
        """The `variances_along` single rows."""
        return self.variances_along(torch.eye(self.n, dtype=torch.float64, device="cpu"))

    def variances_along(self, matrix: Tensor) -> list[float]:
        """The relative variance that one neuron of each layer gives eᵀKe, for the columns e.

        It is averaged over columns that are sampled by their squared norms. A layer's outputs scale
        the parts of the kernel above it, and its slopes those up to its own.
        """
        moments, n, mass = self.moments, self.n, matrix.square().sum(0).cumsum(0)
        marks = (torch.arange(_DIRECTIONS, device="cpu").to(mass) + 0.5) * (mass[-1] / _DIRECTIONS)
        e = matrix[:, torch.searchsorted(mass, marks)]

        def size(part: Tensor) -> Tensor:
            return forms(part[:n, :n], e.T).clamp_min(1e-200)

        whole = size(self.matrix)
        share, variances = torch.zeros_like(whole), []
        for index, sample in enumerate(moments.samples[: self.depth]):
            outputs = (sample.outputs @ e).square() / size(moments.kernels[index + 1])
            if self.is_tangent:
                inputs = self.inputs(index)
                share += size(inputs * moments.backward[index][:n, :n]) / whole
                gain = share / size(inputs * moments.slopes[index][:n, :n])
                one, other = gain * (sample.probes @ e).square()
                above = (1 - share) * outputs
                second = above * (above + one + other)
                second += (1 + self.outgoing_variances[index]) * one * other
            else:
                second = outputs.square()
            variances.append(max(float(second.mean()) - 1, 0))
        return variances

    @cached_property
    def term(self) -> NeuronTerm:
        """The law of what one neuron adds to the kernel, if that has one hidden layer."""
        moments = self.moments
        if not self.is_tangent:
            return NeuronTerm(moments.first_outputs, self.scale)
        psi = self.inputs(0) * square(moments.backward[0], self.n)
        gain, variance = moments.read_out_gain, self.outgoing_variances[0]
        return NeuronTerm(moments.first_outputs, self.scale, psi, gain, variance)


@dataclass(frozen=True)
class FiniteKernel:
    """One kernel of a chain, with the real widths of the hidden layers below it."""

    limit: KernelLimit
    widths: tuple[int, ...]

    @property
    def features(self) -> int:
        """The number of features that the kernel is the Gram matrix of, which bounds its rank."""
        limit = self.limit
        norm = limit.layers[-1].norm_after  # if it centres, the outputs sum to 0
        count = (self.widths[-1] - bool(norm and norm.centres)) * bool(limit.scale)
        count += bool(limit.offset)
        if limit.is_tangent:
            fans = [limit.moments.dim, *self.widths]
            for dense, width, fan in zip(limit.layers, self.widths, fans, strict=False):
                count += width * (fan * bool(dense.weight_rate) + bool(dense.bias_rate))
                count += width * len(dense.responses)
        return count
