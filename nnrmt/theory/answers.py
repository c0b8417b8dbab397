"""What the theory is asked, and what it gives: an answer with its method, or a refusal."""

import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from nnrmt.theory.benigni_peche import RandomRows
    from nnrmt.theory.dynamics import Descent


class Refusal(Exception):
    """A formula does not hold for this network, these rows or this width, so it gives no value.

    Attributes:
        cause: A clause that says why, and what to do if anything helps. It is the same at every
            width, so that one note can speak for them all.
        evidence: The number that failed the check, in words, if there is one.
    """

    def __init__(self, cause: str, evidence: str = "") -> None:
        super().__init__(f"{cause} ({evidence})" if evidence else cause)
        self.cause, self.evidence = cause, evidence


def require(holds: bool | np.bool_, cause: str, evidence: str = "") -> None:
    """Refuses, unless an assumption holds."""
    if not holds:
        raise Refusal(cause, evidence)


class NoTheory(Refusal):
    """The network as a whole is outside the theory, whatever the quantity that was asked for."""


class Question(NamedTuple):
    """One cell of a study's table, but for its width.

    Attributes:
        kernel: "ck", "ntk", "psi", or "ck_1", "ck_2", … for the inner layers.
        quantity: Its name in the table, or the name of a law.
        column: "predicted" asks for the mean at the real width, and "limit" for the limit.
        labels: Those of the training rows, of shape (n, k).
        ridge: λ, for a quantity of ridge regression.
        teacher: The signal and the noise, if the labels are a linear function of isotropic rows.
        centring: The matrix that is taken from the kernel, for a quantity of its fluctuation.
        is_asymptotic: Whether a `limit` of λ_min may take n and dim large too, as the width is.
        descent: The steps and the rate, for a quantity of training. Without it the question is
            about the network at initialisation.
        rows: The law of the rows, if each trial draws new ones.
        targets: The test rows' labels, with the columns of `labels`.
        rank: For `eigenvalue` and `label_share`, the place from the top, counted from 1.
    """

    kernel: str
    quantity: str
    column: Literal["predicted", "limit"] = "predicted"
    labels: Tensor | None = None
    ridge: float | None = None
    teacher: tuple[float, float] | None = None
    centring: str = "exact"
    is_asymptotic: bool = False
    descent: "Descent | None" = None
    rows: "RandomRows | None" = None
    targets: Tensor | None = None
    rank: int | None = None

    @property
    def of_limit(self) -> "Question":
        return self._replace(column="limit")


class Answer(NamedTuple):
    """A number, an `Extreme`, a law or a `Forecast`, and the name of the method that gave it."""

    value: Any
    method: str


class Prediction(NamedTuple):
    """A quantity's mean at this very size, one trial's deviation from it, and its limit."""

    value: float = math.nan
    std: float = math.nan
    limit: float = math.nan


UNKNOWN = Prediction()
