"""The activation σ and its Gaussian constants."""

from nnrmt.activations.activation import (
    Activation,
    ActivationLike,
    as_activation,
    as_floating,
    calculus_of,
)

__all__ = ["Activation", "ActivationLike", "as_activation", "as_floating", "calculus_of"]
