"""What a study may ask of an architecture."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from nnrmt.empirical.precision import Margin
from nnrmt.empirical.stream import Kernels
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.theory.kernels import ExpectedKernels

if TYPE_CHECKING:
    from nnrmt.studies.setup import Setup


@dataclass(frozen=True)
class Draws:
    """The float64 kernels of each trial at each width, computed as they are read."""

    kernels: Iterator[tuple[int, Kernels]]
    precision: str
    errors: dict[tuple[str, int], float] = field(default_factory=dict)
    eps: float = math.ulp(1.0)

    def resolution(self, kernel: str, width: int, norm: float, n: int) -> float:
        """How far rounding may move an eigenvalue of a kernel of this norm."""
        return max(self.errors.get((kernel, width), 0.0), rounding_floor(norm, n, self.eps))


@dataclass(frozen=True, eq=False)
class Reference:
    """The expected kernels. Where they are a sampled mean, `parts` are independent equal shares."""

    kernels: Kernels
    parts: Sequence[Kernels] = ()

    @classmethod
    def exact(
        cls, square: ExpectedKernels, cross: ExpectedKernels | None, device: torch.device
    ) -> Reference:
        def named(expected: ExpectedKernels, cross: Kernels | None) -> Kernels:
            phi = expected.phi.to(device)
            psi = None if expected.psi is None else expected.psi.to(device)
            return Kernels(0, phi, None if psi is None else phi + psi, psi, cross)

        return cls(named(square, None if cross is None else named(cross, None)))

    def jackknife(self) -> Iterator[Kernels]:
        """The mean with each part left out in turn."""
        return map(mean_of, itertools.combinations(self.parts, len(self.parts) - 1))


def mean_of(draws: Iterable[Kernels]) -> Kernels:
    """A running mean, which holds two draws at a time."""

    def blend(a: Kernels, b: Kernels, weight: float) -> Kernels:
        ntk = None if a.ntk is None or b.ntk is None else a.ntk.lerp(b.ntk, weight)
        cross = None if a.cross is None or b.cross is None else blend(a.cross, b.cross, weight)
        return Kernels(a.width, a.ck.lerp(b.ck, weight), ntk, cross=cross)

    draws = iter(draws)
    mean = next(draws)
    for seen, draw in enumerate(draws, start=2):
        mean = blend(mean, draw, 1 / seen)
    return mean


class Model(ABC):
    name: ClassVar[str]
    is_dense: ClassVar[bool] = False  # whether the last hidden layer has `width` features

    @property
    def takes_width(self) -> bool:
        return True

    @property
    def fixed_by(self) -> str | None:
        """What stops it from being drawn at random at any width, if anything does."""
        return None

    @abstractmethod
    def check(self, setup: Setup) -> None:
        """Refuse the settings that it cannot follow."""

    @abstractmethod
    def build(self, setup: Setup, width: int, seed: int) -> nn.Module: ...

    @abstractmethod
    def draws(
        self, setup: Setup, widths: Sequence[int], test: bool = False, margin: Margin | None = None
    ) -> Draws:
        """With `test`, the kernels have their cross terms. `margin` guides `precision=auto`."""

    @abstractmethod
    def references(self, setup: Setup, test: bool = False) -> Callable[[int], Reference]:
        """The expected kernels by width, to be asked for in the order of `draws`."""

    @abstractmethod
    def notes(self, setup: Setup, widths: Sequence[int]) -> list[str]:
        """What a reader of the comparison with `references` must know."""

    def inputs(self, setup: Setup, module: nn.Module, rows: Tensor) -> Tensor:
        """Flat rows, as a module from `build` takes them."""
        return rows.to(setup.device, module_dtype(setup))


def module_dtype(setup: Setup) -> torch.dtype:
    """A module has no pilot to show that less than float64 is safe, so `auto` stays there."""
    return torch.float64 if setup.precision in ("auto", "float64") else torch.float32
