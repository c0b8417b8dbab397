"""The law of a parameter's entries, and the evidence that it is not a fresh, independent draw.

Every fresh draw must pass these tests, however small it is, so each allows six standard deviations
or has a false-alarm rate near 1e-9. None has any power on weights that have hardly moved from their
initial values, but there the rules nearly hold.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.seeds import gaussian
from nnrmt.theory.limits.graph import NoRule

_DEVIATIONS = 6
_MOST_KURTOSIS = 20
_MOST_DIRECTIONS = 16
_LEAST_TO_TELL = 256


@dataclass(frozen=True)
class EntryLaw:
    """`excess` is the kurtosis less 3, or 0 where the tensor is too small to tell."""

    mean: float
    variance: float
    excess: float = 0.0


class PooledMoments:
    """It starts from the model that is read. Parameters go by their names."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._moments: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def add(self, draw: nn.Module) -> None:
        for model in [draw] if self._moments else [self._model, draw]:
            for name, parameter in model.named_parameters():
                squares = as_float64(parameter.detach()).square()
                self._moments[name].append((float(squares.mean()), float(squares.square_().mean())))

    def moments(self, name: str, law: EntryLaw) -> tuple[float, float]:
        """The variance and the kurtosis over the draws, of a tensor that has this law in the first.

        The tensor may be a multiple of the parameter. A single draw is Gaussian unless it shows
        otherwise.
        """
        draws = self._moments.get(name, [])
        second, fourth = (sum(pair[order] for pair in draws) for order in (0, 1))
        if not second:
            return law.variance, 3 + law.excess
        ratio = second / (len(draws) * draws[0][0]) if draws[0][0] else 1.0
        return law.variance * ratio, len(draws) * fourth / second**2


def constant_of(tensor: Tensor | float) -> float | None:
    """The value of every entry, if they are all equal."""
    if not isinstance(tensor, Tensor):
        return float(tensor)
    first = tensor.flatten()[0]
    return float(first.detach()) if (tensor == first).all() else None


def bias_law(bias: Tensor) -> EntryLaw:
    """A bias is centred, unless its mean is beyond doubt."""
    b = _finite(bias)
    mean = float(b.mean()) if _has_a_mean(b) else 0.0
    variance, kurtosis = _moments(b - mean)
    return EntryLaw(mean, variance, _excess(kurtosis, b.numel()))


def weight_law(weight: Tensor, inputs: Tensor | None = None) -> EntryLaw:
    """The law of a weight of shape (outputs, inputs, ...), which met these rows of `inputs`."""
    w = _finite(weight)
    variance, kurtosis = _moments(w)
    if not variance:
        return EntryLaw(0.0, 0.0)
    if _has_a_mean(w) or (w.numel() >= 20 and constant_of(w) is not None):
        raise NoRule(
            f"has weights of mean {w.mean():.3g} and standard deviation {w.std():.3g}, but the "
            "limit needs centred ones. Draw them with mean 0."
        )
    if kurtosis > _MOST_KURTOSIS or 2 * w.count_nonzero() <= w.numel():
        raise _not_fresh("a few entries carry most of their size, as in an identity matrix")
    matrix = w.flatten(1) / math.sqrt(variance)
    norm, (short, long) = _spectral_norm(matrix), sorted(matrix.shape)
    if norm > math.sqrt(short) + math.sqrt(long) + _DEVIATIONS:
        raise _not_fresh("their top singular value stands out")
    if _is_uneven(w.square() / variance, kurtosis):
        raise _not_fresh("their variance differs between rows, columns or taps")
    if inputs is not None and _is_aligned(matrix, as_float64(inputs.detach())):
        raise _not_fresh("they are aligned with their inputs")
    return EntryLaw(0.0, variance, _excess(kurtosis, w.numel()))


def looks_drawn(tensor: Tensor) -> bool:
    """Whether a matrix is large enough to tell, and has the spectrum of independent entries."""
    if tensor.ndim < 2 or tensor.numel() < _LEAST_TO_TELL or not tensor.is_floating_point():
        return False
    try:
        weight_law(tensor)
    except NoRule:
        return False
    matrix = _finite(tensor).flatten(1)
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    (short, long), (variance, kurtosis) = matrix.shape, _moments(matrix)
    # The second moment of the Marchenko–Pastur law, which one draw has to within about 2/long.
    second = (matrix @ matrix.T / (long * variance)).square().sum() / short
    return bool((second - 1 - (short + kurtosis - 2) / long).abs() < 2 * _DEVIATIONS / long)


def _finite(tensor: Tensor) -> Tensor:
    values = as_float64(tensor.detach())
    if not values.sum().isfinite():
        raise NoRule("holds NaN or infinite parameters. Initialise the model again.")
    return values


def _not_fresh(evidence: str) -> NoRule:
    return NoRule(
        f"has weights that look trained or structured: {evidence}. The limit is that of "
        "independent random weights, so pass the model as it was initialised, or use "
        "empirical_ck and empirical_ntk."
    )


def _moments(values: Tensor) -> tuple[float, float]:
    """The mean square and the kurtosis."""
    squares = values.square().flatten()
    variance = float(squares.mean())
    return variance, float(squares.div_(variance).square_().mean()) if variance else 3.0


def _has_a_mean(values: Tensor) -> bool:
    return bool(values.sum().abs() > _DEVIATIONS * values.norm())


def _excess(kurtosis: float, count: int) -> float:
    # Of a Gaussian sample, 3/kurtosis is near to Gaussian sooner than the kurtosis itself is.
    return kurtosis - 3 if abs(1 - 3 / kurtosis) * math.sqrt(3 * count / 8) > 3.5 else 0.0


def _chi_square_bound(freedom: int) -> float:
    """A χ² variable exceeds this with probability under 2e-8 (Laurent and Massart, 2000)."""
    return freedom + _DEVIATIONS * math.sqrt(2 * freedom) + _DEVIATIONS**2


def _spectral_norm(matrix: Tensor) -> float:
    """A lower bound, which an outlier reaches in a few steps of the power method."""
    vector = gaussian((matrix.shape[1],), 0, "power method").to(matrix.device)
    for _ in range(8):
        vector = (matrix @ (vector / vector.norm())) @ matrix
    return math.sqrt(vector.norm())


def _is_uneven(squares: Tensor, kurtosis: float) -> bool:
    for axis, count in enumerate(squares.shape):
        means = squares.mean([other for other in range(squares.ndim) if other != axis])
        spread, noise = float((means - 1).square().mean()), (kurtosis - 1) / squares.numel()
        if spread > 0.01 + 2 * noise * _chi_square_bound(count):
            return True
    return False


def _is_aligned(matrix: Tensor, inputs: Tensor) -> bool:
    """Fresh weights have no more of their size in the span of a few inputs than anywhere else."""
    count = min(len(inputs), _MOST_DIRECTIONS, matrix.shape[1] // 4)
    basis = torch.linalg.qr(inputs[:: len(inputs) // max(count, 1)][:count].T).Q
    return float((matrix @ basis).square().sum()) > _chi_square_bound(count * len(matrix))
