"""The theorems of Wang and Zhu (2024), on a two-layer network that is much wider than n.

They take a centred, Lipschitz activation σ with Hermite coefficients ζ_k, Gaussian weights, and
rows that are nearly orthonormal. The paper also has Eσ² = 1; here Eσ² takes the place of that 1.

(1.11), (2.7)       `phi0` and `psi0`, the Hermite kernels that stand in for Φ and Ψ
Theorems 2.1, 2.2   `TwoLayerKernel.centred_law`, the deformed semicircle law
Remark 2.4          `TwoLayerKernel.frobenius_error`
Theorems 2.5, 2.9   `TwoLayerKernel.floor`, the lower bound on λ_min
Theorem 2.17        `ridge_limit`, the errors of ridge regression
Corollary 3.5       `TailBound`, the nonlinear Hanson–Wright inequality
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nnrmt.activations import Activation, ActivationLike, as_activation, calculus_of
from nnrmt.numerics.checks import non_negative, one_of, positive
from nnrmt.numerics.products import gram
from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.numerics.spectra import eigenvalues, population_of, rounding_floor, spectral_norm
from nnrmt.numerics.tensors import Rows, as_array, as_float64, as_rows, warn_of_detaching
from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.chain import Chain
from nnrmt.theory.kernels import unambiguous
from nnrmt.theory.laws import DeformedSemicircle, Law, MarchenkoPastur

KERNELS = ("ck", "ntk", "psi")


@dataclass(frozen=True)
class Orthonormality:
    """How near the rows of X are to orthonormal, by the paper's ε and B.

    Attributes:
        norms: The norm of each row.
        overlap: The largest |G_ij| off the diagonal of G = XXᵀ.
        spectrum: The eigenvalues of G, in ascending order.
    """

    norms: np.ndarray
    overlap: float
    spectrum: np.ndarray

    @classmethod
    def of(cls, x: Tensor) -> "Orthonormality":
        overlaps = gram(x)
        spectrum = population_of(overlaps)
        return cls(x.norm(dim=1).numpy(), float(overlaps.fill_diagonal_(0).abs().max()), spectrum)

    def stretched(self, factor: float) -> "Orthonormality":
        """The orthonormality of the rows times `factor`."""
        square = factor**2
        return Orthonormality(factor * self.norms, square * self.overlap, square * self.spectrum)

    @property
    def epsilon(self) -> float:
        return max(float(np.abs(self.norms - 1).max()), self.overlap)

    @property
    def b(self) -> float:
        return math.sqrt(max(((self.norms - 1) ** 2).sum(), self.spectrum[-1]))

    @property
    def n_epsilon4(self) -> float:
        return len(self.norms) * self.epsilon**4


class HermiteKernel(NamedTuple):
    """Σ_{k=1..3} weights[k − 1]·G^k + floor·I, with entrywise powers of G."""

    weights: Tensor
    floor: float

    @classmethod
    def of(cls, activation: Activation, of_phi: float, of_psi: float) -> "HermiteKernel":
        """of_phi·Φ0 + of_psi·Ψ0, by (1.11) without μμᵀ and by (2.7), where η_{k−1}² = k ζ_k²."""
        squares = activation.hermite(3).square()
        weights = squares[1:] * (of_phi + of_psi * squares.new_tensor([1, 2, 3]))
        total = of_phi * (activation.second_moment - float(squares[0]))
        if of_psi:
            total += of_psi * activation.a
        floor = total - float(weights.sum())
        return cls(weights, floor if floor > 1e-12 * total else 0.0)

    def on(self, overlaps: Tensor) -> Tensor:
        first, second, third = self.weights.tolist()
        matrix = ((third * overlaps + second) * overlaps + first) * overlaps
        matrix.diagonal().add_(self.floor)
        return matrix

    def linearised(self) -> tuple[float, float]:
        """(c1, c0) such that the kernel acts as c1·G + c0·I in the limit."""
        c1, c0 = float(self.weights[0]), self.floor + float(self.weights[1:].sum())
        return c1, c0 if c0 > 1e-12 * c1 else 0.0


def phi0(activation: ActivationLike, x: Rows) -> Tensor:
    """Approximates the expected CK of nearly orthonormal rows, by Wang and Zhu's (1.11).

    Φ0 = μμᵀ + Σ_{k=1..3} ζ_k² G^k + (1 − Σ_{k=1..3} ζ_k²) I, with μ_i = √2 ζ_2 (‖x_i‖ − 1).
    The activation is given as to `expected_ck`.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.phi0("linear", torch.tensor([[1.0, 0.0], [0.5, 0.5]])).tolist()
        [[1.0, 0.5], [0.5, 0.5]]
    """
    warn_of_detaching("the kernel", x=x)
    activation, x = unambiguous(activation), as_rows(x)
    mu = _mean_of_a_neuron(activation, as_float64(x))
    return HermiteKernel.of(activation, 1, 0).on(gram(as_float64(x))).addr_(mu, mu).to(x)


def psi0(activation: ActivationLike, x: Rows) -> Tensor:
    """Approximates the first layer's part of the expected NTK, by Wang and Zhu's (2.7).

    Ψ0 = Σ_{k=0..2} η_k² G^{k+1} + (a − Σ_{k=0..2} η_k²) I, for nearly orthonormal rows.
    The activation is given as to `expected_ck`.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.psi0("quadratic", torch.tensor([[1.0, 0.0], [0.5, 0.5]])).tolist()
        [[2.0, 0.5], [0.5, 0.5]]
    """
    warn_of_detaching("the kernel", x=x)
    x = as_rows(x)
    return HermiteKernel.of(unambiguous(activation), 0, 1).on(gram(as_float64(x))).to(x)


def _mean_of_a_neuron(activation: Activation, x: Tensor) -> Tensor:
    """μ of (1.11), to first order in each row's distance from norm 1."""
    zeta = activation.hermite(2).tolist()
    return zeta[0] + math.sqrt(2) * zeta[2] * (x.norm(dim=1) - 1)


