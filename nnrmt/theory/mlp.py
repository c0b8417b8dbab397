"""The theory of `nnrmt.MLP`, whose hidden layers all have one width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from nnrmt.activations import Activation
from nnrmt.theory.assumptions import activation_objections, is_normalised
from nnrmt.theory.base import Prediction
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.dense import DenseTheory
from nnrmt.theory.depth import deep_ck_laws
from nnrmt.theory.kernels import expected_kernels
from nnrmt.theory.laws import Law
from nnrmt.theory.linear_width import thetas
from nnrmt.theory.reference import Reference, by_name


@dataclass(eq=False)
class MlpTheory(DenseTheory):
    activation: Activation
    depth: int = 1
    weight_std: float = 1.0
    bias_std: float = 0.0
    _laws: dict[int, dict[str, Law]] = field(default_factory=dict, init=False)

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
        if kernel.startswith("ck") and width not in self._laws:
            self._laws[width] = self._laws_at_depth(width)
        return self._laws.get(width, {}).get(kernel)

    def predict(
        self, kernel: str, quantity: str, widths: Sequence[int], between: Sequence[int] = ()
    ) -> dict[int, Prediction]:
        found = super().predict(kernel, quantity, widths, between)
        for width in widths:
            if law := self._laws.get(width, {}).get(kernel):
                known = found.get(width, Prediction())
                found[width] = known._replace(value=self._of_law(law, quantity))
        return found

    def _of_law(self, law: Law, quantity: str) -> float:
        """The law gives the bulk alone: a quadratic part of σ adds outliers above it."""
        match quantity:
            case "lambda_min":
                return law.extremes()[0]
            case "lambda_max" if not thetas(self.activation).theta3:
                return law.support()[1]
            case "effective_rank":
                return len(self.x) * law.moment(1) ** 2 / law.moment(2)
        return math.nan

    def _laws_at_depth(self, width: int) -> dict[str, Law]:
        objections = self.geometry.objections()
        if not is_normalised(self.activation):
            objections += activation_objections(self.activation)
        if (self.weight_std, self.bias_std) != (1, 0):
            objections.append("it needs weights of variance 1 and no biases")
        if objections:
            self.note(f"The CK's law at depth does not apply: {', and '.join(objections)}.")
            return {}
        laws = deep_ck_laws(self.activation, self.x, [width] * self.depth)
        return dict(zip([*(f"ck_{k}" for k in range(1, self.depth)), "ck"], laws, strict=True))

    @cached_property
    def _square(self) -> dict[str, Tensor]:
        return by_name(expected_kernels(self.activation, self.x, None, self.depth, self.needs_ntk))

    @cached_property
    def _cross(self) -> dict[str, Tensor]:
        rows = self.x, self.x_test
        return by_name(expected_kernels(self.activation, *rows, self.depth, self.needs_ntk))
