"""`model=two_layer`, whose kernels are streamed and whose theory is complete."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from nnrmt.activations import calculus_of
from nnrmt.architectures.base import Architecture, Draw, Draws, Footprint, Network
from nnrmt.data.task import Task
from nnrmt.empirical.precision import Margin, plan_precision
from nnrmt.empirical.stream import Kernels, Stream
from nnrmt.models import TwoLayerNet
from nnrmt.numerics.progress import progress_bar
from nnrmt.theory.two_layer import TwoLayerTheory


@dataclass(kw_only=True, eq=False)
class TwoLayer(Architecture):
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

    def theory(self, task: Task, seed: int) -> TwoLayerTheory:
        stretch = math.sqrt(self.weights.variance)
        x, x_test, compute = task.x * stretch, task.x_test * stretch, self.compute
        return TwoLayerTheory(
            x, x_test, compute.kernels, compute.is_thorough, self.activation, self.weights
        )

    def footprint(self, dim: int, width: int) -> Footprint:
        return Footprint(width * (dim + 1), width, 1)

    def require_one_layer(self, study: str) -> None:
        pass
