"""The law of a parameter's entries, and the evidence that it is not a fresh, independent draw.

Every fresh draw must pass these tests, however small it is, so each allows six standard deviations
or has a false-alarm rate near 1e-9. None has any power on weights that have hardly moved from their
initial values, but there the rules nearly hold.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from nnrmt.numerics.randomness import Entries, gaussian
from nnrmt.numerics.spectra import power_iteration
from nnrmt.numerics.tensors import as_float64
from nnrmt.theory.entries import UNIFORM
from nnrmt.theory.limits.graph import NoRule

_DEVIATIONS = 6
_FALSE_ALARMS = 1e-9  # the rate of a test whose null distribution is known
_MOST_KURTOSIS = 20
_MOST_DIRECTIONS = 16  # principal components of a layer's inputs
_LEAST_TO_COMPARE = 16  # entries of a bias, or that two tensors have in common
_LEAST_TO_TELL = 256  # entries of a buffer that may be a random matrix
_CORNER = 64  # the rows and columns by which two tensors are compared
_ROUNDING = 1 + 2**-7  # by which bfloat16 may carry a uniform number past its bound


@dataclass(frozen=True)
class EntryLaw:
    """The law of a tensor's entries. `excess` is the kurtosis less 3, or 0 unless that is clear."""

    mean: float
    variance: float
    excess: float = 0.0


class PooledMoments:
    """The second and fourth moments of each parameter, over several initialisations of a model.

    `laws` are those of any parameters that are known exactly, by name.
    """

    def __init__(self, model: nn.Module, laws: Mapping[str, Entries] | None = None) -> None:
        self._model, self.draws = model, 1
        self._known: dict[str, tuple[float, float]] = {}  # the variance over this draw's, and κ
        for name, law in (laws or {}).items():
            values = as_float64(model.get_parameter(name).detach()).flatten()
            self._known[name] = law.variance * len(values) / float(values @ values), law.kurtosis
        self._sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
        self._moments: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def add(self, draw: nn.Module) -> None:
        self.draws += 1
        for model in [draw] if self._moments else [self._model, draw]:
            for name, parameter in model.named_parameters():
                squares = as_float64(parameter.detach()).square()
                self._moments[name].append((float(squares.mean()), float(squares.square_().mean())))

    def moments(self, name: str, law: EntryLaw) -> tuple[float, float]:
        """The variance and the kurtosis over the draws, of a tensor that has this law in the first.

        The tensor may be a multiple of the parameter. It counts as Gaussian unless the draws show
        otherwise.
        """
        if name in self._known:
            ratio, kurtosis = self._known[name]
            # Rounded, so that a first layer is the same to the last bit at all widths.
            return float(f"{law.variance * ratio:.13g}"), kurtosis
        draws = self._moments.get(name, [])
        second, fourth = (sum(pair[order] for pair in draws) for order in (0, 1))
        if not second:
            return law.variance, 3 + law.excess
        kurtosis = len(draws) * fourth / second**2
        ratio = second / (len(draws) * draws[0][0]) if draws[0][0] else 1.0
        count = len(draws) * self._sizes[name]
        return law.variance * ratio, 3 + _excess(kurtosis, count, 3 + law.excess == UNIFORM)


def constant_of(tensor: Tensor | float) -> float | None:
    """The value of every entry, if they are all equal."""
    if not isinstance(tensor, Tensor):
        return float(tensor)
    tensor = tensor.to_dense()
    first = tensor.flatten()[0]
    return float(first.detach()) if (tensor == first).all() else None


