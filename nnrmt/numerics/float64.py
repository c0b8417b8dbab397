"""Moved to `nnrmt.numerics.tensors`."""

from nnrmt.numerics.tensors import as_float64 as as_float64
from nnrmt.numerics.tensors import float64_device as float64_device
