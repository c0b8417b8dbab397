"""Moved."""

from nnrmt.empirical.two_layer import Kernels as Kernels
from nnrmt.empirical.two_layer import Stream as Stream
