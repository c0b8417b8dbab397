"""The spectrum of the CK of a deep network, layer by layer: the law of Fan and Wang (2020)."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from torch import Tensor

from nnrmt.activations import Activation, ActivationLike, as_activation, calculus_of
from nnrmt.errors import AccuracyWarning, InputError
from nnrmt.numerics.checks import whole
from nnrmt.numerics.gram import gram
from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.numerics.spectra import population_of
from nnrmt.numerics.tensors import Rows, as_rows
from nnrmt.theory.assumptions import is_normalised
from nnrmt.theory.kernels import expected_kernels
from nnrmt.theory.laws import DeformedMarchenkoPastur, Law
from nnrmt.theory.laws.distances import distance_between

MOST_ERROR = 0.04  # in Kolmogorov distance
_TERMS = 128  # of Mehler's series


def deep_ck_laws(activation: ActivationLike, x: Rows, widths: Sequence[int]) -> list[Law]:
    """Predicts the bulk of the CK's spectrum at each hidden layer of an `MLP`.

    On rows of norm 1 it is ν_l = MP(n/width_l) ⊠ (1 − b² + b² ν_{l−1}), from ν_0 = spec XXᵀ, which
    is the theorem of Fan and Wang (2020). On rows of another common norm, b² and 1 − b² become
    those of σ at that norm. The rows must be nearly orthogonal: each layer is checked against the
    exact expected kernel, and an `AccuracyWarning` says if its law is off by more than 0.04.

    Examples:
        >>> import torch, nnrmt
        >>> x = torch.randn(200, 200, generator=torch.Generator().manual_seed(0)) / 200**0.5
        >>> law = nnrmt.deep_ck_laws("tanh", x, [400, 400])[-1]
        >>> kernel = nnrmt.MLP(200, [400, 400], "tanh").ck(x)
        >>> nnrmt.ks_distance(torch.linalg.eigvalsh(kernel), law) < 0.03
        True
    """
    activation, x = as_activation(activation), as_rows(x).cpu().double()
    if not is_normalised(activation):
        raise InputError(
            f"activation={activation.name} is not normalised, which the laws at depth assume: "
            "use normalize=True."
        )
    if not x.any():
        raise InputError("x is all zeros: pass rows of norm about 1.")
    found = list(checked_laws(activation, x, [whole("widths", width) for width in widths]))
    errors = [error for _, error in found]
    if (worst := max(errors, default=0.0)) > MOST_ERROR:
        warnings.warn(
            f"the law of layer {errors.index(worst) + 1} is off by about {worst:.2f} in Kolmogorov "
            "distance, as its inputs are far from orthogonal or differ in norm: centre the rows "
            "and scale them to norm 1, or use the `kernels` study.",
            AccuracyWarning,
            stacklevel=2,
        )
    return [law for law, _ in found]


def checked_laws(
    activation: Activation, x: Tensor, widths: Sequence[int]
) -> Iterator[tuple[Law, float]]:
    """Each layer's law on float64 rows, with an estimate of its error in Kolmogorov distance."""
    n, spectrum = len(x), population_of(gram(x))
    law: Law | None = None
    for depth, tangent in enumerate(islice(_tangents(activation, spectrum.mean()), len(widths))):
        ratio, (slope, offset, *_) = n / widths[depth], tangent
        spectrum = offset + slope * spectrum  # the population, if the layers below were infinite
        population = law.affine(slope, offset) if law and slope > 1e-12 else spectrum
        exact = population_of(expected_kernels(activation, x, depth=depth + 1).phi)
        error = distance_between(*(DeformedMarchenkoPastur(p, ratio) for p in (spectrum, exact)))
        if depth:
            # The squares of the noise below add a variance, and a direction that all rows share
            # makes the neurons unequal. In simulations either moves a law by an eighth of itself.
            noise = 2 * n * (tangent.bend / widths[depth - 1]) ** 2
            error += (noise / (ratio * np.median(exact[exact > 0]) ** 2) + tangent.cosine) / 8
        law = DeformedMarchenkoPastur(population, ratio)
        yield law, min(float(error), 1.0)


class _Tangent(NamedTuple):
    """A layer takes the kernel K to slope·K + offset·I, and a matrix of rank one.

    `cosine` is that between any two of its inputs, and `bend` multiplies the square of a change.
    """

    slope: float
    offset: float
    cosine: float
    bend: float


def _tangents(activation: Activation, square: float) -> Iterator[_Tangent]:
    """Layer after layer, from orthogonal rows of this squared norm."""
    cosine = 0.0
    while True:
        norm = math.sqrt(square)
        f = calculus_of(activation).piecewise(norm)
        coefficients, squares = hermite_coefficients(f, f.breaks.new_tensor([norm]), _TERMS)
        series, total = Polynomial(coefficients[:, 0].square().numpy()), float(squares)
        value, slope, curvature = (float(series.deriv(k)(cosine)) for k in range(3))
        offset = total - value - slope * (1 - cosine)
        yield _Tangent(slope / square, offset * (offset > 1e-12 * total), cosine, curvature / 2)
        square, cosine = total, value / total
