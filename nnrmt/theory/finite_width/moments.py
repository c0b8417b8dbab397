"""The infinite-width moments of a chain's layers on given rows, and a kernel as a sum of them.

Layer l has the pre-activations u ~ N(0, gain·Φ_{l−1} + bias), and Φ_l = E σ(u)σ(u)ᵀ. Its weights
and biases add A_l ⊙ B_l to the NTK, where A_l = weight_rate·Φ_{l−1} + bias_rate, and B_l is the
expected product of the output's gradients at u. Matrices are bordered by the test rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.quadrature import Piecewise, gaussian_rule
from nnrmt.numerics.spectra import rough_norm
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.finite_width.bordered import (
    bordered,
    diagonal_of,
    outer,
    rank_one_fit,
    square,
    thin_root,
)
from nnrmt.theory.finite_width.neurons import (
    FIRST_LAYER_NEURONS,
    NeuronOutputs,
    NeuronSample,
    NeuronTerm,
    strongest_direction,
    weight_shift,
)
from nnrmt.theory.limits import layer_expectations

KINDS = 7  # of neuron, in each layer
_TERMS = 12  # of Mehler's series for each kind; the exact mean supplies the rest
_TOLERANCE = 1e-10  # of the layers' integrals
_EQUATION_MATRICES = 2 * KINDS + 12  # that the equations hold at once, for each layer
_SAMPLE_ROWS = 8 * FIRST_LAYER_NEURONS  # of length n, that the sample's statistics hold at once


@dataclass(frozen=True)
class ConditionedLayer:
    """A layer's moments, given the strongest direction of its pre-activations.

    A bias, an uncentred activation or uncentred rows switch whole neurons on and off. So the
    pre-activations are split as u = z·t + the rest, along the top eigenvector of their covariance
    on the training rows, and neurons are sorted into a few kinds by the standard Gaussian z.

    Attributes:
        below: The expected kernel Φ of the layer's inputs.
        shares: The fraction of the neurons that are of each kind.
        moments: E[σ(u)σ(u)ᵀ | z] for each kind.
        slopes: √gain·E[σ′(u) | z] for each kind.
        direction: t.
        probe: The vector on the training rows whose product with u is z.
    """

    below: Tensor
    shares: Tensor
    moments: Tensor
    slopes: Tensor
    direction: Tensor
    probe: Tensor

    @classmethod
    def of(cls, dense: Dense, below: Tensor, mean: Tensor, n: int) -> "ConditionedLayer":
        """The layer whose inputs and outputs have the expected kernels `below` and `mean`."""
        covariance = dense.gain * below + dense.bias
        probe = strongest_direction(covariance[:n, :n])
        direction = probe @ covariance[:n]
        rest = covariance - outer(direction[None], direction[None], n)
        stds = diagonal_of(rest, n).clamp_min(0).sqrt()
        cosines = (rest / outer(stds[None], stds[None], n)).nan_to_num_(0, 0, 0).clamp_(-1, 1)

        f = dense.sigma.piecewise(float(diagonal_of(covariance, n).max().sqrt()))
        nodes, shares = _kinds(float(stds[:n].norm() / direction[:n].norm()))
        series = torch.stack([_shifted_hermite(f, z * direction, stds) for z in nodes])
        moments = below.new_zeros(len(nodes), *below.shape)
        for moment, coefficients in zip(moments, series, strict=True):
            for c in coefficients.flip(0):
                moment.mul_(cosines)[:n].addr_(c[:n], c)
                moment[n:] += c * c

        # What the series and the rule miss goes to the kinds that meet the bends of σ.
        bends = series[:, 2:, :n].square().sum((1, 2)) + 1e-300
        missed = mean - torch.tensordot(shares, moments, 1)
        moments.addcmul_((bends / (shares @ bends))[:, None, None], missed)
        slopes = (math.sqrt(dense.gain) * series[:, 1] / stds).nan_to_num_(0, 0, 0)
        return cls(below, shares, moments, slopes, direction, probe)

    def output(self, s: Tensor, below: Tensor) -> Tensor:
        """K̃ of the outputs, from K̃ of the inputs and the factor s by which each kind is damped."""
        weights, n = self.shares * s, len(self.probe)
        kernel = torch.tensordot(weights, self.moments, 1)
        if below is self.below:
            return kernel
        linear = outer(weights[:, None] * self.slopes, self.slopes, n)
        return kernel.addcmul(linear, self._without_direction(below - self.below))

    def on_training_rows(self) -> "ConditionedLayer":
        n = len(self.probe)
        below, moments = square(self.below, n), square(self.moments, n)
        slopes, direction = self.slopes[:, :n], self.direction[:n]
        return ConditionedLayer(below, self.shares, moments, slopes, direction, self.probe)

    def _without_direction(self, kernel: Tensor) -> Tensor:
        """Z·kernel·Zᵀ, where Z projects u onto what is independent of z."""
        n, t = len(self.probe), self.direction
        along = self.probe @ kernel[:n]
        along = along - t * (along[:n] @ self.probe) / 2
        return kernel - outer(torch.stack([t, along]), torch.stack([along, t]), n)


def _kinds(blur: float) -> tuple[Tensor, Tensor]:
    """A Gauss rule for z ~ N(0, 1) in the variable asinh(z/blur), by Golub and Welsch (1969).

    Its nodes crowd near 0 if the rest of u blurs a bend of σ over only that much of z.
    """
    z = torch.linspace(-6, 6, 2001, dtype=torch.float64, device="cpu")
    scale = 2 * max(blur, 0.02)
    warped = torch.asinh(z / scale)
    powers = torch.linalg.vander(warped / warped[-1], N=KINDS)
    basis = torch.linalg.qr(powers * (-z.square() / 4).exp()[:, None]).Q
    nodes, vectors = torch.linalg.eigh((basis.T * warped) @ basis)
    nodes, shares = nodes.sinh(), vectors[0].square()
    return nodes / (shares @ nodes.square()).sqrt(), shares


def _shifted_hermite(f: Piecewise, means: Tensor, stds: Tensor) -> Tensor:
    """The Hermite coefficients E f(mean + std·ξ)h_k(ξ), of shape (terms, rows)."""
    owner, xi, weights = gaussian_rule((f.breaks - means[:, None]) / stds[:, None], f.radius)
    current = f.function(means[owner, None] + stds[owner, None] * xi) * weights
    previous, sums = torch.zeros_like(current), []
    for k in range(_TERMS):
        sums.append(current.sum(1))
        previous, current = current, (xi * current - math.sqrt(k) * previous) / math.sqrt(k + 1)
    return means.new_zeros(_TERMS, len(means)).index_add_(1, owner, torch.stack(sums))


def tangent_inputs(dense: Dense, below: Tensor) -> Tensor:
    """A, the kernel of a layer's inputs as its weights and biases pass it to the NTK."""
    return dense.weight_rate * below + dense.bias_rate


