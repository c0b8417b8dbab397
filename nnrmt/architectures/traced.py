"""Architectures with no formula of their own, whose expected kernels come from their modules."""

import functools
from dataclasses import dataclass

from nnrmt.architectures.modules import ModuleArchitecture
from nnrmt.data.task import Task
from nnrmt.errors import InputError
from nnrmt.numerics.checks import whole
from nnrmt.numerics.seeds import derive
from nnrmt.theory.base import Theory
from nnrmt.theory.dense import DenseTheory
from nnrmt.theory.reference import Reference

_PARTS = 4  # of a sampled mean; their spread gives its standard error


@dataclass(kw_only=True, eq=False)
class TracedArchitecture(ModuleArchitecture):
    initialisations: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.initialisations = whole("model.initialisations", self.initialisations, _PARTS)
        if self.initialisations % _PARTS:
            raise InputError(
                f"model.initialisations={self.initialisations} is not allowed: "
                f"give a multiple of {_PARTS}."
            )

    def ladder(self, n: int, width: int) -> list[int]:
        """A width may count channels, so n means nothing to it."""
        return super().ladder(width, width)

    def _theory(self, task: Task, seed: int) -> Theory:
        return TracedTheory(self, task, seed)


class TracedTheory(DenseTheory):
    """It builds networks of its own, from other seeds than those of the trials."""

    def __init__(self, architecture: TracedArchitecture, task: Task, seed: int) -> None:
        compute = architecture.compute
        super().__init__(task.x, task.x_test, compute.kernels, compute.is_thorough)
        self._architecture, self._task = architecture, task
        self._seeds = [derive(seed, "reference", k) for k in range(architecture.initialisations)]
        self._sampled = functools.lru_cache(maxsize=1)(self._sample)

    def reference(self, width: int, test: bool = False) -> Reference | None:
        if exact := self.infinite(width, test):
            return exact
        return self._sampled(width, test) if self._architecture.is_random else None

    def _sample(self, width: int, test: bool) -> Reference:
        def draw(seed: int) -> Reference:
            return Reference(*self._architecture.kernels(self._task, width, seed, test), width)

        self.note(
            f"The expected kernel is the mean over {len(self._seeds)} other initialisations; the "
            "rows named *_standard_error give its standard error."
        )
        share = len(self._seeds) // _PARTS
        shares = (self._seeds[part * share : (part + 1) * share] for part in range(_PARTS))
        return Reference.of_parts([Reference.mean(map(draw, seeds)) for seeds in shares])