class RidgeErrors(NamedTuple):
    """The mean squared errors of ridge regression, on the training rows and on new ones."""

    train: float
    test: float


def ridge_limit(
    activation: ActivationLike,
    n_over_dim: float,
    ridge: float,
    *,
    signal: float = 1.0,
    noise: float = 0.0,
    kernel: str = "ck",
    spectrum: ArrayLike | None = None,
) -> RidgeErrors:
    """The training and test errors of a very wide network's kernel regression on a linear target.

    They are the limits of Wang and Zhu's Theorem 2.17, for y = Xβ + ε on isotropic rows of norm 1,
    as n and dim grow in proportion.

    Args:
        activation: σ. A name or a function is centred and rescaled, as `Activation` does.
        n_over_dim: the ratio of the samples to their dimension.
        ridge: λ, which is not multiplied by n.
        signal: the standard deviation of the entries of β.
        noise: the standard deviation of the entries of ε.
        kernel: "ck", "ntk", or "psi" for the first layer's part of the NTK.
        spectrum: the eigenvalues of XXᵀ; by default their limit, the Marchenko–Pastur law.

    Examples:
        >>> import nnrmt
        >>> train, test = nnrmt.ridge_limit("linear", n_over_dim=0.5, ridge=0)
        >>> round(train, 6), round(test, 6)  # half of β lies outside the span of the rows
        (0.0, 0.5)
    """
    c, ridge = positive("n_over_dim", n_over_dim), non_negative("ridge", ridge)
    signal, noise = non_negative("signal", signal), non_negative("noise", noise)
    if spectrum is None:
        x, weights = MarchenkoPastur(c).quadrature()
    else:
        x = as_array(spectrum, float)
        weights = np.full(len(x), 1 / len(x))
        x = np.where(x > rounding_floor(x.max(), len(x)), x, 0)
    one_of("kernel", kernel, KERNELS)
    hermite = HermiteKernel.of(as_activation(activation), kernel != "psi", kernel != "ck")
    return _ridge_errors(hermite, x, weights, c, ridge, signal, noise)


