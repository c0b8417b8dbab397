"""The refusals of a prediction whose `Kernel` fails a check, each with its cause."""

import math

from nnrmt.theory.answers import require


def require_calm(scatter: float, most: float) -> None:
    """The equations average over the neurons, so no few of them may decide the kernel."""
    cause = "the kernel varies too much between draws, in the directions that decide it"
    require(scatter <= most, cause, f"by {math.sqrt(scatter):.0%}")


def require_sure(guesswork: float, most: float) -> None:
    cause = "a narrow inner layer limits the NTK, in a way that the equations only estimate"
    require(guesswork <= most, cause, f"{guesswork:.0%} of it is at stake")


def require_gaussian(displacement: float, most: float) -> None:
    cause = (
        "the first layer's weights or biases are not Gaussian, which moves the kernel's weak "
        "directions at any width; nn.init.normal_ on both avoids it"
    )
    require(displacement <= most, cause, f"by {displacement:.0%} or more")


def require_shared(missed_loss: float, most: float) -> None:
    cause = "some rows are so close that only a few neurons' slopes tell them apart"
    require(missed_loss <= most, cause, f"the equations miss a loss of {missed_loss:.0%}")
