"""How far data and an activation are from what a formula assumes."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from nnrmt.activations import Activation
from nnrmt.numerics.gram import gram
from nnrmt.numerics.spectra import population_of
from nnrmt.theory.answers import Refusal

# The theorems want nε⁴ → 0 and B bounded. Gaussian rows with n = dim have about 1 and 2.
_LARGE_N_EPSILON4, _LARGE_B = 5.0, 5.0

T = TypeVar("T")


class Answers(Generic[T]):
    """What a formula gives at each width: a value in `found`, or else an objection."""

    def __init__(self, formula: Callable[[int], T], widths: Iterable[int]) -> None:
        self.found: dict[int, T] = {}
        self.objections: dict[int, Refusal] = {}
        for width in widths:
            try:
                self.found[width] = formula(width)
            except Refusal as objection:
                self.objections[width] = objection

    def notes(self, subject: str, widths: Collection[int]) -> list[str]:
        return notes_on(self.objections, subject, widths)


def notes_on(objections: dict[int, Refusal], subject: str, widths: Collection[int]) -> list[str]:
    """A sentence for each cause at these widths, with the evidence of the last."""
    by_cause = defaultdict(list)
    for width in sorted(objections.keys() & widths):
        by_cause[objections[width].cause].append(width)
    return [
        f"No prediction of {subject} at width {', '.join(map(str, failed))}: "
        f"{objections[failed[-1]]}."
        for failed in by_cause.values()
    ]


@dataclass(frozen=True)
class Geometry:
    """The (ε, B)-orthonormality of the rows of X, with the spectrum of G = XXᵀ."""

    epsilon: float
    b: float
    spectrum: np.ndarray

    @classmethod
    def of(cls, x: Tensor) -> "Geometry":
        overlaps, excess = gram(x), x.norm(dim=1) - 1
        spectrum = population_of(overlaps)
        epsilon = max(float(excess.abs().max()), float(overlaps.fill_diagonal_(0).abs().max()))
        return cls(epsilon, math.sqrt(max(float(excess.square().sum()), spectrum[-1])), spectrum)

    @property
    def n_epsilon4(self) -> float:
        return len(self.spectrum) * self.epsilon**4

    def objections(self) -> list[str]:
        """Why these rows are outside the assumptions; nothing if they are inside."""
        if self.n_epsilon4 > _LARGE_N_EPSILON4:
            return [f"the rows are far from orthonormal (nε⁴ = {self.n_epsilon4:.3g} is not small)"]
        if self.b > _LARGE_B:
            return [f"a few directions dominate the rows (B = {self.b:.3g} is large)"]
        return []


def activation_objections(activation: Activation) -> list[str]:
    """Why σ is outside the assumptions; nothing if it is inside."""
    objections = []
    if not is_normalised(activation):
        objections.append(f"{activation.name} is not centred and scaled to variance 1")
    if math.isinf(activation.lipschitz):
        objections.append(f"{activation.name} is not Lipschitz")
    return objections


def is_normalised(activation: Activation) -> bool:
    return abs(float(activation.hermite(0)[0])) + abs(activation.second_moment - 1) < 1e-6
