"""`model=mlp` and `model=cnn`."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from nnrmt.architectures.base import Footprint, Network
from nnrmt.architectures.modules import ModuleArchitecture, given_shape
from nnrmt.architectures.traced import TracedArchitecture
from nnrmt.data.task import Task
from nnrmt.errors import InputError
from nnrmt.models import CNN, MLP, POOLINGS
from nnrmt.numerics.checks import non_negative, one_of, positive, whole
from nnrmt.theory.limits import Limit
from nnrmt.theory.mlp import MlpTheory


@dataclass(kw_only=True, eq=False)
class Mlp(ModuleArchitecture):
    """`depth` hidden layers of one width."""

    name = "mlp"
    depth: int
    weight_std: float
    bias_std: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.depth = whole("model.depth", self.depth)
        self.weight_std = positive("model.weight_std", self.weight_std)
        self.bias_std = non_negative("model.bias_std", self.bias_std)

    def footprint(self, dim: int, width: int) -> Footprint:
        return Footprint(width * (dim + (self.depth - 1) * width), self.depth * width, self.depth)

    def _initialise(self, task: Task, width: int, seed: int) -> nn.Module:
        return MLP(
            task.x.shape[1],
            [width] * self.depth,
            self.activation,
            seed,
            weight_std=self.weight_std,
            bias_std=self.bias_std,
            device=self.compute.device,
        )

    def _theory(self, task: Task, seed: int) -> MlpTheory:
        asked = task.x, task.x_test, self.compute.kernels, self.compute.is_thorough
        return MlpTheory(*asked, self.activation, self.depth, self.weight_std, self.bias_std)

    def _kernel(self, name: str, network: Network, x2: Tensor | None) -> Tensor:
        net = cast(MLP, network.module)
        return (net.ck if name == "ck" else net.ntk)(network.x, x2)

    def _earlier_layers(self, network: Network) -> dict[str, Tensor]:
        net = cast(MLP, network.module)
        layers = range(1, self.depth) if "ck" in self.compute.kernels else ()
        return {f"ck_{layer}": net.ck(network.x, layer=layer).double() for layer in layers}


@dataclass(kw_only=True, eq=False)
class Cnn(TracedArchitecture):
    """`depth` convolutions of `width` channels."""

    name = "cnn"
    typical_width = 64
    depth: int
    pooling: str
    input_shape: Sequence[int] | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.depth = whole("model.depth", self.depth)
        one_of("model.pooling", self.pooling, POOLINGS)

    def footprint(self, dim: int, width: int) -> Footprint:
        return Footprint(width * (dim + 9 * (self.depth - 1) * width), self.depth * width * dim)

    @contextlib.contextmanager
    def limit(self, task: Task, width: int, seeds: list[int], test: bool) -> Iterator[Limit]:
        """Its variances are known to be 1, so the draw that is read gets exactly those."""
        with self.build(task, width, seeds[0]) as (module, x, x_test, _):
            for parameter in module.parameters():
                parameter.data /= parameter.data.square().mean().sqrt()
            yield Limit(module, x, x_test if test else None, kernels=self.compute.kernels)

    def _initialise(self, task: Task, width: int, seed: int) -> nn.Module:
        shape, widths, device = self._shape(task), [width] * self.depth, self.compute.device
        return CNN(shape, widths, self.activation, seed, pooling=self.pooling, device=device)

    def _fed(self, module: nn.Module, task: Task) -> Network:
        return self._shaped(module, task, self._shape(task), self.compute.dtype)

    def _shape(self, task: Task) -> tuple[int, ...]:
        """(channels, height, width). A flat row is a square image if it can be, or else a line."""
        shape = given_shape(self.input_shape, task) or task.shape
        if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
            shape = (math.isqrt(shape[0]),) * 2
        has_channels_last = len(shape) == 3 and not self.input_shape and shape[2] <= 4 < shape[0]
        if len(shape) > 3 or has_channels_last:
            raise InputError(
                f"model=cnn takes samples of shape (channels, height, width), not {shape}: "
                "save them so, or confirm the shape with model.input_shape."
            )
        return (1, 1, *shape)[-3:]