def _ridge_errors(
    kernel: HermiteKernel,
    x: np.ndarray,
    weights: np.ndarray,
    c: float,
    ridge: float,
    signal: float,
    noise: float,
) -> RidgeErrors:
    """Theorem 2.17 and Remark 2.20, where spec G has the atoms x and c = n/dim.

    In this form they also hold at ζ_1 = 0, where the paper's divide by zero.
    """
    c1, c0 = kernel.linearised()
    if c1 == c0 == 0:
        return RidgeErrors(math.nan, math.nan)
    ridge = max(ridge, 1e-200)  # where the kernel vanishes, λ = 0 means the limit from above
    d = c1 * x + c0 + ridge
    train = weights @ ((signal**2 * x + noise**2) * (ridge / d) ** 2)
    bias = 1 - c + c * weights @ ((c0 + ridge) / d) ** 2
    variance = c * weights @ (c1**2 * x / d / d)
    return RidgeErrors(float(train), float(signal**2 * bias + noise**2 * variance))


@dataclass(frozen=True, eq=False)
class TwoLayerKernel:
    """A kernel with the mean of_phi·Φ + of_psi·Ψ, for σ and unit weights on the rows stretch·x.

    Every kernel of a network with one hidden layer and no biases has that form, whatever its
    variances and its parametrisation. `require_assumptions` checks the rest of what the paper asks.
    """

    activation: Activation
    x: Tensor
    stretch: float
    rows: Orthonormality
    of_phi: float
    of_psi: float
    mean: Tensor

    @classmethod
    def of(
        cls, chain: Chain, kernel: str, x: Tensor, rows: Orthonormality, mean: Tensor
    ) -> "TwoLayerKernel":
        """The named kernel of a chain on the rows x, where its expected value is `mean`."""
        first, top = chain.hidden[0], chain.read_out
        assert first.activation is not None
        stretch = math.sqrt(first.gain / x.shape[1])
        of_phi, of_psi = chain.ck_scale, 0.0
        if not kernel.startswith("ck"):
            of_phi = top.width * top.weight_rate * (kernel == "ntk")
            of_psi = top.width * top.gain * first.weight_rate / first.gain
        return cls(first.activation, x, stretch, rows.stretched(stretch), of_phi, of_psi, mean)

    @staticmethod
    def describes(chain: Chain, kernel: str) -> bool:
        """Whether the kernel has one hidden layer below it, and no biases."""
        first, top = chain.hidden[0], chain.read_out
        is_shallow = kernel == "ck_1" or len(chain.hidden) == 1
        trains_biases = not kernel.startswith("ck") and bool(first.bias_rate or top.bias_rate)
        return is_shallow and first.gain > 0 and not first.bias and not trains_biases

    def require_assumptions(self) -> None:
        rows, name = self.rows, self.activation.name
        require(
            rows.n_epsilon4 <= thresholds.N_EPSILON4,
            "Wang and Zhu's limits need nearly orthonormal rows, and `predicted` does not",
            f"nε⁴ = {rows.n_epsilon4:.3g} is not small",
        )
        require(
            rows.b <= thresholds.ORTHONORMALITY_B,
            "Wang and Zhu's limits need rows with no dominant direction, and `predicted` does not",
            f"B = {rows.b:.3g} is large",
        )
        require(
            is_centred(self.activation),
            f"Wang and Zhu's limits need a centred activation, and {name} is not centred",
        )
        require(
            self._is_lipschitz,
            f"Wang and Zhu's limits need a Lipschitz activation, and {name} is not Lipschitz",
        )

    def require_noise_of_the_ck(self) -> None:
        """Theorem 2.2 gives the NTK the CK's law, as the noise of Ψ is the smaller by far."""
        require(
            self.of_psi <= thresholds.PSI_OVER_PHI * self.of_phi,
            "Wang and Zhu's law is that of the CK's noise, and this kernel is mostly Ψ",
        )

    def approximation(self, centring: str) -> Tensor:
        """The mean itself ("exact"), or a simpler matrix that stands in for it."""
        if centring == "exact":
            return self.mean
        x = self.stretch * self.x
        if centring == "linear":
            slope, offset = self._hermite.linearised()
            linear = slope * gram(x)
            linear.diagonal().add_(offset)
            return linear
        matrix, mu = self._hermite.on(gram(x)), _mean_of_a_neuron(self.activation, x)
        return matrix.addr_(mu, mu, alpha=self.of_phi) if centring == "hermite" else matrix

    @cached_property
    def hermite_errors(self) -> tuple[float, float]:
        """The spectral and the Frobenius distance from the mean to the Hermite kernel."""
        difference = self.mean - self.approximation("hermite")
        return spectral_norm(difference), float(difference.norm())

    @cached_property
    def centred_law(self) -> Law:
        """Theorems 2.1 and 2.2: the limiting law of √(width/n)(K − EK).

        It is the semicircle law, deformed by 1 − b² + b² spec G, with b = ζ_1.
        """
        return DeformedSemicircle(self._population)

    @cached_property
    def edges(self) -> tuple[float, float]:
        """The two ends of `centred_law`."""
        return self.centred_law.extremes()

    def spectral_error(self, width: int) -> float:
        """‖K − EK‖, from the right edge. Theorems 2.3 and 2.7 leave this constant open."""
        return math.sqrt(len(self.x) / width) * self.edges[1]

    def frobenius_error(self, width: int) -> float:
        """Remark 2.4: ‖K − EK‖_F, from the second moment of `centred_law`."""
        return float(self._population.sum()) / math.sqrt(width)

    @property
    def floor(self) -> float:
        """Theorems 2.5 (CK) and 2.9 (NTK): the lower bound on λ_min at large width."""
        of_phi = 0.0 if self.of_psi else self.of_phi
        return HermiteKernel.of(self.activation, of_phi, self.of_psi).floor

    def ridge_errors(self, ridge: float, signal: float, noise: float) -> RidgeErrors:
        """Theorem 2.17, for the labels Xβ + ε on isotropic rows of norm 1."""
        require(
            abs(self.stretch**2 - 1) <= thresholds.FIRST_VARIANCE,
            "Wang and Zhu's ridge errors need first-layer weights of variance 1",
        )
        (n, dim), spectrum = self.x.shape, self.rows.spectrum
        weights = np.full(n, 1 / n)
        return _ridge_errors(self._hermite, spectrum, weights, n / dim, ridge, signal, noise)

    @cached_property
    def _is_lipschitz(self) -> bool:
        return math.isfinite(self.activation.lipschitz)

    @cached_property
    def _hermite(self) -> HermiteKernel:
        return HermiteKernel.of(self.activation, self.of_phi, self.of_psi)

    @cached_property
    def _population(self) -> np.ndarray:
        slope, offset = HermiteKernel.of(self.activation, self.of_phi, 0).linearised()
        return offset + slope * self.rows.spectrum


