"""Moved to `nnrmt.numerics.quadrature`."""

from nnrmt.numerics.quadrature import Function as Function
from nnrmt.numerics.quadrature import Piecewise as Piecewise
from nnrmt.numerics.quadrature import find_breaks as find_breaks
from nnrmt.numerics.quadrature import gaussian_radius as gaussian_radius
