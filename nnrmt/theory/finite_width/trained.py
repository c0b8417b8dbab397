"""A trained two-layer network at its real width, from its mean-field limit.

The network is taken as a sample of `width` independent neurons of the limit. So its CK and its WᵀW
are sample covariances, of the limit's Φ and Σ at each step. That step is heuristic: it leaves out
that a real network also fits its own noise. A few small systems of neurons, which no measured
network shares, show how large that noise is.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nnrmt.numerics.labels import accuracy
from nnrmt.numerics.randomness import gaussian
from nnrmt.numerics.roots import bisect
from nnrmt.numerics.spectra import eigenpairs
from nnrmt.theory import thresholds
from nnrmt.theory.answers import Refusal, require
from nnrmt.theory.finite_width import diagnostics
from nnrmt.theory.finite_width.ranks import RankedKernel, top_share
from nnrmt.theory.mean_field import MeanField, Path

_SYSTEM, _SYSTEMS = 512, 1536  # the most neurons in one finite system, and in all of one size
_SPIKES, _MIXINGS = 6, 1024  # the top directions whose mixing is corrected, and the draws for that
_DIVERGES = "the mean-field limit diverges; lower the learning rate"
_UNSTABLE = "the loss of some draws bursts, as at the edge of stability; lower the learning rate"
_UNSETTLED = "the integral over the neurons does not settle, as when training is chaotic"
_NOISY = "the noise of the finite width decides too much of it; a wider network has less"
_OWN_NOISE = "the network also fits its own noise, which the theory leaves out; widen it"

Score = Callable[[Tensor, Tensor], float]


class TrainedNetwork:
    """The quantities of study=training, by measured step. A value that is withheld is NaN.

    Args:
        width: The number of neurons. With `math.inf` the kernels are the limit's own.
        scale: The factor by which the CK exceeds the mean product of the neurons' outputs.

    Attributes:
        refusals: Why each value so far was withheld.
    """

    def __init__(self, field: MeanField, width: float, scale: float) -> None:
        self._field, self._descent, self._width, self._scale = field, field.descent, width, scale
        self._size = int(min(width, _SYSTEM))
        self._ranked = functools.lru_cache(1)(self._rank)
        self._errors = functools.lru_cache(1)(field.eigenvalue_errors)
        self.refusals: list[Refusal] = []

    def losses(self) -> np.ndarray:
        """The training error at every step. The width's share is interpolated between checks."""
        field, steps = self._field, self._field.checkpoints
        limit = (field.halves[0].losses + field.halves[1].losses) / 2
        errors = self._tabulate(lambda step: self._error(step, is_test=False), steps)
        return limit * np.interp(np.arange(len(limit)), steps, errors / (limit[steps] + 1e-300))

    def test_errors(self) -> np.ndarray:
        return self._tabulate(lambda step: self._error(step, is_test=True))

    def accuracies(self, is_test: bool) -> np.ndarray:
        def at(step: int) -> float:
            value, noise, error = self._score(accuracy, step, is_test)
            require(error < thresholds.MEAN_FIELD_ERROR, _UNSETTLED)
            require(abs(noise) < thresholds.TRAINED_ACCURACY, _NOISY)
            return value + noise

        return self._tabulate(at)

    def eigenvalues(self, name: str) -> np.ndarray:
        """The top eigenvalues of the CK, or for "weights" of WᵀW/width, by step and rank."""

        def at(step: int, rank: int) -> float:
            if math.isinf(self._width):
                return float(self._field.population(name, step)[0][-rank])
            return self._ranked(name, step).eigenvalue(rank)

        return self._by_rank(name, at) * (self._scale if name == "ck" else 1)

    def label_shares(self) -> np.ndarray:
        """The labels' share in the CK's top eigenvectors, by step and rank."""
        y, field = self._descent.labels, self._field

        @functools.lru_cache(1)
        def of_halves(step: int) -> list[Tensor]:
            return [eigenpairs(half.moments[step].square("ck"))[1] for half in field.halves]

        @functools.lru_cache(1)
        def corrections(step: int) -> dict[int, float]:
            sample = field.halves[0].moments[step].samples["ck"]
            return dict(enumerate(_mixing(self._ranked("ck", step), sample, y).tolist(), start=1))

        def at(step: int, rank: int) -> float:
            limit = top_share(field.population("ck", step)[1], y, rank)
            if math.isinf(self._width):
                error = max(abs(top_share(vectors, y, rank) - limit) for vectors in of_halves(step))
                require(error < thresholds.MEAN_FIELD_ERROR, _UNSETTLED)
                return limit
            kernel = self._ranked("ck", step)
            share = kernel.label_share(y, rank) + corrections(step).get(rank, 0.0)
            require(
                self._feedback(step) * abs(share - limit) < thresholds.TRAINED_SHARE, _OWN_NOISE
            )
            return min(max(share, 0.0), 1.0)

        return self._by_rank("ck", at)

    def drifts(self) -> np.ndarray:
        """The limit's ‖Φ − Φ₀‖_F/‖Φ₀‖_F. A product of the two halves leaves their noise out."""
        halves = self._field.halves

        def at(step: int) -> float:
            require(step in self._field.steps, _DIVERGES)
            starts = [half.moments[0].square("ck") for half in halves]
            one, other = (
                h.moments[step].square("ck") - s for h, s in zip(halves, starts, strict=True)
            )
            return math.sqrt(max(float((one * other).sum() / (starts[0] * starts[1]).sum()), 0))

        return self._tabulate(at)

    def ridge_test_errors(self, ridge: float) -> np.ndarray:
        """The test error of ridge regression on the CK."""
        return self._tabulate(lambda step: self._ridge(step, ridge / self._scale))

    def _error(self, step: int, is_test: bool) -> float:
        value, noise, error = self._score(self._descent.error, step, is_test)
        require(error <= thresholds.MEAN_FIELD_ERROR * value, _UNSETTLED)
        most = thresholds.TRAINED_TEST_ERROR if is_test else thresholds.TRAINED_LOSS
        require(noise <= most * value, _NOISY)
        return value + noise

    def _score(self, score: Score, step: int, is_test: bool) -> tuple[float, float, float]:
        """A score of the limit's outputs, what the width's noise adds, and the integral's error."""
        field, descent = self._field, self._descent
        rows = slice(field.n, None) if is_test else slice(field.n)
        labels = descent.test_labels if is_test else descent.labels
        require(len(labels) > 0, "there are no test rows")
        require(all(step in half.outputs for half in field.halves), _DIVERGES)
        is_loss = score is not accuracy and not is_test  # which may be tiny itself
        require(self._bursts[step] < (1e-6 if is_loss else thresholds.BURST), _UNSTABLE)
        one, other = (half.outputs[step][rows] for half in field.halves)
        mean = (one + other) / 2
        value = score(mean, labels)

        def added_by(noise: Tensor) -> float:
            return (score(mean + noise, labels) + score(mean - noise, labels)) / 2 - value

        error = abs(score(one, labels) - score(other, labels)) / 2 + abs(added_by(one - mean))
        noises = self._noises(step, lambda path: path.outputs[step][rows])
        return value, float(np.mean([added_by(noise) for noise in noises])), error

    def _ridge(self, step: int, ridge: float) -> float:
        """By the deterministic equivalent of Louart, Liao and Couillet (2018), at its ridge κ."""
        field, descent, width = self._field, self._descent, self._width
        require(len(descent.test_labels) > 0, "there are no test rows")
        require(step in field.steps, _DIVERGES)
        require(self._errors("ck", step)[0] < thresholds.MEAN_FIELD_ERROR, _UNSETTLED)
        (t, vectors), moments = field.population("ck", step), field.moments(step)
        t, cross = t.clamp_min(0), moments.kernel[:, field.n :].T @ vectors

        def is_above(log_kappa: np.ndarray) -> np.ndarray:
            kappa = np.exp(log_kappa)
            return ridge / kappa + (t.numpy() / (t.numpy() + kappa)).sum() / width < 1

        least = thresholds.RESOLVED_RANK * float(t.mean())
        kappa = math.exp(bisect(is_above, 80.0, math.log(least)))
        q, cause = 1 / (t + kappa), "the ridge is too small for the integral to resolve; raise it"
        dimension = float(t @ q)
        require(max(kappa, float(t[0])) > 2 * least, cause)
        require(dimension < thresholds.TRAINED_DIMENSION * field.points, cause)
        fit = q[:, None] * (vectors.T @ descent.labels)
        bias = float((cross @ fit - descent.test_labels).square().mean())
        if math.isinf(width):
            return bias

        freedom = max(1 - float((t * q).square().sum()) / width, 1e-9)
        spread = float((moments.diagonal - cross.square() @ (2 * q - t * q * q)).mean())
        variance = spread * float((t @ fit.square()).mean()) / (width * freedom)
        share = variance / (error := bias + variance + 1e-300)
        base, slope = thresholds.PEAK_AMPLIFICATION
        require(1 / freedom < base + slope * dimension, "at the very peak rare draws decide it")
        imbalance = self._ranked("ck", step).imbalance(round(dimension) + 1)
        require(share * imbalance < thresholds.TRAINED_IMBALANCE, diagnostics.FAR_FROM_GAUSSIAN)
        # Training has removed much of the noise from the part of the fit that is the read-out.
        read_out, weights = moments.samples["read_out"], moments.samples["ck"] @ (vectors @ fit)
        along = read_out @ (torch.linalg.pinv(read_out) @ weights)
        trained = float(along.square().sum() / (weights.square().sum() + 1e-300))
        gain = float(descent.labels.square().mean()) / error
        require(share * trained * gain / freedom < thresholds.TRAINED_RIDGE, _OWN_NOISE)
        return error

    def _rank(self, name: str, step: int) -> RankedKernel:
        feedback = self._feedback(step)
        evidence = f"it is {feedback:.0%} of what drives the features"
        require(feedback < thresholds.TRAINED_FEEDBACK, _OWN_NOISE, evidence)
        require(self._bursts[: max(step, 1)][-1] < thresholds.BURST, _UNSTABLE)
        sample = self._field.halves[0].moments[step].samples[name]
        return RankedKernel(self._field.population(name, step), sample, int(self._width))

    def _feedback(self, step: int) -> float:
        """The relative noise in the sum of the residuals, which has moved the features."""
        noises = torch.stack(self._noises(step, lambda path: path.drives[step]))
        drive = self._field.halves[0].drives[step]
        return float(noises.norm() / (drive.norm() * math.sqrt(len(noises)) + 1e-300))

    def _noises(self, step: int, read: Callable[[Path], Tensor]) -> list[Tensor]:
        """How far the finite systems are from the limit, scaled to this width."""
        require(all(step in path.outputs for path in self._systems), _UNSTABLE)
        mean = (read(self._field.halves[0]) + read(self._field.halves[1])) / 2
        return [(read(path) - mean) * math.sqrt(self._size / self._width) for path in self._systems]

    @property
    def _systems(self) -> list[Path]:
        count = min(_SYSTEMS // self._size, 8)
        return [self._field.finite(self._size, index) for index in range(count)]

    @functools.cached_property
    def _bursts(self) -> np.ndarray:
        """By step, the largest burst of a finite system's loss so far, over the initial loss.

        One is a loss that a slightly higher rate more than doubles. Another is a loss that leaps up
        away from the limit's, after which the draws no longer keep step with one another.
        """
        field, steps, losses = self._field, self._field.checkpoints, self._systems[0].losses
        # A loss may oscillate, so it counts as its highest value in the later half of the steps.
        highest = [losses[step // 2 : step + 1].max() for step in steps]
        usual = np.maximum(np.interp(np.arange(len(losses)), steps, highest), losses)
        bursts = [field.finite(self._size, 0, thresholds.STABLE_RATE).losses - 2 * usual]
        limit = field.halves[0].losses
        for path in self._systems:
            gaps = np.abs(np.diff(path.losses - limit, prepend=path.losses[0] - limit[0]))
            bursts.append(gaps - thresholds.STABLE_LEAP * np.maximum(limit, path.losses))
        return np.maximum.accumulate(np.max(bursts, axis=0)) / (losses[0] + 1e-300)

    def _by_rank(self, name: str, function: Callable[[int, int], float]) -> np.ndarray:
        def at(step: int, rank: int) -> float:
            require(step in self._field.steps, _DIVERGES)
            require(rank <= len(errors := self._errors(name, step)), "there is no such rank")
            require(errors[rank - 1] < thresholds.MEAN_FIELD_ERROR, _UNSETTLED)
            return function(step, rank)

        ranks, steps = range(1, self._descent.ranks + 1), self._descent.measured
        return np.stack([self._tabulate(functools.partial(at, step), ranks) for step in steps])

    def _tabulate(self, function: Callable[[int], float], keys: Sequence[int] = ()) -> np.ndarray:
        """A function's value at each of the keys, which are by default the measured steps."""
        keys = keys or self._descent.measured
        values = np.full(len(keys), math.nan)
        for index, key in enumerate(keys):
            try:
                values[index] = function(key)
            except Refusal as refusal:
                self.refusals.append(refusal.with_traceback(None))
        return values


def _mixing(kernel: RankedKernel, sample: Tensor, y: Tensor) -> Tensor:
    """What the neurons' true fourth moments add to the labels' share at the top few ranks.

    Training sorts the neurons into kinds that each carry one spike, so that close spikes mix less
    than those of Gaussian vectors do. On the top directions the CK is nearly a Gaussian matrix,
    with the covariance of one neuron's term. This is its share, less that for Gaussian neurons.
    """
    top, t = kernel.vectors[:, :_SPIKES], torch.from_numpy(kernel.population[:_SPIKES])
    z, size, coordinates = top.T @ y / y.norm(), len(t), sample @ top
    terms = (coordinates[:, :, None] * coordinates[:, None]).flatten(1)
    values, vectors = torch.linalg.eigh(torch.cov(terms.T).view(size**2, -1) / kernel.width)
    normal = gaussian((_MIXINGS, size, size), 0, "theory", "mixing")
    true = normal.flatten(1) @ (vectors * values.clamp_min(0).sqrt()) @ vectors.T
    plain = (normal + normal.mT) * (t.outer(t) / (2 * kernel.spectrum.width)).sqrt()
    noises = torch.stack([true.view_as(plain), plain])
    powers = (torch.linalg.eigh(t.diag() + noises)[1].mT @ z).square().sum(3).mean(1)
    return (powers[0] - powers[1]).flip(0).cumsum(0)