def bias_law(bias: Tensor, pre_activations: Tensor, fan_in: int | None = None) -> EntryLaw:
    """The law of a bias, (features,), that was added to these rows. Only a clear mean counts."""
    b = _finite(bias)
    mean = float(b.mean()) if _has_a_mean(b) else 0.0
    variance, kurtosis = _moments(b - mean)
    if len(b) >= _LEAST_TO_COMPARE:
        rows = _some_rows(pre_activations)
        if _is_aligned((b - b.mean())[None], rows - rows.mean(1, keepdim=True)):
            raise NoRule(
                "has a bias that depends on the values to which it is added, as one does that was "
                "trained or set from the data. The limit is that of an independent bias: pass the "
                "model as it was drawn."
            )
    return EntryLaw(
        mean, variance, _excess(kurtosis, len(b), bool(fan_in and _is_default(b, fan_in)))
    )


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
    if 2 * w.count_nonzero() <= w.numel():
        raise _not_fresh("half of them or more are 0, as after pruning")
    if kurtosis > _MOST_KURTOSIS:
        raise _not_fresh("a few entries carry most of their size, as in an identity matrix")
    matrix = w.flatten(1) / math.sqrt(variance)
    norm, (short, long) = _spectral_norm(matrix), sorted(matrix.shape)
    if norm > math.sqrt(short) + math.sqrt(long) + _DEVIATIONS:
        raise _not_fresh("their top singular value stands out")
    if _is_uneven(w.square() / variance, kurtosis):
        raise _not_fresh("their variance differs between rows, columns or taps")
    if inputs is not None and _is_aligned(matrix, _some_rows(inputs), kurtosis):
        raise _not_fresh("they depend on their inputs")
    if _has_left_the_default(w.flatten(1), variance):
        raise _not_fresh("they have spread past the bounds of PyTorch's default uniform law")
    if _has_repeated_rows(matrix):
        raise NoRule(
            "has neurons that are copies of each other, up to sign, as in a symmetric "
            "initialisation. The limit is that of independent neurons: draw each one afresh."
        )
    return EntryLaw(0.0, variance, _excess(kurtosis, w.numel(), _is_default(w, w[0].numel())))


def looks_drawn(tensor: Tensor) -> bool:
    """Whether a matrix is large enough to tell, and has the spectrum of independent entries."""
    is_dense = tensor.layout is torch.strided and tensor.is_floating_point()
    if not is_dense or tensor.ndim < 2 or tensor.numel() < _LEAST_TO_TELL:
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


def fits_the_default(tensor: Tensor, fan_in: int) -> bool:
    """Whether the entries may be uniform on ±1/√fan-in, as PyTorch draws weights and biases."""
    sizes, count = _finite(tensor).abs() * math.sqrt(fan_in), tensor.numel()
    is_bounded = _FALSE_ALARMS ** (1 / count) / _ROUNDING < sizes.max() <= _ROUNDING
    return bool(is_bounded and abs(3 * sizes.square().mean() - 1) < _DEVIATIONS / math.sqrt(count))


def correlated_pair(tensors: Sequence[Tensor]) -> tuple[int, int] | None:
    """The places of the first two tensors of which one is a copy of the other, if there are any.

    A copy may be negated, scaled, transposed, cut or perturbed, so the test is on the correlation r
    of the m entries that their upper left corners share. For independent tensors, so large a
    correlation has a probability of about (1 − r²)^(m/2 − 1).
    """
    if len(tensors) < 2:
        return None
    values = torch.zeros(len(tensors), _CORNER, _CORNER, dtype=torch.float32, device="cpu")
    present = torch.zeros_like(values)
    for index, tensor in enumerate(tensors):
        corner = torch.atleast_2d(tensor.detach().squeeze()).flatten(1)[:_CORNER, :_CORNER]
        place = index, slice(corner.shape[0]), slice(corner.shape[1])
        centred = (corner - corner.mean()).cpu()
        values[place], present[place] = centred / centred.abs().max(), 1
    sizes, surprises = present.sum((1, 2)), []
    for others, mask in [(values, present), (values.mT, present.mT)]:
        sums = [(present, mask), (values.square(), mask), (values, others)]
        shared, norms, products = (a.flatten(1) @ b.flatten(1).T for a, b in sums)
        squares = (products.square() / (norms * norms.T)).nan_to_num(0)
        # A common first row, which equal seeds give layers of unequal shapes, changes no limit.
        matters = (shared >= _LEAST_TO_COMPARE) & (4 * shared >= sizes.maximum(sizes[:, None]))
        surprises.append(-(shared / 2 - 1) * (1 - squares).clamp_min(1e-6).log() * matters)
    is_copy = torch.maximum(*surprises) > math.log(len(tensors) ** 2 / _FALSE_ALARMS)
    pairs = is_copy.tril(-1).nonzero().tolist()
    return (pairs[0][1], pairs[0][0]) if pairs else None


