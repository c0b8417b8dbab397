"""The built-in networks: `model=two_layer`, `model=mlp` and `model=cnn`."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from torch import Tensor, nn

from nnrmt.activations import calculus_of
from nnrmt.architectures.base import Architecture, Draw, Draws, Footprint, Network
from nnrmt.architectures.modules import ModuleArchitecture, given_shape
from nnrmt.architectures.traced import TracedArchitecture
from nnrmt.data.task import Task
from nnrmt.empirical.two_layer import Kernels, Margin, Stream, plan_precision
from nnrmt.errors import InputError
from nnrmt.models import CNN, MLP, POOLINGS, TwoLayerNet
from nnrmt.numerics.checks import non_negative, one_of, positive, whole
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.samples import Samples
from nnrmt.theory.chain import Chain
from nnrmt.theory.limits import Limit
from nnrmt.theory.predictor import Description


@dataclass(kw_only=True, eq=False)
class TwoLayer(Architecture):
    """The network of the papers, whose kernels are streamed over its neurons."""

    name = "two_layer"
    is_streamed = True

    def __post_init__(self) -> None:
        if self.compute.needs_ntk:
            calculus_of(self.activation).require_derivative()

    @contextlib.contextmanager
    def build(self, task: Task, width: int, seed: int) -> Iterator[Network]:
        dim, device, dtype = task.x.shape[1], self.compute.device, self.compute.dtype
        net = TwoLayerNet(dim, width, self.activation, seed, weights=self.weights, device=device)
        yield Network(net.to(dtype), task.x.to(device, dtype), task.x_test.to(device, dtype))

    def draws(
        self,
        task: Task,
        widths: Sequence[int],
        seeds: Sequence[int],
        *,
        test: bool = False,
        hidden: bool = False,
        margin: Margin | None = None,
    ) -> Draws:
        compute = self.compute
        x, x_test = task.x.to(compute.device), task.x_test.to(compute.device) if test else None
        stream = Stream(
            self.activation, x, x_test, compute.needs_ntk, self.weights, compute.backend
        )
        margin = margin or (lambda kernel, width: math.inf)
        plan = plan_precision(stream, widths, compute.precision, compute.kernels, margin)

        def named(kernels: Kernels | None) -> dict[str, Tensor]:
            return {name: getattr(kernels, name) for name in compute.kernels if kernels}

        def each() -> Iterator[Draw]:
            total = len(seeds) * max(widths)
            with progress_bar(total, "kernels", "neurons", compute.progress) as bar:
                for trial, seed in enumerate(seeds):
                    for kernels in stream.run(plan.precisions, seed, bar.update):
                        yield Draw(trial, kernels.width, named(kernels), named(kernels.cross))

        return Draws(each(), str(plan), plan.errors)

    def description(self, task: Task, seed: int) -> Description:
        return _of_chains(partial(self._chain, task.x.shape[1]), task, self.compute.kernels)

    def notes(self) -> list[str]:
        if self.weights.kurtosis == 3:
            return []
        return [
            f"Φ assumes Gaussian weights, and these are {self.weights.name}: `limit` is "
            "approximate, and a kernel's distance to Φ does not fall to 0."
        ]

    def footprint(self, dim: int, width: int) -> Footprint:
        return Footprint(width * (dim + 1), width, 1)

    def paper_network(self, dim: int, width: int, study: str) -> Chain:
        return self._chain(dim, width)

    def _chain(self, dim: int, width: int) -> Chain:
        return Chain.two_layer(dim, width, self.activation, self.weights)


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

    def paper_network(self, dim: int, width: int, study: str) -> Chain:
        if (self.depth, self.weight_std, self.bias_std, self.checkpoint) != (1, 1, 0, None):
            return super().paper_network(dim, width, study)
        return self._chain(dim, width)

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

    def _description(self, task: Task, seed: int) -> Description:
        return _of_chains(partial(self._chain, task.x.shape[1]), task, self.compute.kernels)

    def _chain(self, dim: int, width: int) -> Chain:
        widths = [width] * self.depth
        return Chain.mlp(dim, widths, self.activation, self.weight_std, self.bias_std)

    def _kernel(self, name: str, network: Network, x2: Tensor | Samples | None) -> Tensor:
        net, x = cast(MLP, network.module), cast(Tensor, network.x)
        return (net.ck if name == "ck" else net.ntk)(x, cast(Tensor | None, x2))

    def _earlier_layers(self, network: Network) -> dict[str, Tensor]:
        net, x = cast(MLP, network.module), cast(Tensor, network.x)
        layers = range(1, self.depth) if "ck" in self.compute.kernels else ()
        return {f"ck_{layer}": net.ck(x, layer=layer).double() for layer in layers}


@dataclass(kw_only=True, eq=False)
class Cnn(TracedArchitecture):
    """`depth` convolutions of `width` channels."""

    name = "cnn"
    common_width = 64
    depth: int
    pooling: str
    input_shape: Sequence[int] | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.depth = whole("model.depth", self.depth)
        one_of("model.pooling", self.pooling, POOLINGS)

    def footprint(self, dim: int, width: int) -> Footprint:
        return Footprint(width * (dim + 9 * (self.depth - 1) * width), self.depth * width * dim)

    def _limit(
        self, task: Task, width: int, seeds: list[int], layers: Mapping[str, int] | None
    ) -> Limit:
        """The variances are known to be 1, so the draw that is read gets exactly those."""
        with self.build(task, width, seeds[0]) as (module, x, x_test, *_):
            for parameter in module.parameters():
                parameter.data /= parameter.data.square().mean().sqrt()
            x2 = x_test if len(x_test) else None
            return Limit(module, x, x2, kernels=self.compute.kernels, layers=layers)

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


def _of_chains(chain: Callable[[int], Chain], task: Task, kernels: Sequence[str]) -> Description:
    """In the NTK parametrisation, any one width gives the limit of them all."""
    x_test = task.x_test if len(task.x_test) else None

    def limit(width: int, layers: Mapping[str, int] | None = None) -> Limit:
        return Limit.of_chain(chain(width), task.x, x_test, kernels, layers)

    return Description(limit, 1)
