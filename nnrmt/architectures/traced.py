"""Architectures with no formula of their own, whose expected kernels are read off a module."""

import contextlib
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nnrmt.architectures.base import Network
from nnrmt.architectures.initialisers import Initialisation, stated_laws
from nnrmt.architectures.modules import ModuleArchitecture
from nnrmt.data.task import Task
from nnrmt.errors import InputError
from nnrmt.numerics.checks import positive, whole
from nnrmt.numerics.randomness import derive
from nnrmt.numerics.ranks import Ranks
from nnrmt.numerics.running_mean import RunningMean, sampled_mean
from nnrmt.theory.answers import NoTheory
from nnrmt.theory.limits import Limit
from nnrmt.theory.predictor import Description
from nnrmt.theory.sampled import Expected

_PARTS = 4  # of a sampled mean; their spread gives the standard error of any quantity
_MOST_DRAWS = 10_000
_CROSS = "/cross"


@dataclass(kw_only=True, eq=False)
class TracedArchitecture(ModuleArchitecture):
    """A family whose expected kernels come from networks that no trial uses.

    Where those have no limit, their kernels are averaged as by `mean_kernels`: `initialisations` of
    them, and as many again until the standard error is within any `tolerance`.
    """

    common_width: ClassVar[int | None] = None  # as in `Description`
    initialisations: int
    tolerance: float | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.initialisations = whole("model.initialisations", self.initialisations, _PARTS)
        if self.tolerance is not None:
            self.tolerance = positive("model.tolerance", self.tolerance)
        if self.initialisations % _PARTS:
            raise InputError(
                f"model.initialisations={self.initialisations} is not allowed: "
                f"give a multiple of {_PARTS}."
            )

    def ladder(self, n: int, width: int) -> list[int]:
        """A width may count channels, so n means nothing to it."""
        return super().ladder(width, width)

    def _description(self, task: Task, seed: int) -> Description:
        seeds = [derive(seed, "reference", k) for k in range(self.initialisations)]
        return Description(
            lambda width, layers=None: self._limit(task, width, seeds, layers),
            self.common_width,
            lambda width: self._mean(task, width, seed),
            lambda width: self._varies(task, width),
        )

    def _varies(self, task: Task, width: int) -> bool:
        """Whether two seeds are seen to give two networks."""
        return self.is_random

    def _mean(self, task: Task, width: int, seed: int) -> Expected:
        parts, each = [RunningMean() for _ in range(_PARTS)], self.initialisations
        names, has_test_rows = self.compute.kernels, len(task.x_test) > 0

        def draw(index: int) -> dict[str, Tensor]:
            own = derive(seed, "reference", index)
            square, cross = self.kernels(task, width, own, has_test_rows)
            parts[index * _PARTS // each % _PARTS].add(
                square | {name + _CROSS: kernel for name, kernel in cross.items()}
            )
            return square

        def needed(mean: RunningMean) -> float:
            enough = mean.draws_for(self.tolerance, names) if self.tolerance else 0
            return -(-min(max(enough, mean.count), _MOST_DRAWS) // each) * each

        def named(means: dict[str, Tensor]) -> Expected:
            cross = {name: means[name + _CROSS] for name in names if has_test_rows}
            return Expected({name: means[name] for name in names}, cross, width)

        mean = sampled_mean(draw, needed, Ranks(), self.compute.progress)
        shares = [named(part.means) for part in parts]
        error = max(map(mean.error, names))
        return Expected.mean_of(shares)._replace(parts=shares, draws=mean.count, error=error)

    def _limit(
        self, task: Task, width: int, seeds: list[int], layers: Mapping[str, int] | None
    ) -> Limit:
        """The limit of the first seed's network, with the variances that its initialisers state.

        Any that they do not state is averaged over the networks of all the seeds.
        """

        def built(seed: int) -> tuple[Network, Initialisation]:
            with Initialisation() as calls:
                return loans.enter_context(self.build(task, width, seed)), calls

        def others() -> Generator[nn.Module, None, None]:
            for seed in seeds[1:]:
                with self.build(task, width, seed) as network:
                    yield network.module

        # A factory may return one module every time, so the loans must end in reverse order.
        with contextlib.ExitStack() as loans:
            network, calls = built(seeds[0])
            if network.batch_statistics:
                raise NoTheory("batch norm by the batch's statistics has no infinite-width rule")
            how: dict[str, Any] = {"kernels": self.compute.kernels, "select": network.select}
            if self.is_random:
                other, other_calls = built(seeds[1])
                how["laws"], is_all = stated_laws(network.module, calls, other.module, other_calls)
                if not (is_all and _is_same_function(network, other)):
                    how["draws"] = loans.enter_context(contextlib.closing(others()))
            x2 = network.x_test if len(task.x_test) else None
            return Limit(network.module, network.x, x2, network.layer, layers=layers, **how)


@torch.no_grad()
def _is_same_function(network: Network, other: Network) -> bool:
    """Whether two draws agree once the other has this one's parameters, as it has from here on."""
    for own, given in zip(other.module.parameters(), network.module.parameters(), strict=True):
        own.data = given.data
    return network.outputs(slice(2)).equal(other.outputs(slice(2)))