def _finite(tensor: Tensor) -> Tensor:
    values = as_float64(tensor.detach())
    if not values.sum().isfinite():
        raise NoRule("holds NaN or infinite parameters. Initialise the model again.")
    return values


def _not_fresh(evidence: str) -> NoRule:
    return NoRule(
        f"has weights that look trained or structured: {evidence}. The limit is that of "
        "independent random weights, so pass the model as it was initialised. For a trained "
        "model's own kernels, use empirical_ck and empirical_ntk."
    )


def _moments(values: Tensor) -> tuple[float, float]:
    """The mean square and the kurtosis."""
    squares = values.square().flatten()
    variance = float(squares.mean())
    return variance, float(squares.div_(variance).square_().mean()) if variance else 3.0


def _has_a_mean(values: Tensor) -> bool:
    """Whether the sum of the entries is too large for a law that is symmetric about 0."""
    return bool(values.sum().abs() > _DEVIATIONS * values.norm())


def _is_default(values: Tensor, fan_in: int) -> bool:
    """Whether PyTorch's default law fits the entries, and better than any Gaussian law does."""
    is_likelier = 2 * math.pi * math.e * fan_in * float(values.square().mean()) > 4
    return values.numel() >= _LEAST_TO_COMPARE and is_likelier and fits_the_default(values, fan_in)


def _excess(kurtosis: float, count: int, seems_uniform: bool) -> float:
    """The excess kurtosis of a sample's law: that of a Gaussian or a uniform law, if one fits."""
    # Of a Gaussian sample, 3/kurtosis is near to Gaussian sooner than the kurtosis itself is.
    is_clear = abs(1 - 3 / kurtosis) * math.sqrt(3 * count / 8) > 3.5
    if (is_clear or seems_uniform) and abs(kurtosis - UNIFORM) * math.sqrt(count) < _DEVIATIONS:
        return UNIFORM - 3
    return kurtosis - 3 if is_clear else 0.0


def _chi_square_bound(freedom: int) -> float:
    """A χ² variable exceeds this with probability under 2e-8 (Laurent and Massart, 2000)."""
    return freedom + _DEVIATIONS * math.sqrt(2 * freedom) + _DEVIATIONS**2


def _spectral_norm(matrix: Tensor) -> float:
    """A lower bound on the top singular value, which an outlier reaches in a few power steps."""
    start = gaussian((matrix.shape[1],), 0, "power method").to(matrix.device)
    return math.sqrt(power_iteration(lambda v: (matrix @ v) @ matrix, start, 8).norm())


def _is_uneven(squares: Tensor, kurtosis: float) -> bool:
    """Whether the mean square differs between rows, columns or taps by more than chance allows."""
    for axis, count in enumerate(squares.shape):
        means = squares.mean([other for other in range(squares.ndim) if other != axis])
        spread, noise = float((means - 1).square().mean()), (kurtosis - 1) / squares.numel()
        if spread > 0.01 + 2 * noise * _chi_square_bound(count):
            return True
    return False


