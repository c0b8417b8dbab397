"""The options of `model=`. Each draws kernels, and describes its networks to the theory."""

from nnrmt.architectures.base import (
    Architecture,
    Compute,
    Draw,
    DrawnOperator,
    Draws,
    Network,
    NotApplicable,
)
from nnrmt.architectures.builtin import Cnn, Mlp, TwoLayer
from nnrmt.architectures.users import Factory, Fixed

__all__ = [
    "Architecture",
    "Cnn",
    "Compute",
    "Draw",
    "DrawnOperator",
    "Draws",
    "Factory",
    "Fixed",
    "Mlp",
    "Network",
    "NotApplicable",
    "TwoLayer",
]
