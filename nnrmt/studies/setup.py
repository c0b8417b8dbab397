"""`Setup`: what all the studies of a run share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnrmt.architectures import Architecture, Compute, NotApplicable
from nnrmt.data.task import Recipe, Task
from nnrmt.numerics.seeds import derive
from nnrmt.theory.base import Theory

_POINTS_OF_A_CURVE = 33


@dataclass(frozen=True)
class Setup:
    """The fields from `n` on are the config keys of those names, checked."""

    architecture: Architecture
    data: Recipe
    n: int | None
    n_test: int | None
    dim: int | None
    width: int
    widths: tuple[int, ...] | None
    ridges: tuple[float, ...]
    trials: int
    seed: int
    is_matrix_free: bool = False

    @property
    def compute(self) -> Compute:
        return self.architecture.compute

    @cached_property
    def task(self) -> Task:
        return self.data.make(self.n, self.n_test, self.dim, self.seed)

    @cached_property
    def theory(self) -> Theory:
        return self.architecture.theory(self.task, self.seed)

    @property
    def has_task(self) -> bool:
        """Whether a study has asked for the rows. `outliers` streams its own."""
        return "task" in vars(self)

    @property
    def seeds(self) -> list[int]:
        """That of each trial's weights."""
        return [derive(self.seed, "weights", trial) for trial in range(self.trials)]

    @property
    def ladder(self) -> list[int]:
        if self.architecture.fixed_by:
            return [self.width]
        return sorted(self.widths or self.architecture.ladder(len(self.task.x), self.width))

    @property
    def between(self) -> list[int]:
        """Widths inside the ladder for the theory's curves, which are closer around a peak."""
        ladder, (n, dim) = self.ladder, self.task.x.shape
        near = np.geomspace(0.8, 1.25, 9)
        widths = np.r_[
            np.geomspace(ladder[0], ladder[-1], _POINTS_OF_A_CURVE), n * near, n / dim * near
        ]
        return sorted({w for w in map(round, widths) if ladder[0] < w < ladder[-1]} - set(ladder))

    def require_trials(self, study: str) -> None:
        if not self.trials:
            raise NotApplicable(f"study={study} has nothing to say at trials=0: give at least 1.")