def _some_rows(rows: Tensor) -> Tensor:
    """Enough of the rows, evenly spaced, to find their leading principal components."""
    return as_float64(rows.detach()[:: max(len(rows) // (2 * _MOST_DIRECTIONS), 1)])


def _is_aligned(matrix: Tensor, inputs: Tensor, kurtosis: float = 3.0) -> bool:
    """Whether too much or too little of the matrix lies in the top k components of the inputs.

    For m × F Gaussian weights that are independent of the inputs, that share of the squared norm is
    Beta(mk/2, m(F − k)/2). It is tried for every k up to F/2.
    """
    (rows, features), gram = matrix.shape, inputs @ inputs.T
    if not gram.isfinite().all():
        return False  # the overflow is refused where the kernels are computed
    values, vectors = (part.flip(-1) for part in torch.linalg.eigh(gram))
    count = min(int((values > 1e-10 * values[0]).sum()), _MOST_DIRECTIONS, features // 2)
    basis = inputs.T @ (vectors[:, :count] / values[:count].sqrt())
    parts = (matrix @ basis).square().sum(0) / torch.linalg.vector_norm(matrix) ** 2
    shares, k = parts.cumsum(0).clamp_max(1).cpu().numpy(), np.arange(1, count + 1)
    # Heavy tails let the squared norm of a column scatter more than a χ² does.
    half = max(rows / max(kurtosis - 1, 2), 1 / 2)
    above = special.betaincc(half * k, half * (features - k), shares)
    below = special.betainc(half * k, half * (features - k), shares)[rows * k >= _LEAST_TO_COMPARE]
    return bool((above < _FALSE_ALARMS).any() or (below < _FALSE_ALARMS).any())


def _has_left_the_default(matrix: Tensor, variance: float) -> bool:
    """Whether the weights are PyTorch's default draw plus a small step, as training leaves them.

    The default law is uniform on ±1/√fan-in, and a step blurs its edges. The likelihood of such a
    blurred law is held against that of the best truncated Gaussian, a family that runs from the
    uniform laws to the Gaussians. A default draw lies within its bounds and is not tested. Other
    fresh draws of about its variance have a logarithm of that ratio below 0, all but very rarely.
    """
    fan_in, some = matrix.shape[1], matrix.flatten()[: 2**14].cpu()
    sizes = some.abs().numpy() * math.sqrt(fan_in)
    if not 0.7 < 3 * fan_in * variance < 2 or sizes.max() < 1 + 1e-6:
        return False
    steps = 0.5 ** np.arange(1, 12)[:, None]
    densities = special.ndtr((1 - sizes) / steps) - special.ndtr((-1 - sizes) / steps)
    blurred = special.logsumexp(np.log(densities + 1e-300).sum(1), b=1 / len(steps))

    # A Gaussian that is cut at the largest entry, which is `cuts` standard deviations out.
    cuts, spread = np.linspace(1e-3, 8, 2000), np.mean((sizes / sizes.max()) ** 2)
    masses = sizes.max() * math.sqrt(math.pi / 2) * special.erf(cuts / math.sqrt(2)) / cuts
    truncated = len(sizes) * np.max(-(cuts**2) * spread / 2 - np.log(masses))
    # Half precision moves the largest entry, and with it the density of every other one.
    is_rounded = any(some.to(dtype).double().equal(some) for dtype in (torch.half, torch.bfloat16))
    return bool(blurred - truncated > 3 + is_rounded * len(sizes) * math.log(_ROUNDING))


def _has_repeated_rows(matrix: Tensor) -> bool:
    """Whether every row comes several times, up to sign. Discrete weights repeat only some."""
    start = matrix[:, :_CORNER].cpu()
    marks = (start @ gaussian(start.shape[1:], 0, "repeated rows")).abs().sort().values.numpy()
    firsts = np.flatnonzero(np.diff(marks, prepend=-1) > 1e-12)
    counts = np.diff(firsts, append=len(marks))
    return len(counts) >= _LEAST_TO_COMPARE and bool(np.gcd.reduce(counts) > 1)
