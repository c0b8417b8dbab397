"""How far first-layer parameters that are not Gaussian move the expected kernels."""

import math

from torch import Tensor

from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.theory.chain import Dense

# Of the terms of Mehler's series. At a kink they alternate without decay, so the last is halved.
_SHARES = (*[1.0] * 7, 0.5)


def weight_shift(dense: Dense, x: Tensor, derivative: bool = False) -> Tensor:
    """Roughly the true E σ(u)σ(u)ᵀ less the Gaussian one, or the same of σ′, on the rows x.

    It is the first term of Edgeworth's expansion. For u = Xw with weights of variance 1, that is
    (Kurt − 3)/24 · Σ_k E (x_ik ∂_i + x_jk ∂_j)⁴ σ(u_i)σ(u_j). The bias is one more input.
    """
    x = x * math.sqrt(dense.gain / x.shape[1])
    stds = (x.square().sum(1) + dense.bias).sqrt()
    f = dense.sigma.piecewise(float(stds.max()), derivative=derivative)
    # On unit rows, E of f's r-th derivative is √(r!) times its r-th Hermite coefficient.
    coefficients = hermite_coefficients(f, stds, len(_SHARES) + 4)[0]
    means = [math.sqrt(math.factorial(r)) * row for r, row in enumerate(coefficients)]
    scales = 1 / stds.clamp_min(1e-50)
    units = x * scales[:, None]
    cosines = units @ units.T + dense.bias * scales.outer(scales)
    total = x.new_zeros(len(x), len(x))
    for p in range(5):
        series = sum(
            (means[4 - p + k] * share / math.factorial(k)).outer(means[p + k]) * cosines**k
            for k, share in enumerate(_SHARES)
        )
        cumulants = (dense.kurtosis - 3) * units ** (4 - p) @ (units**p).T
        cumulants += dense.bias_cumulant * (scales ** (4 - p)).outer(scales**p)
        total += math.comb(4, p) * cumulants * series
    return total / 24
