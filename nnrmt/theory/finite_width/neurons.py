"""The law of one neuron on the training rows: its exact moments, and a Monte Carlo sample.

A neuron has the pre-activations u, the outputs y = σ(u) and the gradients s = a·σ′(u), where a² is
the mean square of its outgoing weights over their variance. A kernel with one hidden layer is a
constant plus the mean over neurons of the terms scale·yyᵀ + ssᵀ ⊙ A. The CK has no second part.

Moments of two rows at a time are exact integrals. Those of more rows come from the sample, which
has a random stream of its own: no measured network shares it, and no kernel is formed from it.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.quadrature import Piecewise, gaussian_radius, hermite_coefficients
from nnrmt.numerics.randomness import Neurons, derive, gaussian
from nnrmt.numerics.spectra import population_of, rounding_floor
from nnrmt.theory.chain import Dense
from nnrmt.theory.entries import with_kurtosis
from nnrmt.theory.finite_width.bordered import cholesky_root, forms
from nnrmt.theory.gaussian import pair_means

_SEED = derive(0, "theory", "neuron sample")
_COUNT = 1024  # of the neurons that are sampled from a layer
FIRST_LAYER_NEURONS = 2 * _COUNT  # more, since the first layer's also correct its closed forms
_TOLERANCE = 1e-4  # of the integrals of fourth moments


class Neuron:
    """A layer's neuron as a function of its pre-activations u: outer·(σ(inner·u) − centre).

    At infinite width a norm is only such a scale and shift of each row. Without norms it is σ(u).

    Args:
        dense: The layer.
        diagonal: That of the expected kernel of its inputs, over all the rows.
    """

    def __init__(self, dense: Dense, diagonal: Tensor) -> None:
        self.dense, variances = dense, dense.gain * diagonal + dense.bias
        self.inner = self.outer = torch.ones_like(variances)
        self.centre = torch.zeros_like(variances)
        if dense.norm_before:
            self.inner = (variances + dense.norm_before.eps).rsqrt()
        self.stds = self.inner * variances.sqrt()
        if dense.norm_after:
            f = dense.sigma.piecewise(float(self.stds.max()))
            (means,), squares = hermite_coefficients(f, self.stds, 1)
            self.centre = means * dense.norm_after.centres
            self.outer = (squares - self.centre**2 + dense.norm_after.eps).rsqrt()

    def outputs(self, u: Tensor) -> Tensor:
        return (self.dense.sigma.value(self.inner * u) - self.centre).mul_(self.outer)

    def slopes(self, u: Tensor) -> Tensor:
        slopes = self.dense.sigma.slope(self.inner * u).nan_to_num_(0, 0, 0)
        return slopes.mul_(self.inner * self.outer)


def first_layer(dense: Dense, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sampled pre-activations under the real law, (count, rows), and a standard Gaussian each."""
    blocks = [
        (with_kurtosis(w.double(), dense.kurtosis) @ x.T, a.double())
        for w, a in Neurons(x.shape[1], _SEED).blocks(0, count, _COUNT // 2)
    ]
    u, outgoing = (torch.cat(parts) for parts in zip(*blocks, strict=True))
    u *= math.sqrt(dense.gain / x.shape[1])
    if dense.bias:
        normal = gaussian((count, 1), _SEED, "biases")
        u += dense.bias**0.5 * with_kurtosis(normal, 3 + dense.bias_cumulant / dense.bias**2)
    return u, outgoing


@dataclass(frozen=True, eq=False)
class NeuronSample:
    """Independent neurons of one layer, with the layers below it at infinite width.

    Attributes:
        dense: The layer.
        below: The expected kernel of the layer's inputs, on the training rows.
        index: The layer's place in the chain, from 0.
        x: The training rows, from which the first layer is drawn with its weights' kurtosis.
    """

    dense: Dense
    below: Tensor
    index: int
    x: Tensor

    @property
    def pre_activations(self) -> Tensor:
        """u, of shape (neurons, n)."""
        return self._drawn[0]

    @cached_property
    def outputs(self) -> Tensor:
        """y = σ(u), of shape (neurons, n)."""
        return self._neuron.outputs(self.pre_activations)

    @cached_property
    def probes(self) -> Tensor:
        """σ′(u) ⊙ v for two independent v ~ N(0, A), of shape (2, neurons, n).

        A neuron's part of the NTK, σ′σ′ᵀ ⊙ A, is the mean of the outer product of either probe.
        Neurons 2j and 2j + 1 have the same v.
        """
        dense, slopes = self.dense, self._neuron.slopes(self.pre_activations)
        normal = self._normal(2, len(slopes) // 2)
        v = self._gaussian_image(normal, dense.weight_rate, dense.bias_rate)
        return slopes * v.repeat_interleave(2, dim=1)

    def gradients(self, outgoing_variance: float) -> Tensor:
        """s = a·σ′(u) for the first layer, where a² has the mean 1 and this variance."""
        u, normal = self._drawn
        return self._neuron.slopes(u) * with_kurtosis(normal, 1 + outgoing_variance)[:, None]

    @cached_property
    def _neuron(self) -> Neuron:
        return Neuron(self.dense, self.below.diagonal())

    @cached_property
    def _drawn(self) -> tuple[Tensor, Tensor]:
        """The pre-activations, and for the first layer a standard Gaussian for each neuron."""
        dense = self.dense
        if self.index:
            u = self._gaussian_image(self._normal(1, _COUNT)[0], dense.gain, dense.bias)
            return u, u.new_empty(0)
        return first_layer(dense, self.x, FIRST_LAYER_NEURONS)

    @cached_property
    def _root(self) -> Tensor:
        return cholesky_root(self.below, len(self.below))

    def _normal(self, sets: int, count: int) -> Tensor:
        shape = sets, count, self._root.shape[1] + 1
        return gaussian(shape, 0, "theory", "layer", self.index, sets)

    def _gaussian_image(self, normal: Tensor, weight: float, bias: float) -> Tensor:
        """Turns standard Gaussian rows into ones of covariance weight·below + bias."""
        return weight**0.5 * normal[..., 1:] @ self._root.T + bias**0.5 * normal[..., :1]


@dataclass(frozen=True, eq=False)
class NeuronOutputs:
    """The law of a first-layer neuron's outputs y, whose second moments are Φ.

    Φ and the sampled moments are those of the weights' real law. The others take it as Gaussian.
    """

    sample: NeuronSample
    phi: Tensor
    eigenpairs: tuple[Tensor, Tensor]
    _fourth_moments: dict[int, float] = field(default_factory=dict, init=False)

    @cached_property
    def population(self) -> np.ndarray:
        """The eigenvalues of Φ in ascending order, with those that are only rounding put at 0."""
        values = self.eigenpairs[0].numpy()
        floor = max(rounding_floor(values[-1], len(values)), -2 * values[0])
        return np.where(values > floor, values, 0)

    @cached_property
    def mean(self) -> np.ndarray:
        """μ = Ey, in Φ's eigenbasis."""
        return (self._mean @ self.eigenpairs[1]).numpy()

    @cached_property
    def covariance_spectrum(self) -> np.ndarray:
        """The eigenvalues of y's covariance Φ − μμᵀ, in ascending order."""
        return population_of(torch.addr(self.phi, self._mean, self._mean, alpha=-1))

    @property
    def gaussian_noise(self) -> float:
        """What E‖yyᵀ − Φ‖_F² would be if y were a Gaussian vector, as the laws take it to be."""
        x, mean = self.population, self.mean
        return float(x.sum() ** 2 + x @ x - 2 * (mean @ mean) ** 2)

    def fourth_moment(self, power: int) -> float:
        """Σ_ij A_ij^power·E g(u_i)g(u_j) for g = σ^(2 − power)·σ′^power, or else infinity."""
        if power not in self._fourth_moments:
            self._fourth_moments[power] = self._integrate(power)
        return self._fourth_moments[power]

    @cached_property
    def squares(self) -> np.ndarray:
        """The squared coordinates of the sampled y in Φ's eigenbasis, of shape (neurons, n)."""
        return (self.sample.outputs @ self.eigenpairs[1]).square_().numpy()

    @cached_property
    def gaussian_norms(self) -> np.ndarray:
        """‖y‖² for as many Gaussian vectors, with y's mean and variance along Φ's eigenvectors."""
        normal = gaussian(self.squares.shape, _SEED, "usual").numpy()
        stds = np.sqrt(np.maximum(self.population - self.mean**2, 0))
        return ((self.mean + stds * normal) ** 2).sum(axis=1)

    @cached_property
    def whitening(self) -> np.ndarray:
        """The eigenvalues of (Φ + its median)⁻¹, a metric that evens out Φ's upper half."""
        x = self.population
        return 1 / (x + np.median(x[x > 0]))

    @property
    def tangent_inputs(self) -> Tensor:
        """A, the kernel of the layer's inputs as its weights and biases pass it to the NTK."""
        dense = self.sample.dense
        return dense.weight_rate * self.sample.below + dense.bias_rate

    @property
    def _covariance(self) -> Tensor:
        dense = self.sample.dense
        return dense.gain * self.sample.below + dense.bias

    @cached_property
    def shift(self) -> Tensor:
        """Roughly the true Φ less that of Gaussian weights, for many inputs.

        It is the first term of Edgeworth's expansion, (kurtosis − 3)/24 · Σ_k E (x_ik ∂_i +
        x_jk ∂_j)⁴ σ(u_i)σ(u_j), with u_i and u_j taken as independent.
        """
        dense, x = self.sample.dense, self.sample.x
        stds = self._covariance.diagonal().sqrt().clamp_min(1e-50)
        units = x * math.sqrt(dense.gain / x.shape[1]) / stds[:, None]
        # E of σ's r-th derivative is √(r!) times its r-th Hermite coefficient, over std^r.
        terms = enumerate(self._hermite)
        parts = [c[:, None] * units**r / math.factorial(r) ** 0.5 for r, c in terms]
        return (dense.kurtosis - 3) * torch.cat(parts, 1) @ torch.cat(parts[::-1], 1).T

    @property
    def _mean(self) -> Tensor:
        return self._hermite[0]

    @cached_property
    def _hermite(self) -> Tensor:
        stds = self._covariance.diagonal().sqrt()
        f = self.sample.dense.sigma.piecewise(float(stds.max()))
        return hermite_coefficients(f, stds, 5)[0]

    def _integrate(self, power: int) -> float:
        sigma, covariance = self.sample.dense.sigma, self._covariance

        def piecewise(norm: float) -> Piecewise:
            f = sigma.piecewise(norm, derivative=power > 0)

            def product(z: Tensor) -> Tensor:
                return sigma.value(z) * f.function(z) if power == 1 else f.function(z).square()

            return replace(f, function=product, radius=gaussian_radius(product, norm, "σ²"))

        # The noise is what is left of these sums once ‖EK‖_F² has cancelled.
        left = self.gaussian_noise / max(self.population @ self.population, 1e-300)
        tolerance = _TOLERANCE * min(max(left, 1e-8), 1)
        try:
            means, _ = pair_means(piecewise, covariance, covariance.diagonal(), tolerance)
        except InputError:  # σ² has no Gaussian variance
            return math.inf
        return float((means * self.tangent_inputs**power).sum())


class SampledNoise(NamedTuple):
    """Monte Carlo moments of two independent neurons' centred terms S and T.

    Attributes:
        mean: E‖S‖_F².
        variance: The variance of ‖S‖_F², over its squared mean.
        overlap: E⟨S, T⟩², over that squared mean too.
    """

    mean: float
    variance: float
    overlap: float


@dataclass(frozen=True, eq=False)
class NeuronTerm:
    """The random matrix scale·yyᵀ + gain·ssᵀ ⊙ A that one neuron adds to a one-layer kernel.

    Attributes:
        outputs: The law of y.
        scale: The factor of yyᵀ.
        psi: Ψ, the mean of the second part, or None for a CK.
        gain: The factor of the second part.
        outgoing_variance: The variance of a².
    """

    outputs: NeuronOutputs
    scale: float
    psi: Tensor | None = None
    gain: float = 0.0
    outgoing_variance: float = 0.0

    @property
    def mean(self) -> Tensor:
        """The expected term."""
        first = self.scale * self.outputs.phi
        return first if self.psi is None else first.add_(self.psi)

    @cached_property
    def signal(self) -> float:
        """The squared Frobenius norm of the expected term."""
        return float(self.mean.square().sum())

    @cached_property
    def noise(self) -> float:
        """width·E‖K − EK‖_F² at every width, or infinity if σ has no fourth moment.

        The integrals are for Gaussian weights, so for any others it is the sample's mean.
        """
        if not self.outputs.sample.dense.is_gaussian:
            return self.sampled_noise.mean
        scale, gain = self.scale, self.gain
        factors = scale**2, 2 * scale * gain, gain**2 * (1 + self.outgoing_variance)
        total = sum(f * self.outputs.fourth_moment(power) for power, f in enumerate(factors) if f)
        return max(total - self.signal, 0.0)

    @cached_property
    def sampled_noise(self) -> SampledNoise:
        """The moments of the noise that no integral over pairs of rows gives."""
        y, mean = self.outputs.sample.outputs * self.scale**0.5, self.mean
        along = forms(mean, y) if self.scale else y.new_zeros(len(y))
        # Each neuron's term is multiplied with itself, and with that of the neuron before it.
        products = [(y * y.roll(lag, 0)).sum(1).square() for lag in (0, 1)]
        if self.gain:
            s, a = self._gradients, self.gain * self.outputs.tangent_inputs
            along += forms(mean * a, s)
            for lag, product in enumerate(products):
                other_y, other_s = y.roll(lag, 0), s.roll(lag, 0)
                product += forms(a * a, s * other_s)
                if self.scale:
                    product += forms(a, y * other_s) + forms(a, s * other_y)
        own, mixed = (p - along - along.roll(lag) + self.signal for lag, p in enumerate(products))
        unit = own.mean().clamp_min(1e-300)
        moments = own.mean(), (own / unit).var(), (mixed / unit).square().mean()
        return SampledNoise(*map(float, moments))

    @cached_property
    def top_spread(self) -> float:
        """The term's standard deviation along Φ's top eigenvector, over a Gaussian scale·yyᵀ's."""
        outputs, v = self.outputs, self.outputs.eigenpairs[1][:, -1]
        along = self.scale * (outputs.sample.outputs @ v).square()
        if self.gain:
            along += self.gain * forms(outputs.tangent_inputs, self._gradients * v)
        gaussian_variance = 2 * max(outputs.population[-1] ** 2 - outputs.mean[-1] ** 4, 1e-300)
        return float(along.std()) / (self.scale * math.sqrt(gaussian_variance))

    @cached_property
    def psi_diagonal(self) -> np.ndarray:
        """The diagonal of Ψ in Φ's eigenbasis, which is 0 for a CK."""
        basis = self.outputs.eigenpairs[1]
        if self.psi is None:
            return np.zeros(len(basis))
        return ((self.psi @ basis) * basis).sum(0).numpy()

    @cached_property
    def tangent_noise(self) -> float:
        """The second part's noise over the first's, once whitened, from one probe a neuron."""
        if self.psi is None:
            return 0.0
        outputs, s = self.outputs, self._gradients
        whiten = outputs.eigenpairs[1] * s.new_tensor(outputs.whitening).sqrt()
        probes = gaussian(tuple(s.shape), _SEED, "probes") @ whiten.T
        images = self.gain * s * ((s * probes) @ outputs.tangent_inputs) - probes @ self.psi
        first = (self.scale * outputs.population @ outputs.whitening) ** 2
        return float((images @ whiten).square().sum(1).mean() / first)

    @property
    def _gradients(self) -> Tensor:
        return self.outputs.sample.gradients(self.outgoing_variance)
