"""Kolmogorov distances: from a spectrum to a law, and between two laws."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from nnrmt.errors import InputError
from nnrmt.numerics.checks import non_negative
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.numerics.tensors import as_real
from nnrmt.theory.laws.law import Law


def ks_distance(eigenvalues: ArrayLike, law: Law, resolution: float = 0.0) -> float:
    """The Kolmogorov distance between the empirical law of `eigenvalues` and `law`.

    An eigenvalue counts as on an atom if it is within rounding of it, or within `resolution`.
    So does whatever mass the law has that near to the atom.

    Examples:
        >>> import torch, nnrmt
        >>> x = torch.randn(200, 400, generator=torch.Generator().manual_seed(0)) / 400**0.5
        >>> nnrmt.ks_distance(torch.linalg.eigvalsh(x @ x.T), nnrmt.MarchenkoPastur(0.5)) < 0.03
        True
    """
    given = as_real(eigenvalues, "eigenvalues").cpu()
    if not given.numel():
        raise InputError("eigenvalues=[] is not allowed: give at least one.")
    values = np.sort(given.double().numpy().ravel())
    rounding = rounding_floor(np.abs(values).max(), len(values), torch.finfo(given.dtype).eps)
    blur = max(non_negative("resolution", resolution), rounding)
    upper = law.cdf(values)
    lower = upper.copy()
    for location, _ in law.atoms:
        near = np.abs(values - location) <= blur
        values[near] = location
        window = np.nextafter(location - blur, -np.inf), location + blur
        lower[near], upper[near] = law.cdf(window)
    at_most = np.searchsorted(values, values, side="right") / len(values)
    below = np.searchsorted(values, values, side="left") / len(values)
    return float(max(np.abs(at_most - upper).max(), np.abs(below - lower).max()))


def distance_between(law: Law, other: Law) -> float:
    return float(distances_when_shifted(law, other, np.zeros(1))[0])


def distances_when_shifted(law: Law, other: Law, shifts: np.ndarray) -> np.ndarray:
    """From `law`, moved by each shift, to `other`."""
    t = np.concatenate([np.linspace(*each.extremes(), 101) for each in (law, other)])
    t = np.unique(np.r_[t, t / 16, t / 256])  # the bulk is near 0 if there are far outliers
    own, others = law.cdf(t), other.cdf(t)
    return np.array([np.abs(np.interp(t - shift, t, own) - others).max() for shift in shifts])