class ChainMoments:
    """The moments of every layer of a chain, each computed when it is first asked for.

    They do not depend on the hidden layers' widths, so a whole ladder of widths can share them.
    """

    def __init__(self, chain: Chain, x: Tensor, x_test: Tensor) -> None:
        self._chain, self._x, self._x_test = chain, x, x_test
        self.layers, (self.n, self.dim), self.has_test_rows = chain.hidden, x.shape, len(x_test) > 0
        self.read_out_gain = chain.read_out.width * chain.read_out.gain
        self._eigenpairs: dict[int, tuple[Tensor, Tensor]] = {}

    def serves(self, chain: Chain) -> bool:
        """Whether another chain has these moments too."""

        def essence(chain: Chain) -> list[object]:
            top = chain.read_out
            return [*(replace(dense, width=0) for dense in chain.hidden), top.width * top.gain]

        return essence(chain) == essence(self._chain)

    @property
    def most_bytes(self) -> int:
        """Roughly the memory that the moments take once all of them are computed."""
        return self._bytes(_EQUATION_MATRICES) + 8 * _SAMPLE_ROWS * self.n

    @cached_property
    def kernels(self) -> list[Tensor]:
        """Φ_0, …, Φ_L."""
        self._require_memory(self._bytes(4))
        return self._expectations(derivative=False)

    @cached_property
    def slopes(self) -> list[Tensor]:
        """E σ′(u)σ′(u)ᵀ at each layer."""
        self._require_memory(self._bytes(4))
        return self._expectations(derivative=True)

    @cached_property
    def backward(self) -> list[Tensor]:
        """B_1, …, B_L."""
        found: list[Tensor] = []
        above: Tensor | float = self.read_out_gain
        for dense, slopes in zip(self.layers[::-1], self.slopes[::-1], strict=True):
            found.append(above * slopes)
            above = dense.gain * found[-1]
        return found[::-1]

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
    def conditioned(self) -> list[ConditionedLayer]:
        """Each layer's moments for every kind of neuron."""
        self._require_memory(self._bytes(_EQUATION_MATRICES))
        triples = zip(self.layers, self.kernels, self.kernels[1:], strict=False)
        return [ConditionedLayer.of(*triple, self.n) for triple in triples]

    @cached_property
    def conditioned_on_training_rows(self) -> list[ConditionedLayer]:
        return [layer.on_training_rows() for layer in self.conditioned]

    @cached_property
    def samples(self) -> list[NeuronSample]:
        """A Monte Carlo sample of each layer's neurons."""
        return [
            NeuronSample(dense, square(self.kernels[index], self.n), index, self._x)
            for index, dense in enumerate(self.layers)
        ]

    @cached_property
    def first_outputs(self) -> NeuronOutputs:
        """The law of a first-layer neuron's outputs."""
        phi = square(self.kernels[1], self.n)
        self._require_memory(8 * self.n * (8 * self.n + _SAMPLE_ROWS))
        return NeuronOutputs(self.samples[0], phi, self.eigenpairs(1))

    @cached_property
    def first_shift(self) -> Tensor:
        """Roughly how far the first layer's true law of weights moves Φ_1 on the training rows."""
        self._require_memory(8 * 8 * self.n**2)
        return weight_shift(self.layers[0], self._x)

    def shift(self, layer: int) -> Tensor:
        """Carries `first_shift` up to Φ_layer, to first order."""
        shift = self.first_shift
        for index in range(1, layer):
            shift = self.layers[index].gain * square(self.slopes[index], self.n) * shift
        return shift

    @cached_property
    def backward_shift(self) -> Tensor:
        """Roughly how far the first layer's true law of weights moves B_1 on the training rows."""
        first, *others = self.layers
        above = others[0].gain * square(self.backward[1], self.n) if others else self.read_out_gain
        return above * weight_shift(first, self._x, derivative=True)

    def _expectations(self, derivative: bool) -> list[Tensor]:
        found = layer_expectations(self._chain, self._x, self._x_test, derivative, _TOLERANCE)
        return [bordered(*parts) for parts in found]

    def _bytes(self, matrices_a_layer: int) -> int:
        return 8 * matrices_a_layer * (len(self.layers) + 1) * self.n * (self.n + len(self._x_test))

    def _require_memory(self, size: int) -> None:
        require_memory(size, f"n={self.n} at depth {len(self.layers)}")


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
    def rest(self) -> Tensor:
        """offset + Σ_l A_l ⊙ B_l, the other part of a tangent kernel."""
        parts = zip(self.layers, self.moments.kernels, self.moments.backward, strict=False)
        first, *others = (tangent_inputs(dense, below) * b for dense, below, b in parts)
        return sum(others, start=first) + self.offset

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
    def term(self) -> NeuronTerm:
        """The law of what one neuron adds to the kernel, if that has one hidden layer."""
        moments = self.moments
        if not self.is_tangent:
            return NeuronTerm(moments.first_outputs, self.scale)
        psi = self.inputs(0) * square(moments.backward[0], self.n)
        gain, variance = moments.read_out_gain, self.outgoing_variances[0]
        return NeuronTerm(moments.first_outputs, self.scale, psi, gain, variance)

    @cached_property
    def shift(self) -> Tensor | None:
        """Roughly the true expected kernel less this one, or None if the weights are Gaussian.

        Only the first layer's law counts, since every later layer sums over many inputs.
        """
        moments = self.moments
        if self.layers[0].is_gaussian:
            return None
        shift = self.scale * moments.shift(self.depth)
        if self.is_tangent:
            shift += self.inputs(0) * moments.backward_shift
            for index, dense in enumerate(self.layers[1:], start=1):
                backward = square(moments.backward[index], self.n)
                shift += dense.weight_rate * moments.shift(index) * backward
        return shift

    @cached_property
    def shift_norm(self) -> float:
        """Roughly the spectral norm of `shift`."""
        return 0.0 if self.shift is None else rough_norm(self.shift)


@dataclass(frozen=True)
class FiniteKernel:
    """One kernel of a chain, with the real widths of the hidden layers below it."""

    limit: KernelLimit
    widths: tuple[int, ...]

    @property
    def features(self) -> int:
        """The number of features that the kernel is the Gram matrix of, which bounds its rank."""
        limit = self.limit
        count = self.widths[-1] * bool(limit.scale) + bool(limit.offset)
        if limit.is_tangent:
            fans = [limit.moments.dim, *self.widths]
            for dense, width, fan in zip(limit.layers, self.widths, fans, strict=False):
                count += width * (fan * bool(dense.weight_rate) + bool(dense.bias_rate))
        return count
