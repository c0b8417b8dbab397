"""The options of `model=`. Each draws kernels, and names the theory that should foretell them."""

from nnrmt.architectures.base import (
    Architecture,
    Compute,
    Draw,
    Draws,
    Network,
    NotApplicable,
    Products,
)
from nnrmt.architectures.builtin import Cnn, Mlp
from nnrmt.architectures.two_layer import TwoLayer
from nnrmt.architectures.users import Factory, Fixed

__all__ = [
    "Architecture",
    "Cnn",
    "Compute",
    "Draw",
    "Draws",
    "Factory",
    "Fixed",
    "Mlp",
    "Network",
    "NotApplicable",
    "Products",
    "TwoLayer",
]
