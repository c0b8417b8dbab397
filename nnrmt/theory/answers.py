"""What the theory answers: a value with the name of its method, or a refusal with its cause."""

import numpy as np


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
