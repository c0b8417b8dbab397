"""The spectrum of the CK of a deep network, layer by layer."""

from collections.abc import Sequence

import numpy as np

from nnrmt.activations import ActivationLike, as_activation
from nnrmt.errors import InputError
from nnrmt.numerics.checks import whole
from nnrmt.numerics.gram import gram
from nnrmt.numerics.spectra import population_of
from nnrmt.numerics.tensors import Rows, as_rows
from nnrmt.theory.approximations import hermite_polynomial
from nnrmt.theory.assumptions import is_normalised
from nnrmt.theory.laws import DeformedMarchenkoPastur, Law


def deep_ck_laws(activation: ActivationLike, x: Rows, widths: Sequence[int]) -> list[Law]:
    """ν_l = MP(n/width_l) ⊠ (1 − b² + b² ν_{l−1}) from ν_0 = spec XXᵀ, for each layer of an `MLP`.

    The rows of x must be nearly orthonormal. The laws describe the bulk, and not its outliers.
    """
    activation, x = as_activation(activation), as_rows(x)
    if not is_normalised(activation):
        raise InputError(
            f"activation={activation.name} is not normalised, which the laws at depth assume: "
            "use normalize=True."
        )
    slope, offset = hermite_polynomial(activation, "ck").linearised()
    population: Law | np.ndarray = offset + slope * population_of(gram(x.double()))
    laws: list[Law] = []
    for width in widths:
        laws.append(DeformedMarchenkoPastur(population, len(x) / whole("widths", width)))
        population = laws[-1].affine(slope, offset) if slope > 1e-12 else np.array([offset])
    return laws
