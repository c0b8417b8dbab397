"""`Theory`: what a study may ask about a network on given rows. This one answers "unknown"."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from nnrmt.numerics.spectra import eigenvalues, rounding_floor
from nnrmt.theory.assumptions import Geometry
from nnrmt.theory.laws import Law
from nnrmt.theory.reference import Reference
from nnrmt.theory.ridge import Errors, Forecast


class Prediction(NamedTuple):
    """A quantity's mean at this very size, one trial's deviation from it, and its limit."""

    value: float = math.nan
    std: float = math.nan
    limit: float = math.nan


UNKNOWN = Prediction()
_RESOLVED = 1e-6  # of the diagonal: ten times the tolerance of the expected kernels' integrals
RidgeLimits = Callable[[str, float], Errors]  # by kernel and ridge


class CentredLaws(NamedTuple):
    """The laws of √(width/n)(K − EK), at this width (if it `holds`) and in the limit."""

    predicted: Law
    limit: Law
    holds: bool


@dataclass(eq=False)
class Theory:
    """It never sees a measurement. Where it declines to answer, it adds the cause to `notes`.

    x, x_test: flat rows, in float64 on the CPU.
    kernels: the names of the kernels that it will be asked about.
    is_thorough: whether to go beyond closed forms, to the solves that may take long.

    A method that takes `widths` leaves out those that it has no answer for. It also answers for
    the widths `between` them, which only smooth a figure, where that is cheap and with no notes.
    """

    x: Tensor
    x_test: Tensor
    kernels: tuple[str, ...]
    is_thorough: bool
    notes: list[str] = field(default_factory=list, init=False)
    _least: dict[tuple[str, int | None], float] = field(default_factory=dict, init=False)

    def note(self, *sentences: str) -> None:
        self.notes += [sentence for sentence in sentences if sentence not in self.notes]

    @property
    def needs_ntk(self) -> bool:
        return self.kernels != ("ck",)

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.x)

    def infinite(self, width: int, test: bool = False) -> Reference | None:
        """The exact kernels that a network of this width scatters around."""
        return None

    def reference(self, width: int, test: bool = False) -> Reference | None:
        """The exact kernels or, failing those, the best that there is to measure against."""
        return self.infinite(width, test)

    def approximation(self, kernel: str, centring: str) -> Tensor | None:
        """A simpler matrix that stands in for the expected kernel."""
        return None

    def law(self, kernel: str, width: int) -> Law | None:
        """The law of the kernel's eigenvalues. The hidden layers' CKs are "ck_1", "ck_2", …"""
        return None

    def centred_laws(self, kernel: str, width: int) -> CentredLaws | None:
        return None

    def predict(
        self, kernel: str, quantity: str, widths: Sequence[int], between: Sequence[int] = ()
    ) -> dict[int, Prediction]:
        """A quantity of the kernel alone, by its name in the table, or else "frobenius_norm"."""
        if quantity != "lambda_min":
            return {}
        return {width: Prediction(limit=self.least(kernel, width)) for width in widths}

    def forecasts(
        self,
        kernel: str,
        y: Tensor,
        ridge: float,
        widths: Sequence[int],
        between: Sequence[int] = (),
    ) -> dict[int, Forecast]:
        """What ridge regression on the labels y, of shape (n, k), does at each width."""
        return {}

    def effective_dimensions(
        self, kernel: str, ridge: float, widths: Sequence[int], between: Sequence[int] = ()
    ) -> dict[int, Prediction]:
        """Tr K(K + λ)⁻¹."""
        return {}

    def ridge_limits(self, teacher: tuple[float, float] | None) -> RidgeLimits | None:
        """Limits in n as well as width, or None if the limit is just the regression on `infinite`.

        `teacher` is the (signal, noise) of a linear target on isotropic rows, if the task is that.
        """
        return None

    def objections(self) -> list[str]:
        """Why the limits that assume more than a large width do not apply; nothing if they do."""
        return []

    def margin(self, kernel: str, width: int) -> float:
        """A size that λ_min stays above, which tells how much rounding is harmless."""
        return 0.0

    def least(self, kernel: str, width: int) -> float:
        """λ_min of the exact expected kernel, unless it is lost in the error of the integrals."""
        exact = self.infinite(width)
        if exact is None or kernel not in exact.square:
            return math.nan
        if (kernel, exact.width) not in self._least:
            values = eigenvalues(exact.square[kernel])
            least, floor = float(values[0]), rounding_floor(float(values[-1]), len(values))
            if floor < abs(least) < _RESOLVED * float(values.mean()):
                self.note(
                    f"The `limit` of a lambda_min is left empty: it is under {_RESOLVED:g} of the "
                    "kernel's diagonal, where the integrals no longer resolve it."
                )
                least = math.nan
            self._least[kernel, exact.width] = least
        return self._least[kernel, exact.width]
