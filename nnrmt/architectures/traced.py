"""Architectures with no formula of their own, whose expected kernels are read off a module."""

import contextlib
import functools
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from nnrmt.architectures.modules import ModuleArchitecture
from nnrmt.data.task import Task
from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.checks import whole
from nnrmt.numerics.seeds import derive
from nnrmt.numerics.tensors import CPU
from nnrmt.theory.base import Theory
from nnrmt.theory.chain import Chain
from nnrmt.theory.dense import DenseTheory
from nnrmt.theory.limits import Limit
from nnrmt.theory.reference import Reference

_PARTS = 4  # of a sampled mean; their spread gives its standard error
_KEPT_BYTES = 5e8  # of the limits at different widths
_LONG_SECONDS = 60
_ROUGH = 0.1  # what uniform weights pass on from about 30 Gaussian inputs


@dataclass(kw_only=True, eq=False)
class TracedArchitecture(ModuleArchitecture):
    # A width whose limit holds for all widths. Under PyTorch's default scaling there is none.
    typical_width: ClassVar[int | None] = None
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

    @contextlib.contextmanager
    def limit(self, task: Task, width: int, seeds: list[int], test: bool) -> Iterator[Limit]:
        """That of the first seed's network, with each variance averaged over all the seeds."""

        def others() -> Generator[nn.Module, None, None]:
            for seed in seeds[1:] if self.is_random else ():
                with self.build(task, width, seed) as network:
                    yield network.module

        # A factory may return one module every time, so the loans must end in reverse order.
        with (
            self.build(task, width, seeds[0]) as (module, x, x_test, layer),
            contextlib.closing(others()) as draws,
        ):
            x2 = x_test if test else None
            yield Limit(module, x, x2, layer, kernels=self.compute.kernels, draws=draws)

    def _theory(self, task: Task, seed: int) -> Theory:
        return TracedTheory(self, task, seed)


class TracedTheory(DenseTheory):
    """It builds networks of its own, from other seeds than those of the trials."""

    def __init__(self, architecture: TracedArchitecture, task: Task, seed: int) -> None:
        compute, n = architecture.compute, len(task.x)
        super().__init__(task.x, task.x_test, compute.kernels, compute.is_thorough)
        self._architecture, self._task = architecture, task
        self._seeds = [derive(seed, "reference", k) for k in range(architecture.initialisations)]
        kept = max(int(_KEPT_BYTES / (16 * n * (n + len(task.x_test)))), 1)
        self._limit = functools.lru_cache(kept)(self._read_limit)
        self._chain = functools.cache(self._read_chain)
        self._sampled = functools.lru_cache(1)(self._sample)
        self._told: set[str] = set()
        self._is_rough = False

    def infinite(self, width: int, test: bool = False) -> Reference | None:
        return self._limit(self._architecture.typical_width or width)

    def reference(self, width: int, test: bool = False) -> Reference | None:
        if exact := self.infinite(width, test):
            return exact
        return self._sampled(width, test) if self._architecture.is_random else None

    def least(self, kernel: str, width: int) -> float:
        least = super().least(kernel, width)
        if self._is_rough and least > 0:
            self.note(
                "The `limit` of a lambda_min takes the first layer's weights for Gaussian, which "
                "they are not. On so few inputs it can be twice too high: draw that layer with "
                "nn.init.normal_."
            )
        return least

    def chain(self, width: int) -> Chain | None:
        return None if self._architecture.typical_width else self._chain(width)

    def _read_limit(self, width: int) -> Reference | None:
        """With the cross terms whenever the run has test rows, since a study then needs them."""
        test, progress = len(self.x_test) > 0, self._architecture.compute.progress
        try:
            with self._architecture.limit(self._task, width, self._seeds, test) as limit:
                if not self._is_affordable(limit.seconds() + (test and limit.seconds(cross=True))):
                    return None
                square = limit.square(progress=progress)
                cross = limit.cross(progress=progress) if test else {}
        except InputError as refusal:
            self._tell(f"The model has no infinite-width kernels here: {cause_of(refusal)}")
            return None
        self._is_rough |= limit.roughness > _ROUGH
        for caveat in limit.caveats:
            self._tell(caveat)
        if limit.caveats:
            self.note("So there is no finite-width prediction, and `limit` is approximate.")
        elif limit.chain() is None:
            self.note("`predicted` is empty: that theory is for a plain row of dense layers.")
        return Reference(square, cross, None if self._architecture.typical_width else width).to(CPU)

    def _is_affordable(self, seconds: float) -> bool:
        if seconds > _LONG_SECONDS:
            remedy = (
                "theory=cheap samples them instead" if self.is_thorough else "so they are skipped"
            )
            self._tell(f"The infinite-width kernels take about {seconds / 60:.0f} min: {remedy}.")
        return self.is_thorough or seconds <= _LONG_SECONDS

    def _read_chain(self, width: int) -> Chain | None:
        try:
            with self._architecture.limit(self._task, width, self._seeds, False) as limit:
                return None if limit.caveats else limit.chain()
        except InputError:  # `infinite` tells why, unless the width only smooths a figure
            return None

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

    def _tell(self, sentence: str) -> None:
        """Once, though each width may say it with other numbers."""
        if (words := re.sub(r"\d[\d.e+-]*", "", sentence)) not in self._told:
            self._told.add(words)
            self.note(sentence)
