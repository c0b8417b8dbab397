"""`model=mlp` and `model=cnn`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.models import CNN, MLP
from nnrmt.numerics.checks import whole
from nnrmt.studies.models.base import Reference
from nnrmt.studies.models.modules import ModuleModel, given_shape
from nnrmt.theory.kernels import expected_kernels

if TYPE_CHECKING:
    from nnrmt.studies.setup import Setup


@dataclass(kw_only=True)
class Mlp(ModuleModel):
    """`depth` hidden layers of one width. Its expected kernels are those of infinite width."""

    name = "mlp"
    is_dense = True
    depth: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.depth = whole("model.depth", self.depth)

    def references(self, setup: Setup, test: bool = False) -> Callable[[int], Reference]:
        of = functools.partial(
            expected_kernels, setup.activation, setup.task.x, depth=self.depth, ntk=setup.needs_ntk
        )
        reference = Reference.exact(of(), of(setup.task.x_test) if test else None, setup.device)
        return lambda width: reference

    def notes(self, setup: Setup, widths: Sequence[int]) -> list[str]:
        return [
            f"For model=mlp, `limit` comes from the infinite-width kernels at depth {self.depth}."
        ]

    def _initialise(self, setup: Setup, width: int, seed: int) -> nn.Module:
        dim = setup.task.x.shape[1]
        return MLP(dim, [width] * self.depth, setup.activation, seed, device=setup.device)

    def _ck(self, module: Any, x: Tensor, x2: Tensor | None) -> Tensor:
        return module.ck(x, x2)

    def _ntk(self, module: Any, x: Tensor, x2: Tensor | None) -> Tensor:
        return module.ntk(x, x2)


@dataclass(kw_only=True)
class Cnn(ModuleModel):
    """`depth` convolutions of `width` channels."""

    name = "cnn"
    depth: int = 2
    input_shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.depth = whole("model.depth", self.depth)

    def inputs(self, setup: Setup, module: nn.Module, rows: Tensor) -> Tensor:
        return super().inputs(setup, module, rows).reshape(len(rows), *self._shape(setup))

    def _initialise(self, setup: Setup, width: int, seed: int) -> nn.Module:
        widths = [width] * self.depth
        return CNN(self._shape(setup), widths, setup.activation, seed, device=setup.device)

    def _shape(self, setup: Setup) -> tuple[int, ...]:
        """(channels, height, width). A flat row is a square image if it can be, or else a line."""
        shape = given_shape(self.input_shape, setup) or setup.task.shape
        if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
            shape = (math.isqrt(shape[0]),) * 2
        if len(shape) > 3 or (
            len(shape) == 3 and not self.input_shape and shape[2] <= 4 < shape[0]
        ):
            raise InputError(
                f"model=cnn takes samples of shape (channels, height, width), not {shape}: "
                "save them so, or confirm the shape with model.input_shape."
            )
        return (1, 1, *shape)[-3:]
