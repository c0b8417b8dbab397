"""Moved to `nnrmt.activations.activation`."""

from nnrmt.activations.activation import BUILTIN as BUILTIN
from nnrmt.activations.activation import cos as cos
