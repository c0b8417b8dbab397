"""`model=two_layer`, whose kernels are streamed and whose theory is complete."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from torch import nn

from nnrmt.activations import calculus_of
from nnrmt.empirical.precision import Margin, plan_precision
from nnrmt.empirical.stream import Kernels, Stream
from nnrmt.models import TwoLayerNet
from nnrmt.numerics.progress import progress_bar
from nnrmt.studies.models.base import Draws, Model, Reference, module_dtype

if TYPE_CHECKING:
    from nnrmt.studies.setup import Setup


class TwoLayer(Model):
    name = "two_layer"
    is_dense = True

    def check(self, setup: Setup) -> None:
        if setup.needs_ntk:
            calculus_of(setup.activation).require_derivative()

    def build(self, setup: Setup, width: int, seed: int) -> nn.Module:
        dim, weights = setup.task.x.shape[1], setup.weights
        net = TwoLayerNet(dim, width, setup.activation, seed, weights=weights, device=setup.device)
        return net.to(module_dtype(setup))

    def draws(
        self, setup: Setup, widths: Sequence[int], test: bool = False, margin: Margin | None = None
    ) -> Draws:
        x, x_test = setup.task.x.to(setup.device), setup.task.x_test.to(setup.device)
        stream = Stream(
            setup.activation,
            x,
            x_test if test else None,
            setup.needs_ntk,
            setup.weights,
            setup.backend,
        )
        margin = margin or (lambda kernel, width: math.inf)
        plan = plan_precision(stream, widths, setup.precision, setup.kernels, margin)

        def trials() -> Iterator[tuple[int, Kernels]]:
            total = setup.trials * max(widths)
            with progress_bar(total, "kernels", "neurons", setup.progress) as bar:
                for trial in range(setup.trials):
                    for kernels in stream.run(
                        plan.precisions, setup.weight_seed(trial), bar.update
                    ):
                        yield trial, kernels

        return Draws(trials(), str(plan), plan.errors)

    def references(self, setup: Setup, test: bool = False) -> Callable[[int], Reference]:
        theory = setup.theory
        reference = Reference.exact(theory.square, theory.cross if test else None, setup.device)
        return lambda width: reference

    def notes(self, setup: Setup, widths: Sequence[int]) -> list[str]:
        notes = []
        if reasons := ", and ".join(setup.theory.objections()):
            notes.append(f"`limit` does not apply: {reasons}. `predicted` does not assume this.")
        if setup.needs_ntk and min(widths) < 2 * len(setup.task.x):
            notes.append(
                "The NTK's `predicted` takes its first-layer part Ψ as fixed, so it is loose below "
                "width 2n, and on data with few directions."
            )
        return notes + self.weight_notes(setup)

    def weight_notes(self, setup: Setup) -> list[str]:
        if setup.weights.kurtosis == 3:
            return []
        return [
            f"Φ assumes Gaussian weights, and these are {setup.weights.name}: `predicted` and "
            "`limit` are approximate, and a kernel's distance to Φ does not fall to 0."
        ]
