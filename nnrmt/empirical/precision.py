"""Moved."""

from nnrmt.empirical.two_layer import Margin as Margin
from nnrmt.empirical.two_layer import plan_precision as plan_precision
