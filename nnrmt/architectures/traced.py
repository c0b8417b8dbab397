"""Architectures with no formula of their own, whose expected kernels are read off a module."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from nnrmt.architectures.modules import ModuleArchitecture
from nnrmt.data.task import Task
from nnrmt.errors import InputError
from nnrmt.numerics.checks import whole
from nnrmt.numerics.randomness import derive
from nnrmt.theory.answers import NoTheory
from nnrmt.theory.limits import Limit
from nnrmt.theory.predictor import Description, Expected

_PARTS = 4  # of a sampled mean; their spread gives its standard error


@dataclass(kw_only=True, eq=False)
class TracedArchitecture(ModuleArchitecture):
    """A family whose limit is read from `initialisations` networks that no trial uses."""

    common_width: ClassVar[int | None] = None  # as in `Description`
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

    def sampled_mean(self, task: Task, width: int, seed: int) -> Expected | None:
        if not self.is_random:
            return None

        def draw(seed: int) -> Expected:
            return Expected(*self.kernels(task, width, seed, test=len(task.x_test) > 0), width)

        seeds, share = self._seeds(seed), self.initialisations // _PARTS
        parts = [_mean(map(draw, seeds[k * share : (k + 1) * share])) for k in range(_PARTS)]
        return _mean(parts)._replace(parts=parts)

    def _description(self, task: Task, seed: int) -> Description:
        seeds = self._seeds(seed)
        return Description(lambda width: self._limit(task, width, seeds), self.common_width)

    def _limit(self, task: Task, width: int, seeds: list[int]) -> Limit:
        """The limit of the first seed's network, with each variance averaged over all the seeds."""

        def others() -> Generator[nn.Module, None, None]:
            for seed in seeds[1:] if self.is_random else ():
                with self.build(task, width, seed) as network:
                    yield network.module

        # A factory may return one module every time, so the loans must end in reverse order.
        with self.build(task, width, seeds[0]) as network, contextlib.closing(others()) as draws:
            if network.batch_statistics:
                raise NoTheory("batch norm by the batch's statistics has no infinite-width rule")
            module, x, x2 = network.module, network.x, network.x_test if len(task.x_test) else None
            how: dict[str, Any] = {"kernels": self.compute.kernels, "select": network.select}
            return Limit(module, x, x2, network.layer, draws=draws, **how)

    def _seeds(self, seed: int) -> list[int]:
        return [derive(seed, "reference", k) for k in range(self.initialisations)]


def jackknife(mean: Expected) -> Iterator[Expected]:
    """A sampled mean with each of its parts left out in turn."""
    return map(_mean, itertools.combinations(mean.parts, len(mean.parts) - 1))


def _mean(draws: Iterable[Expected]) -> Expected:
    """A running mean, which holds two draws at a time."""
    draws = iter(draws)
    mean = next(draws)
    for seen, draw in enumerate(draws, start=2):
        square, cross = (
            {name: old[name].lerp(new[name], 1 / seen) for name in old}
            for old, new in [(mean.square, draw.square), (mean.cross, draw.cross)]
        )
        mean = Expected(square, cross, mean.width)
    return mean
