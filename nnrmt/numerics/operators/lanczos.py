"""What products alone tell of a symmetric matrix: its spectrum, its top eigenpairs and its norm.

The spectrum comes from stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017). From a vector
of random signs, m Lanczos steps give an m-point Gauss rule for the eigenvalues, each weighted by
its squared overlap with that vector. The weights are 1/n on average.
"""

import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from nnrmt.errors import AccuracyWarning
from nnrmt.numerics.operators.spectrum import GaussRule, Spectrum, estimated_spectrum
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.randomness import gaussian
from nnrmt.numerics.spectra import rounding_floor

WORKSPACE = 2**29  # bytes that an iteration may keep, such as a Lanczos basis
SMALL = 512  # rows, up to which the matrix itself costs fewer products than an iteration

_USUAL_STEPS, _MOST_STEPS = 100, 1000
# An eigenvalue's weight has the variance 2/n², and 1.36 is Kolmogorov's 95% point.
_SAMPLING = 1.36 * math.sqrt(2)

_BLOCK, _MOST_BLOCKS = 16, 64  # of the probes of the Frobenius norm
_NORM_ERROR = 0.005  # the relative standard error of the squared norm

# ARPACK draws a new vector where its iteration breaks down, and SciPy 1.17 would not seed that.
_SEEDED = {"rng": 0} if "rng" in inspect.signature(eigsh).parameters else {}


@dataclass(frozen=True)
class SymmetricMap:
    """A symmetric n × n matrix that multiplies float64 blocks on `device`, with rounding `eps`."""

    times: Callable[[Tensor], Tensor]
    n: int
    device: torch.device
    eps: float
    progress: bool

    def signs(self, count: int, seed: int, *path: str | int) -> Tensor:
        """An (n, count) block of independent ±1."""
        return gaussian((self.n, count), seed, *path).sign_().to(self.device)


def is_worth_estimating(n: int, tolerance: float) -> bool:
    """Whether the matrix is too large to form, or would take more products than the probes."""
    return 16 * n**2 > WORKSPACE or _probes(n, tolerance) * _USUAL_STEPS < n