def is_centred(activation: Activation) -> bool:
    """Whether E σ(ξ) = 0, to the accuracy of the integrals."""
    return abs(float(activation.hermite(0)[0])) < 1e-6 * math.sqrt(activation.second_moment)


@dataclass(frozen=True)
class TailBound:
    """Corollary 3.5, the nonlinear Hanson–Wright inequality, for y = σ(Xw) and Gaussian w.

    P(|yᵀAy − Tr AΦ| ≥ t) ≤ 2 exp(−min(t²/(4·scale²), t/step)/C), if Ey = 0.
    With L = λ_σ²‖G‖, `scale` is L‖A‖_F and `step` is L‖A‖. If Ey ≠ 0 the 4 is 8, and the bound
    gains the term 2 exp(−t²/offset), where `offset` is 32·L‖A‖²‖Ey‖².
    """

    scale: float
    step: float
    offset: float

    @classmethod
    def of(cls, activation: Activation, x: Tensor, matrix: Tensor) -> "TailBound":
        norms = x.norm(dim=1)
        means = hermite_coefficients(
            calculus_of(activation).piecewise(float(norms.max())), norms, 1
        )[0]
        drift = float(torch.where(means.abs() > 1e-10, means, 0).square().sum())
        stretch = activation.lipschitz**2 * eigenvalues(x @ x.T)[-1]
        norm = np.abs(eigenvalues(matrix)).max()
        return cls(stretch * float(matrix.norm()), stretch * norm, 32 * stretch * norm**2 * drift)

    def smallest_constant(self, deviations: np.ndarray) -> float:
        """The least C for which the bound holds, at every t, for this sample's own law."""
        if not 0 < self.scale < math.inf:
            return math.nan
        t = np.sort(np.abs(deviations))[::-1]
        tail = np.arange(1, len(t) + 1) / len(t)
        if self.offset:
            tail = tail - 2 * np.exp(-(t**2) / self.offset)
        exponent = np.minimum(t**2 / ((8 if self.offset else 4) * self.scale**2), t / self.step)
        return float((exponent[tail > 0] / np.log(2 / tail[tail > 0])).max(initial=0))
