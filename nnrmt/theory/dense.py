"""`DenseTheory`: what holds at a finite width for any row of dense layers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from torch import Tensor

from nnrmt.theory.answers import Refusal
from nnrmt.theory.assumptions import notes_on
from nnrmt.theory.base import UNKNOWN, Prediction, Theory
from nnrmt.theory.chain import Chain
from nnrmt.theory.finite_width.budget import Budget
from nnrmt.theory.finite_width.curves import Answer, Curve
from nnrmt.theory.finite_width.edge_curve import EdgeCurve
from nnrmt.theory.finite_width.kernel import Kernel
from nnrmt.theory.finite_width.moments import Moments
from nnrmt.theory.finite_width.ridge_curve import RidgeCurve
from nnrmt.theory.finite_width.spectrum import LawCurve
from nnrmt.theory.laws import Law
from nnrmt.theory.ridge import Forecast


@dataclass(eq=False)
class DenseTheory(Theory):
    """A subclass gives `chain`, and so gains λ_min, the law and the ridge errors of its kernels."""

    _moments: Moments | None = field(default=None, init=False)
    _laws: dict[tuple[str, int], Law | None] = field(default_factory=dict, init=False)
    _dimensions: dict[tuple[str, float], dict[int, float]] = field(default_factory=dict, init=False)

    def chain(self, width: int) -> Chain | None:
        """The network of this width, if it is a row of dense layers."""
        return None

    def law(self, kernel: str, width: int) -> Law | None:
        if (kernel, width) not in self._laws:
            curve = LawCurve(self._ladder(kernel), self._budget)
            self._laws[kernel, width] = self._along(curve, kernel, [width]).get(width)
        return self._laws[kernel, width]

    def predict(
        self, kernel: str, quantity: str, widths: Sequence[int], between: Sequence[int] = ()
    ) -> dict[int, Prediction]:
        found = super().predict(kernel, quantity, widths, between)
        if quantity == "lambda_min":
            curve = EdgeCurve(self._ladder(kernel), self._budget)
            for width, (mean, std) in self._along(curve, kernel, widths, between).items():
                found[width] = found.get(width, UNKNOWN)._replace(value=mean, std=std)
        return found

    def forecasts(
        self,
        kernel: str,
        y: Tensor,
        ridge: float,
        widths: Sequence[int],
        between: Sequence[int] = (),
    ) -> dict[int, Forecast]:
        curve = RidgeCurve(self._ladder(kernel, test=True), self._budget, y, ridge)
        found = self._along(curve, kernel, widths, between, f" with ridge {ridge:g}")
        dimensions = self._dimensions.setdefault((kernel, ridge), {})
        dimensions |= dict.fromkeys(widths, UNKNOWN.value)
        dimensions |= {width: dimension for width, (_, dimension) in found.items()}
        return {width: forecast for width, (forecast, _) in found.items()}

    def effective_dimensions(
        self, kernel: str, ridge: float, widths: Sequence[int], between: Sequence[int] = ()
    ) -> dict[int, Prediction]:
        """They come with the forecasts, whatever the labels."""
        known = self._dimensions.setdefault((kernel, ridge), {})
        if missing := [width for width in widths if width not in known]:
            self.forecasts(kernel, self.x.new_ones(len(self.x), 1), ridge, missing, between)
        asked = known.keys() & {*widths, *between}
        return {width: Prediction(known[width]) for width in asked if known[width] >= 0}

    def _along(
        self,
        curve: Curve[Answer],
        kernel: str,
        widths: Sequence[int],
        between: Sequence[int] = (),
        where: str = "",
    ) -> dict[int, Answer]:
        """The curve's answers, with a note for each cause that left one of `widths` without."""
        if not widths or self.chain(max(widths)) is None:
            return {}
        found, name = curve.along(widths, between), "Ψ" if kernel == "psi" else kernel.upper()
        for quantity, objections in curve.refusals.items():
            self.note(*notes_on(objections, f"the {name}'s {quantity}{where}", widths))
        return found

    def _ladder(self, name: str, test: bool = False) -> Callable[[int], Kernel]:
        return partial(self._kernel, name, test)

    def _kernel(self, name: str, test: bool, width: int) -> Kernel:
        chain, moments = self.chain(width), self._moments
        if chain is None:
            raise Refusal("the model is not a row of dense layers", "at that width")
        if moments is None or not moments.serves(chain) or test > moments.has_test_rows:
            moments = self._moments = Moments(chain, self.x, self.x_test if test else self.x[:0])
        return Kernel.named(name, chain, moments)

    @cached_property
    def _budget(self) -> Budget:
        def warn(sentence: str) -> None:
            logging.getLogger("nnrmt").warning(sentence)  # now, while the run can still be stopped
            self.note(sentence)

        return Budget(self.is_thorough, warn)