def lanczos_spectrum(matrix: SymmetricMap, tolerance: float, seed: int) -> Spectrum:
    """The spectrum to the Kolmogorov distance `tolerance`, by stochastic Lanczos quadrature.

    The probes are enough to take at most half of the tolerance, and the steps to fit in the rest.
    """
    probes = _probes(matrix.n, tolerance)
    sampling = _SAMPLING / math.sqrt(matrix.n * probes)
    steps = min(matrix.n, _MOST_STEPS, max(WORKSPACE // (8 * matrix.n), 100))
    together = max(WORKSPACE // (8 * matrix.n * steps), 1)
    rules, errors = [], []
    for first in range(0, probes, together):
        start = matrix.signs(min(together, probes - first), seed, "lanczos", first)
        lanczos = _Lanczos(matrix, start, steps)
        errors.append(lanczos.run(tolerance - sampling))
        rules += lanczos.rules(lanczos.steps)
    error = max(errors) + sampling
    if error > tolerance:
        warnings.warn(
            f"the spectrum's error is about {error:.2g} after {steps} Lanczos steps, above "
            f"tolerance={tolerance:g}: the kernel is too ill-conditioned for its smallest "
            "eigenvalues to be placed. The upper part is sound; for the rest, use fewer rows.",
            AccuracyWarning,
            stacklevel=3,
        )
    return estimated_spectrum(rules, lanczos.resolution, error)


def _probes(n: int, tolerance: float) -> int:
    return math.ceil((2 * _SAMPLING / tolerance) ** 2 / n)


class _Lanczos:
    """A Lanczos recurrence for each column of `start`, with full reorthogonalisation."""

    def __init__(self, matrix: SymmetricMap, start: Tensor, most_steps: int) -> None:
        self._matrix, self.steps, self.resolution = matrix, 0, 0.0
        self._next = start.T / math.sqrt(matrix.n)
        self._basis = start.new_empty(start.shape[1], most_steps, matrix.n)
        self._alphas, self._betas = np.zeros((2, start.shape[1], most_steps))

    def run(self, tolerance: float) -> float:
        """Step until the last quarter of the steps has moved the cdf by less than `tolerance`.

        On power laws and NTKs the error ends by falling at least as 1/steps³, so that is 1.4
        times the error that remains, or more.
        """
        most, next_look = self._basis.shape[1], 20
        with progress_bar(most, "spectrum", "steps", self._matrix.progress) as bar:
            while True:
                self._step()
                bar.update()
                if not self._betas[:, self.steps - 1].any():
                    return 0.0  # the rules are exact
                if self.steps in (next_look, most):
                    next_look += max(10, self.steps // 8)
                    error = self._change_since(3 * self.steps // 4)
                    if error <= tolerance or self.steps == most:
                        return error

    def rules(self, steps: int) -> list[GaussRule]:
        rules = []
        for alphas, betas in zip(self._alphas[:, :steps], self._betas[:, :steps], strict=True):
            length = min(int(np.count_nonzero(betas)) + 1, steps)
            nodes, vectors = eigh_tridiagonal(alphas[:length], betas[: length - 1])
            residuals = betas[length - 1] * np.abs(vectors[-1])
            rules.append(
                GaussRule(nodes, vectors[0] ** 2, residuals <= 1e-5 * nodes + self.resolution)
            )
        return rules

    def _step(self) -> None:
        self._basis[:, self.steps] = self._next
        basis = self._basis[:, : self.steps + 1]
        image = self._matrix.times(self._next.T).T.contiguous()
        alpha = (image * self._next).sum(1)
        self._note_size(float(image.norm(dim=1).max()))
        for _ in range(2):
            image = image - (image[:, None] @ basis.mT @ basis)[:, 0]
        beta = image.norm(dim=1)
        alive = beta > self.resolution  # or else the vector has met all its eigenvalues
        self._next = torch.where(alive[:, None], image / beta[:, None], 0)
        self._alphas[:, self.steps] = alpha.cpu().numpy()
        self._betas[:, self.steps] = (beta * alive).cpu().numpy()
        self.steps += 1

    def _note_size(self, norm: float) -> None:
        rounding = max(self._matrix.eps * norm / 8, rounding_floor(norm, self._matrix.n))
        self.resolution = max(self.resolution, rounding)

    def _change_since(self, steps: int) -> float:
        early, late = self.rules(steps), self.rules(self.steps)
        nodes = np.concatenate([rule.nodes for rule in early + late])
        t = np.maximum(nodes, 0) + 2 * self.resolution
        before, now = (estimated_spectrum(rules, self.resolution) for rules in (early, late))
        return float(np.abs(before.cdf(t) - now.cdf(t)).max())


def top_eigenpairs(matrix: SymmetricMap, k: int, size: float) -> tuple[Tensor, Tensor]:
    """The k largest eigenvalues, descending, and their vectors, by ARPACK and on the CPU.

    `size` is a positive lower bound on the largest eigenvalue.
    """

    def times(vector: np.ndarray) -> np.ndarray:
        # ARPACK's tolerance is relative to each eigenvalue, so they are moved to 1 and above.
        image = matrix.times(torch.from_numpy(vector[:, None]).to(matrix.device))
        return image[:, 0].cpu().numpy() / size + vector

    tolerance = max(10 * matrix.eps, 1e-12)
    values, vectors = _largest(times, np.empty((matrix.n, 0)), k, tolerance)
    # One start vector sees a repeated eigenvalue once, so others look for further copies.
    while _largest(times, vectors, 1, 1e-2)[0][0] > 0.99 * np.sort(values)[-k]:
        value, vector = _largest(times, vectors, 1, tolerance)
        if value[0] <= np.sort(values)[-k] + 10 * tolerance * values.max():
            break
        values, vectors = np.r_[values, value], np.c_[vectors, vector]
    order = np.argsort(-values)[:k]
    return torch.from_numpy((values[order] - 1) * size), torch.from_numpy(vectors[:, order])


def _largest(
    times: Callable[[np.ndarray], np.ndarray], known: np.ndarray, k: int, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The k largest eigenpairs that are orthogonal to the `known` eigenvectors."""

    def deflated(vector: np.ndarray) -> np.ndarray:
        image = times(vector - known @ (known.T @ vector))
        return image - known @ (known.T @ image)

    n, count = known.shape
    start = gaussian((n,), 0, "arpack", count).numpy()
    operator = LinearOperator((n, n), deflated, dtype=float)
    return eigsh(operator, k, which="LA", v0=start, tol=tolerance, **_SEEDED)


def frobenius_norm(matrix: SymmetricMap) -> float:
    """The Frobenius norm, by Hutch++ (Meyer, Musco, Musco and Woodruff, 2021).

    The share of the leading directions is summed exactly, and that of the rest by sampling.
    """
    leading = torch.linalg.qr(matrix.times(matrix.signs(_BLOCK, 0, "leading"))).Q
    head = float(matrix.times(leading).square().sum())
    tails = leading.new_empty(0)
    for block in range(_MOST_BLOCKS):
        probes = matrix.signs(_BLOCK, 0, "rest", block)
        images = matrix.times(probes - leading @ (leading.T @ probes))
        tails = torch.cat([tails, images.square().sum(0)])
        square = head + float(tails.mean())
        if float(tails.std()) <= _NORM_ERROR * square * math.sqrt(len(tails)):
            break
    return math.sqrt(square)
