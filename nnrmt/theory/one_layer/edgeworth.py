"""How far weights that are not Gaussian move a two-layer network's expected kernels."""

import math

from torch import Tensor
from torch.nn.functional import normalize

from nnrmt.activations import calculus_of
from nnrmt.numerics.piecewise import Piecewise
from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.theory.one_layer.neuron import Neuron

_TERMS = 4  # of Mehler's series: enough to tell the size


def weight_bias(neuron: Neuron, kernel: str) -> Tensor:
    """Roughly the true mean less the Gaussian one: the first term of Edgeworth's expansion.

    That is (Kurt − 3)/24 · Σ_k E (x_ik ∂_i + x_jk ∂_j)⁴ σ(u_i)σ(u_j), and alike for σ′.
    """
    sigma, x = calculus_of(neuron.activation), neuron.x
    largest, total = float(x.norm(dim=1).max()), x.new_zeros(len(x), len(x))
    if kernel != "psi":
        total += _fourth_derivatives(sigma.piecewise(largest), x)
    if kernel != "ck":
        total += _fourth_derivatives(sigma.piecewise(largest, derivative=True), x) * neuron.overlaps
    return total * (neuron.weights.kurtosis - 3) / 24


def _fourth_derivatives(f: Piecewise, x: Tensor) -> Tensor:
    """On unit rows, E of f's r-th derivative is √(r!) times its r-th Hermite coefficient."""
    coefficients = hermite_coefficients(f, x.norm(dim=1), _TERMS + 4)[0]
    means = [math.sqrt(math.factorial(r)) * row for r, row in enumerate(coefficients)]
    units = normalize(x, dim=1, eps=1e-300)
    cosines, total = units @ units.T, x.new_zeros(len(x), len(x))
    for p in range(5):
        series = sum(
            means[4 - p + k].outer(means[p + k]) * cosines**k / math.factorial(k)
            for k in range(_TERMS)
        )
        total += math.comb(4, p) * (units ** (4 - p) @ (units**p).T) * series
    return total
