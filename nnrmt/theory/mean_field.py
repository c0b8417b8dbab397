"""A two-layer network in training, at infinite width: the mean-field limit.

As the width grows the residuals become deterministic, so the neurons stay independent, and the
output is a mean over one neuron's initial weights (Mei, Montanari and Nguyen, 2018). Here that mean
is an integral over quasi-random points, which follow the optimiser's equations. This file has the
limit, and `finite_width/trained.py` goes from it to a real width.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.randomness import gaussian
from nnrmt.numerics.spectra import eigenpairs, eigenvalues
from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.dynamics import Descent
from nnrmt.theory.entries import cubature, with_kurtosis

_FEWEST, _MOST = 1024, 16384  # points in each of the two halves
_WORK = 2e9  # evaluations of the activation beyond which no points are added: about 15 s
_CHECKPOINTS = 48  # steps besides the measured ones at which the outputs are kept
_KEPT = 1024  # points that are kept at each measured step, as a sample of one neuron's law
_ADAM_DECAY, _ADAM_EPS = 0.999, 1e-8
_DIVERGED = 1e6  # times the initial loss
_ROLES = {"W": 0, "W.0": 0, "b.0": 1, "a": 2, "b.1": 3}  # of the built-in networks' parameters


class Parameter(NamedTuple):
    """One of w, b, a and c in the network f = A·mean(a σ(α w·x + βb)) + C·c.

    Attributes:
        factor: The α, β, A or C that it bears.
        std: The standard deviation of its entries at the start.
        push: Turns the gradient of a σ(u) or of c, without `factor`, into the optimiser's.
        rate: The optimiser's learning rate for it.
    """

    factor: float
    std: float
    push: float
    rate: float


@dataclass(frozen=True)
class Neuron:
    """How one neuron starts and moves. At a fixed richness this is the same at every width."""

    hidden: Dense
    outgoing_kurtosis: float
    parameters: tuple[Parameter, ...]

    @classmethod
    def of(cls, chain: Chain, dim: int, descent: Descent) -> "Neuron":
        """Reads the scales off a chain, or refuses if it has no mean-field limit."""
        require(len(chain.hidden) == 1, "the mean-field limit is for one hidden layer")
        (hidden,), top, richness = chain.hidden, chain.read_out, descent.richness
        width = hidden.width
        require(
            bool(richness) or max(top.gain, top.bias) <= 1 / math.sqrt(width),
            "the mean-field limit needs a read-out whose weights are of the order of 1/width",
        )
        # The variance of each parameter as it acts, and the square of its factor if it trains.
        variances = [hidden.gain / dim, hidden.bias, top.gain / width, top.bias]
        squares = [hidden.weight_rate / dim, hidden.bias_rate, top.weight_rate / width]
        squares.append(top.bias_rate)
        factors = np.sqrt(np.where(squares, squares, variances))
        stds = np.sqrt(variances) / np.where(factors, factors, 1)
        sizes = np.array([width * dim, width, top.width * width, top.width])
        rates = descent.rate * _factors_on_rate(descent, sizes * np.sign(squares))
        gain = richness**2 * width if richness else 1.0  # of the gradients
        factors[2:] /= math.sqrt(gain)
        pushes = gain * np.r_[factors[2] * factors[:2], factors[2:]]
        factors[2] *= width
        if descent.optimizer == "adam":
            rates *= richness or 1
        else:  # then only the product counts, in which the width cancels
            factors[3], pushes[3], stds[3] = 1, factors[3] * pushes[3], 0
        table = zip(factors, stds, pushes, rates, strict=True)
        # Rounding lets all the widths recognise one neuron.
        parameters = (Parameter(*(float(f"{value:.9g}") for value in row)) for row in table)
        return cls(replace(hidden, width=0), top.kurtosis, tuple(parameters))

    def kurtoses(self, dim: int, outputs: int) -> tuple[float, ...]:
        """Those of the entries of w, b and a, in that order."""
        hidden = self.hidden
        bias = 3 + hidden.bias_cumulant / (hidden.bias**2 or 1)
        return (*[hidden.kurtosis] * dim, bias, *[self.outgoing_kurtosis] * outputs)


def _factors_on_rate(descent: Descent, sizes: np.ndarray) -> np.ndarray:
    """The factor on the rate of w, b, a and c, from their sizes, which are 0 unless they train."""
    factors, trained, roles = np.sign(sizes), np.flatnonzero(sizes), _ROLES
    if not descent.richness:
        cause = "the mean-field limit reads which parameters train off the NTK: add it to `kernels`"
        require(len(trained) > 0, cause)
        cause = "the model's parameters are not its two layers' weights and biases, in that order"
        require([*descent.parameters.values()] == sizes[trained].tolist(), cause)
        roles = dict(zip(descent.parameters, trained, strict=True))
    for name, factor in descent.rates.items():
        factors[roles[name]] *= factor
    return factors


class Moments(NamedTuple):
    """The second moments of one neuron at one step, in float64, and a sample of its law.

    Attributes:
        kernel: Φ = E σσᵀ, between the training rows and all the rows.
        diagonal: E σ² on the test rows.
        weights: Σ = E wwᵀ.
        samples: Some neurons' outputs on the training rows, their w and their a, under the names
            "ck", "weights" and "read_out".
    """

    kernel: Tensor
    diagonal: Tensor
    weights: Tensor
    samples: dict[str, Tensor]

    def square(self, name: str) -> Tensor:
        """Σ for the name "weights", and else Φ on the training rows."""
        return self.weights if name == "weights" else self.kernel[:, : len(self.kernel)]


class Path(NamedTuple):
    """A system of neurons through training. What follows a divergence is missing, or NaN.

    Attributes:
        losses: The training error at every step.
        outputs: Those on the training rows and then the test rows, by checkpoint.
        drives: By measured step, the sum until then of the objective's gradients in the outputs.
        moments: By measured step, for the limit alone.
    """

    losses: np.ndarray
    outputs: dict[int, Tensor]
    drives: dict[int, Tensor]
    moments: dict[int, Moments]


class MeanField:
    """The limit of one course of training, as the mean of two halves with points of their own.

    Their difference estimates the integral's error, and so decides how many points are taken.

    Attributes:
        points: The number in each half.
        checkpoints: The steps at which the paths keep their outputs.
        steps: The measured steps that come before any divergence.
    """

    def __init__(self, neuron: Neuron, descent: Descent, x: Tensor, x_test: Tensor) -> None:
        self.neuron, self.descent, (self.n, self._dim) = neuron, descent, x.shape
        self._rows = torch.cat([x, x_test])
        self._kurtoses = neuron.kurtoses(self._dim, descent.labels.shape[1])
        self.population = functools.cache(self._population)
        self.finite = functools.cache(self._finite)
        spread = np.linspace(0, 1, _CHECKPOINTS) ** 2 * descent.steps
        self.checkpoints = sorted({*descent.measured, *map(round, spread)})

        fewest = max(_FEWEST, 2 * len(self._kurtoses))
        require(fewest <= _MOST, f"the mean-field limit takes fewer than {_MOST // 2} columns")
        affordable = min(_MOST, _WORK / (2 * self.n * (descent.steps + 1)))
        wanted, self.points = float(max(fewest, 4 * self.n)), 0
        # The error falls at least as fast as one over the root of the number of points.
        while self.points < (points := _power_of_two(max(min(wanted, affordable / 2), fewest))):
            self._integrate(points)
            wanted = points * (self._error() / thresholds.MEAN_FIELD_TARGET) ** 2

    @staticmethod
    def is_long(descent: Descent, n: int) -> bool:
        """Whether even the fewest points take more work than is spent on accuracy."""
        return 2 * _FEWEST * n * (descent.steps + 1) > _WORK

    def moments(self, step: int) -> Moments:
        one, other = (half.moments[step] for half in self.halves)
        pairs = zip(one[:3], other[:3], strict=True)
        kernel, diagonal, weights = ((first + second) / 2 for first, second in pairs)
        return Moments(kernel, diagonal, weights, one.samples)

    def eigenvalue_errors(self, name: str, step: int) -> np.ndarray:
        """The relative errors of the top eigenvalues, by how far the halves' are from them."""
        top = slice(None, -self.descent.ranks - 1, -1)
        values = self.population(name, step)[0].numpy()[top]
        one, other = (eigenvalues(half.moments[step].square(name))[top] for half in self.halves)
        errors = np.hypot(one - values, other - values) / math.sqrt(2)
        return errors / np.maximum(values, 1e-9 * values[0])

    def _population(self, name: str, step: int) -> tuple[Tensor, Tensor]:
        """The eigenpairs of Φ on the training rows, or of Σ for the name "weights"."""
        return eigenpairs(self.moments(step).square(name))

    def _finite(self, size: int, index: int, haste: float = 1.0) -> Path:
        """A system of this many independent neurons, at `haste` times the learning rate."""
        normal = gaussian((len(self._kurtoses), size), 0, "theory", "mean field", index)
        entries = torch.stack(list(map(with_kurtosis, normal, self._kurtoses)), dim=1)
        return self._follow(entries, is_limit=False, haste=haste)

    def _integrate(self, points: int) -> None:
        n, rows, dim, measured = self.n, len(self._rows), self._dim, self.descent.measured
        size = len(measured) * (n * (2 * rows + n + 2 * _KEPT) + dim * (3 * dim + 2 * _KEPT))
        remedy = "measure at fewer steps, by a larger study.every"
        require_memory(8 * (size + 5 * points * (rows + dim)), "The mean field", remedy=remedy)
        self.population.cache_clear()
        # In reverse order, the coordinates of Sobol's points make a second, unrelated set.
        sets = cubature(self._kurtoses, points), cubature(self._kurtoses[::-1], points).flip(1)
        self.points, self.halves = points, [self._follow(each, is_limit=True) for each in sets]
        self.steps = [s for s in measured if all(s in half.moments for half in self.halves)]

    def _error(self) -> float:
        """The largest relative error at the end, of the top eigenvalues or of the loss."""
        if not self.steps:
            return 0.0
        descent, last = self.descent, self.steps[-1]
        errors = [self.eigenvalue_errors(name, last)[:5].mean() for name in ("ck", "weights")]
        labels = torch.cat([descent.labels, descent.test_labels])
        one, other = (half.outputs[last] for half in self.halves)
        first, second, mean = (descent.error(f, labels) for f in (one, other, (one + other) / 2))
        return max(*errors, max(first, second) / (mean + 1e-300) - 1)

    def _follow(self, entries: Tensor, is_limit: bool, haste: float = 1.0) -> Path:
        """Trains the neurons whose w, b and a are these rows of entries of variance 1."""
        descent, n, y, parameters = (
            self.descent,
            self.n,
            self.descent.labels,
            self.neuron.parameters,
        )
        alpha, beta, output, offset = (parameter.factor for parameter in parameters)
        sigma, parts = self.neuron.hidden.sigma, entries.split([self._dim, 1, y.shape[1]], dim=1)
        # A lazy network's output is a small difference of large sums.
        dtype = torch.float64 if output * parameters[2].std > 20 else torch.float32
        w, b, a = ((p.std * part).to(dtype) for p, part in zip(parameters, parts, strict=False))
        thetas, rows = [w, b, a, c := torch.zeros_like(a[0])], self._rows.to(dtype)
        first, second = ([torch.zeros_like(theta) for theta in thetas] for _ in range(2))

        def inputs(x: Tensor) -> Tensor:
            return torch.addmm(b, w, x.T, beta=beta, alpha=alpha)

        def outputs(h: Tensor) -> Tensor:
            return (a.T @ h).T.double() * (output / len(a)) + offset * c

        # The limit's output starts at 0, as that of a network with a richness does.
        initial = outputs(sigma.value(inputs(rows))) * (is_limit or bool(descent.richness))
        path, drive = Path(np.full(descent.steps + 1, math.nan), {}, {}, {}), torch.zeros_like(y)
        batches: Iterator[Tensor | slice] = itertools.repeat(slice(None))
        if descent.batches:
            batches = descent.batches()
        kept, measured = set(self.checkpoints), set(descent.measured)
        for step, batch in zip(range(descent.steps + 1), batches, strict=False):
            x = rows[:n][batch]
            h, slopes = sigma.value_and_slope(inputs(x), x.new_ones(()))
            every = sigma.value(inputs(rows[:n])) if descent.batches else h
            if step in kept:
                every = torch.cat([every, sigma.value(inputs(rows[n:]))], dim=1)
            f = outputs(every) - initial[: every.shape[1]]
            loss = descent.error(f[:n], y)
            if step and not loss <= _DIVERGED * path.losses[0]:
                break
            path.losses[step] = loss
            if step in kept:
                path.outputs[step] = f
            if step in measured:
                path.drives[step] = drive.clone()
                if is_limit:
                    path.moments[step] = _moments(every.double(), w.double(), a.double(), n)

            residuals = descent.gradient(f[:n][batch], y[batch]).to(dtype)
            drive[batch] += residuals
            pulls = slopes.mul_(a @ residuals.T)
            gradients = pulls @ x, pulls.sum(1, keepdim=True), h @ residuals, residuals.sum(0)
            for theta, g, p, m, v in zip(thetas, gradients, parameters, first, second, strict=True):
                g.mul_(p.push).add_(theta, alpha=descent.weight_decay)
                if descent.optimizer == "adam":
                    m.lerp_(g, 1 - descent.momentum)
                    v.lerp_(g.square(), 1 - _ADAM_DECAY)
                    size = (v / (1 - _ADAM_DECAY ** (step + 1))).sqrt_().add_(_ADAM_EPS)
                    move = m / size.mul_(1 - descent.momentum ** (step + 1))
                else:
                    move = m.mul_(descent.momentum).add_(g)
                theta.sub_(move, alpha=haste * p.rate)
        return path


def _moments(h: Tensor, w: Tensor, a: Tensor, n: int) -> Moments:
    samples = {"ck": h[:, :n], "weights": w, "read_out": a}
    samples = {name: sample[:_KEPT].clone() for name, sample in samples.items()}
    return Moments(h[:, :n].T @ h / len(h), h[:, n:].square().mean(0), w.T @ w / len(w), samples)


def _power_of_two(least: float) -> int:
    return 2 ** math.ceil(math.log2(least))
