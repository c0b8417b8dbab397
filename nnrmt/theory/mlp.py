"""The theory of `nnrmt.MLP`, whose hidden layers all have one width."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from nnrmt.activations import Activation
from nnrmt.errors import AccuracyError
from nnrmt.theory.assumptions import is_normalised
from nnrmt.theory.base import UNKNOWN, Prediction
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.dense import DenseTheory
from nnrmt.theory.depth import MOST_ERROR, checked_laws
from nnrmt.theory.kernels import chain_kernels
from nnrmt.theory.laws import Law
from nnrmt.theory.linear_width import thetas
from nnrmt.theory.reference import Reference
from nnrmt.theory.tracy_widom import at_edge

_DEEPEST = 12  # the last hidden layer with a law: each costs as much as all those below it


@dataclass(eq=False)
class MlpTheory(DenseTheory):
    activation: Activation
    depth: int = 1
    weight_std: float = 1.0
    bias_std: float = 0.0
    _nested: dict[int, list[Law]] = field(default_factory=dict, init=False)

    def chain(self, width: int) -> Chain:
        def layer(outputs: int, fan: int, activation: Activation | None) -> Dense:
            gain, bias = fan * self.weight_std**2, self.bias_std**2
            return Dense(outputs, gain, bias, gain, bias, activation)

        fans = [self.x.shape[1], *[1] * (self.depth - 1)]  # only the input is not scaled down
        hidden = tuple(layer(width, fan, self.activation) for fan in fans)
        return Chain(hidden, layer(1, 1, None), ck_scale=1.0)

    def infinite(self, width: int, test: bool = False) -> Reference:
        return Reference(self._square, self._cross if test else {})

    def law(self, kernel: str, width: int) -> Law | None:
        if self._is_too_deep(kernel):
            return None
        return self._nested_law(kernel, width) or super().law(kernel, width)

    def predict(
        self, kernel: str, quantity: str, widths: Sequence[int], between: Sequence[int] = ()
    ) -> dict[int, Prediction]:
        if self._is_too_deep(kernel):
            return {}
        if quantity not in ("lambda_max", "effective_rank"):
            return super().predict(kernel, quantity, widths, between)
        laws = {width: self._nested_law(kernel, width) for width in widths}
        return {w: self._of_bulk(law, kernel, quantity) for w, law in laws.items() if law}

    def _is_too_deep(self, kernel: str) -> bool:
        if too_deep := kernel.startswith("ck_") and int(kernel[3:]) > _DEEPEST:
            self.note(f"The inner layers beyond ck_{_DEEPEST} have no prediction: it is too slow.")
        return too_deep

    def _of_bulk(self, law: Law, kernel: str, quantity: str) -> Prediction:
        """Outliers lie above the law if σ has an even part, or the rows a common direction."""
        if thetas(self.activation).theta3 or self.geometry.spectrum[-1] > 1.2 * self._bulk_of_rows:
            self.note(
                "No prediction of the CKs' lambda_max and effective_rank: they depend on outliers, "
                "which the law at depth leaves out."
            )
            return UNKNOWN
        if quantity == "effective_rank":
            return Prediction(len(self.x) * law.moment(1) ** 2 / law.moment(2))
        left, edge = law.pieces()[-1]
        depth = 1e-3 * (edge - left)
        steepness = math.pi * float(law.pdf(edge - depth)) / math.sqrt(depth)
        return Prediction(*at_edge(edge, steepness, len(self.x), side=1))

    def _nested_law(self, kernel: str, width: int) -> Law | None:
        """The closed form of `deep_ck_laws`, for the layers up to which its own check passes."""
        is_plain = (self.weight_std, self.bias_std) == (1, 0) and is_normalised(self.activation)
        if not (kernel.startswith("ck") and is_plain and self.x.any()):
            return None
        if width not in self._nested:
            laws = self._nested[width] = []
            widths = [width] * min(self.depth, _DEEPEST)
            with contextlib.suppress(AccuracyError):  # the deeper layers take the full equations
                for law, error in checked_laws(self.activation, self.x, widths):
                    if error > MOST_ERROR:
                        break
                    law.support()
                    laws.append(law)
        layer, laws = int(kernel[3:] or self.depth), self._nested[width]
        return laws[layer - 1] if layer <= len(laws) else None

    @property
    def _bulk_of_rows(self) -> float:
        """The top of the spectrum that isotropic rows of this size would have."""
        n, dim = self.x.shape
        return float(self.geometry.spectrum.mean()) * (1 + math.sqrt(n / dim)) ** 2

    @cached_property
    def _square(self) -> dict[str, Tensor]:
        return chain_kernels(self.chain(1), self.x, None, self.needs_ntk)

    @cached_property
    def _cross(self) -> dict[str, Tensor]:
        return chain_kernels(self.chain(1), self.x, self.x_test, self.needs_ntk)
