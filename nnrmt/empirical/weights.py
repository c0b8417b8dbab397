"""The spectra of weight matrices: a Marchenko–Pastur bulk, its outliers, and a power-law tail.

A p × q matrix of independent, centred entries of variance σ² has its largest squared singular value
at the edge σ²(√p + √q)², give or take σ²(√p + √q)(1/√p + 1/√q)^⅓ (Johnstone, 2001). Training lifts
values out of that bulk, and often spreads them as a power law (Martin and Mahoney, 2021).
"""

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.products import gram
from nnrmt.numerics.samples import is_finite
from nnrmt.numerics.spectra import eigenvalues, rounding_floor
from nnrmt.numerics.tensors import as_float64, float64_device
from nnrmt.tracing.inputs import Selection, check_model, chosen

if TYPE_CHECKING:
    import pandas as pd

_TRACY_WIDOM_MEAN, _TRACY_WIDOM_99 = -1.2065, 2.0234  # of the law for real matrices
_MEDIAN_99 = 8.0  # the 99% point of the fitted variance's relative error, times √(pq)
_FITTED, _TESTED = 10, 50  # the fewest values in a tail that is fitted, and in one that is tested
_LEVEL = 0.05


def weight_spectra(model: nn.Module, parameters: Selection = None) -> "pd.DataFrame":
    """How far each weight matrix is from a random one. It needs no data.

    The spectrum of a matrix W is that of WWᵀ: its squared singular values. A convolution has a row
    for each output channel. Under pruning or a parametrization, W is the stored parameter.

    Args:
        parameters: Names of parameters or modules, patterns such as "*.query.*", or the tensors.
            By default all that have two axes or more, whether they train or not.

    Returns:
        A row for each parameter, by its name, with these columns.

        - `rows`, `cols`: its shape as a matrix.
        - `lambda_max`, and `stable_rank`, which is ‖W‖²_F/λ_max.
        - `bulk_std`: the σ of the Marchenko–Pastur law that has the bulk's median.
        - `edge`, `outliers`: that law's right end, and how many values pass it at the 1% level.
        - `ks_distance`: from the other values to that law, which is large if they are no such bulk.
        - `tail_exponent`, `tail_error`: α in a density λ^−α, and its standard error.
        - `tail_size`: how many of the largest values that fit takes.
        - `tail_p_value`, `is_power_law`: Anderson and Darling's test of a power law, on at least 50
            values, and whether it passes at 5%. Without that, α describes nothing.

    Raises:
        InputError: If no matrix is chosen, or one is not finite.

    Examples:
        >>> import torch, nnrmt
        >>> layer = torch.nn.Linear(200, 100)
        >>> layer.weight.data += 1  # a spike of rank 1
        >>> row = nnrmt.weight_spectra(layer).loc["weight"]
        >>> bool(row.outliers >= 1), round(float(row.stable_rank), 1), bool(row.is_power_law)
        (True, 1.0, False)
    """
    import pandas as pd  # which the monitor has no need of

    check_model(model)
    names = matrices(model, "*" if parameters is None else parameters)
    table = [WeightSpectrum.of(model, name).summary() for name in names]
    return pd.DataFrame(table, index=pd.Index(names, name="parameter"))


def matrices(model: nn.Module, parameters: Selection) -> list[str]:
    """The names of those chosen parameters that have two axes or more."""
    names = chosen(model, parameters)
    if not (found := [name for name in names if model.get_parameter(name).ndim > 1]):
        raise InputError(f"The choice holds no matrix, only {', '.join(names)}: name some.")
    return found


