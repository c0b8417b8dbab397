"""The spectrum of the CK of a deep network, layer by layer: the law of Fan and Wang (2020).

On nearly orthogonal rows, a layer with a centred activation maps its inputs' kernel K to about
slope·K + offset·I, and its finite width then deforms that spectrum as a sample covariance's is.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from nnrmt.activations import ActivationLike, as_activation
from nnrmt.errors import AccuracyWarning, InputError
from nnrmt.numerics.checks import whole
from nnrmt.numerics.products import gram
from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.numerics.spectra import population_of
from nnrmt.numerics.tensors import Rows, as_rows
from nnrmt.theory import thresholds
from nnrmt.theory.chain import Chain
from nnrmt.theory.laws import DeformedMarchenkoPastur, Law
from nnrmt.theory.laws.law import distance_between
from nnrmt.theory.limits import Limit
from nnrmt.theory.wang_zhu import is_centred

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
    if not is_centred(activation) or abs(activation.second_moment - 1) > 1e-6:
        raise InputError(
            f"activation={activation.name} is not normalised, which the laws at depth assume: "
            "use normalize=True."
        )
    if not x.any():
        raise InputError("x is all zeros: pass rows of norm about 1.")
    chain = Chain.mlp(x.shape[1], [whole("widths", width) for width in widths], activation)

    def expected(depth: int) -> np.ndarray:
        below = replace(chain, hidden=chain.hidden[:depth])
        return population_of(Limit.of_chain(below, x, kernels=["ck"]).square()["ck"])

    found = list(layer_laws(chain, population_of(gram(x)) / x.shape[1], expected))
    errors = [error for _, error in found]
    if (worst := max(errors, default=0.0)) > thresholds.DEEP_LAW_ERROR:
        warnings.warn(
            f"the law of layer {errors.index(worst) + 1} is off by about {worst:.2f} in Kolmogorov "
            "distance, as its inputs are far from orthogonal or differ in norm: centre the rows "
            "and scale them to norm 1, or use the `kernels` study.",
            AccuracyWarning,
            stacklevel=2,
        )
    return [law for law, _ in found]


def layer_laws(
    chain: Chain, spectrum: np.ndarray, expected: Callable[[int], np.ndarray]
) -> Iterator[tuple[Law, float]]:
    """Each hidden layer's law, with an estimate of its error in Kolmogorov distance.

    Args:
        spectrum: The eigenvalues of XXᵀ/dim.
        expected: Gives those of the exact expected CK of a layer, counted from 1. The law is
            checked against them.
    """
    n, widths = len(spectrum), [dense.width for dense in chain.hidden]
    law: Law | None = None
    for index, step in enumerate(_linearisations(chain, spectrum.mean())):
        ratio, exact = n / widths[index], expected(index + 1)
        spectrum = step.offset + step.slope * spectrum  # as if the layers below were infinite
        population = law.affine(step.slope, step.offset) if law and step.slope > 1e-12 else spectrum
        error = distance_between(*(DeformedMarchenkoPastur(p, ratio) for p in (spectrum, exact)))
        if index:
            # The squares of the noise below add a variance, and a direction that all rows share
            # makes the neurons unequal. In simulations either moves a law by an eighth of itself.
            noise = 2 * n * (step.curvature / widths[index - 1]) ** 2
            error += (noise / (ratio * np.median(exact[exact > 0]) ** 2) + step.cosine) / 8
        law = DeformedMarchenkoPastur(population, ratio)
        yield law, min(float(error), 1.0)


class _Linearisation(NamedTuple):
    """A layer takes its inputs' kernel K to slope·K + offset·I, and a matrix of rank one.

    Attributes:
        cosine: The cosine between any two of the layer's inputs.
        curvature: The coefficient of the square of a change in that cosine, which is left out.
    """

    slope: float
    offset: float
    cosine: float
    curvature: float


def _linearisations(chain: Chain, square: float) -> Iterator[_Linearisation]:
    """Each layer's, by Mehler's series, from orthogonal rows whose kernel has this diagonal."""
    cosine = 0.0
    for dense in chain.hidden:
        norm = math.sqrt(dense.gain * square)
        f = dense.sigma.piecewise(norm)
        coefficients, squares = hermite_coefficients(f, f.breaks.new_tensor([norm]), _TERMS)
        series, total = Polynomial(coefficients[:, 0].square().numpy()), float(squares)
        value, slope, second = (float(series.deriv(k)(cosine)) for k in range(3))
        offset = total - value - slope * (1 - cosine)
        yield _Linearisation(slope / square, offset * (offset > 1e-12 * total), cosine, second / 2)
        square, cosine = total, value / total
