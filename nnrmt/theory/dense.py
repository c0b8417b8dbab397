"""`DenseTheory`: what holds at a finite width for any row of dense layers."""

from collections.abc import Sequence

from nnrmt.theory.base import Prediction, Theory
from nnrmt.theory.chain import Chain


class DenseTheory(Theory):
    def chain(self, width: int) -> Chain | None:
        """The network of this width, if it is a row of dense layers."""
        return None

    def predict(
        self, kernel: str, quantity: str, widths: Sequence[int], between: Sequence[int] = ()
    ) -> dict[int, Prediction]:
        return super().predict(kernel, quantity, widths, between)
