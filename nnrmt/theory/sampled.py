"""Expected kernels, and how far a quantity of them can be trusted if they are a sampled mean.

A quantity such as λ_min is no linear function of the kernel, so on a mean over m networks it is
biased as well as noisy: that mean is much like the kernel of one network m times as wide. The
jackknife (Quenouille, 1956; Tukey, 1958) estimates both from the means that leave one part out.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nnrmt.theory import thresholds


class Expected(NamedTuple):
    """Expected kernels by name, in float64: of the rows, and between them and the test rows.

    Attributes:
        width: The one width that they hold for, or None if they hold for all.
        parts: Where they are a mean over drawn networks, its independent and equal shares.
        draws: The number of those networks.
        error: The largest relative standard error of such a mean, in Frobenius norm.
    """

    square: Mapping[str, Tensor]
    cross: Mapping[str, Tensor]
    width: int | None
    parts: Sequence["Expected"] = ()
    draws: int = 0
    error: float = 0.0

    @classmethod
    def mean_of(cls, parts: Sequence["Expected"]) -> "Expected":
        square, cross = (
            {name: sum((k[name] for k in others), first[name]) / len(parts) for name in first}
            for first, *others in zip(*(part[:2] for part in parts), strict=True)
        )
        return cls(square, cross, parts[0].width)

    def jackknife(self) -> list["Expected"]:
        """A sampled mean with each of its parts left out in turn."""
        return list(map(self.mean_of, itertools.combinations(self.parts, len(self.parts) - 1)))

    def to(self, device: torch.device) -> "Expected":
        square, cross = ({name: k.to(device) for name, k in each.items()} for each in self[:2])
        return self._replace(square=square, cross=cross, parts=[p.to(device) for p in self.parts])


def standard_error(replicas: ArrayLike) -> np.ndarray:
    """The standard error of a quantity, from its values on the jackknife's means."""
    values = np.asarray(replicas, dtype=float)
    return values.std(0) * math.sqrt(len(values) - 1)


def steady(value: ArrayLike, replicas: ArrayLike) -> np.ndarray:
    """A quantity of a sampled mean, with NaN wherever its bias and standard error are too large."""
    found, others = np.asarray(value, dtype=float), np.asarray(replicas, dtype=float)
    bias = (len(others) - 1) * (others.mean(0) - found)
    doubt = np.hypot(thresholds.SAMPLED_BIAS_WEIGHT * bias, standard_error(others))
    return np.where(doubt <= thresholds.SAMPLED_ERROR * np.abs(found), found, math.nan)


SAMPLED = "mean over initialisations"
UNSTEADY = (
    f"the mean over initialisations leaves it uncertain by over {thresholds.SAMPLED_ERROR:.0%}, so "
    "draw more of them, as by model.tolerance=0.01"
)