class WeightSpectrum(NamedTuple):
    """The squared singular values of a matrix in ascending order, and its entries' variance."""

    values: np.ndarray
    rows: int
    columns: int
    variance: float

    @classmethod
    def of(cls, model: nn.Module, name: str) -> "WeightSpectrum":
        def finite(matrix: Tensor) -> Tensor:
            if not is_finite(matrix):
                raise InputError(f"{name!r} holds NaN or overflows: training has diverged.")
            return matrix

        weight = model.get_parameter(name).detach().flatten(1)
        (rows, columns), device = weight.shape, float64_device(weight.device)
        size = 8 * (weight.numel() + 3 * min(rows, columns) ** 2)
        require_memory(size, f"The spectrum of {name!r}", device, "leave that parameter out")
        matrix = finite(as_float64(weight))
        values = eigenvalues(finite(gram(matrix if rows <= columns else matrix.T)))
        return cls(values, rows, columns, float(matrix.var(correction=0)))

    def edge(self, variance: float) -> float:
        """The right end of the Marchenko–Pastur law of entries with this variance."""
        return variance * (math.sqrt(self.rows) + math.sqrt(self.columns)) ** 2

    def outliers(self, variance: float, error: float = 0.0) -> int:
        """How many values pass the 99% point of the largest, if the variance errs by that share."""
        p, q = math.sqrt(self.rows), math.sqrt(self.columns)
        spread = (1 / p + 1 / q) ** (1 / 3) / (p + q)
        margin = math.hypot((_TRACY_WIDOM_99 - _TRACY_WIDOM_MEAN) * spread, error)
        bound = self.edge(variance) * (1 + _TRACY_WIDOM_MEAN * spread + margin)
        return int((self.values > bound + self._floor).sum())

    def summary(self) -> dict[str, float]:
        """A row of `weight_spectra`.

        The law is fitted by its median (Gavish and Donoho, 2014), and again without the k outliers
        of that fit, which leave a bulk of k fewer rows and columns.
        """
        values, count = np.where(self.values > self._floor, self.values, 0), 0
        for _ in range(2):
            bulk = values[: len(values) - count]
            places, law = _marchenko_pastur(self.rows - count, self.columns - count)
            variance = float(np.median(bulk) / np.interp(0.5, law, places))
            count = self.outliers(variance, _MEDIAN_99 / math.sqrt(self.rows * self.columns))
        largest = float(values[-1])
        return {
            "rows": self.rows,
            "cols": self.columns,
            "lambda_max": largest,
            "stable_rank": float(values.sum()) / (largest or math.nan),
            "bulk_std": math.sqrt(variance),
            "edge": self.edge(variance),
            "outliers": count,
            "ks_distance": _distance(np.interp(bulk / (variance or math.nan), places, law)),
            **power_law(values[values > 0]),
        }

    @property
    def _floor(self) -> float:
        return rounding_floor(self.values[-1], len(self.values))


def power_law(values: np.ndarray) -> dict[str, float]:
    """The power law that fits the top of ascending values (Clauset, Shalizi and Newman, 2009).

    Above the start of such a tail, the logarithms are exponential with rate α − 1. The start is the
    one that gives the least Kolmogorov distance.
    """
    logs = np.log(values)

    def excess(size: int) -> np.ndarray:
        return logs[-size:] - logs[-size]

    sizes = [size for size in range(_FITTED, len(logs) + 1) if logs[-size] < logs[-1]]
    size, rate, p_value = 0, math.nan, math.nan
    if sizes:
        size = min(sizes, key=lambda m: _distance(-np.expm1(-excess(m) / excess(m).mean())))
        rate = float(1 / excess(size).mean())
    if sizes and len(logs) >= _TESTED:
        statistic = _anderson_darling(excess(max(size, _TESTED))[1:])
        p_value = float((_under_a_power_law() >= statistic).mean())
    return {
        "tail_exponent": 1 + rate,
        "tail_error": rate / math.sqrt(size or 1),
        "tail_size": size,
        "tail_p_value": p_value,
        "is_power_law": p_value >= _LEVEL,
    }


def _marchenko_pastur(p: int, q: int) -> tuple[np.ndarray, np.ndarray]:
    """Places and the distribution function there, for the min(p, q) values at variance 1."""
    angles = np.linspace(0, np.pi, 4097)
    places, middles = p + q - 2 * math.sqrt(p * q) * np.cos(angles), angles[1:] - angles[1] / 2
    masses = np.sin(middles) ** 2 / (places[1:] + places[:-1])
    return places, np.r_[0, masses.cumsum() / masses.sum()]


def _distance(levels: np.ndarray) -> float:
    """The Kolmogorov distance of ascending values from a law, which gives them these levels."""
    middles = (np.arange(len(levels)) + 0.5) / len(levels)
    return float(np.abs(levels - middles).max() + 0.5 / len(levels))


def _anderson_darling(excess: np.ndarray) -> np.ndarray:
    """The statistic A² of ascending values, against the exponential law of their mean."""
    m, z = excess.shape[-1], excess / excess.mean(-1, keepdims=True)
    with np.errstate(divide="ignore"):  # a tie at the start is infinitely unlikely
        terms = np.log(-np.expm1(-z)) - z[..., ::-1]
    return -m - (np.arange(1, 2 * m, 2) * terms).mean(-1)


@functools.cache
def _under_a_power_law() -> np.ndarray:
    """Draws of A² for exponential values. From 50 values up, their count hardly matters."""
    return _anderson_darling(np.sort(np.random.default_rng(0).exponential(size=(4000, 100))))
