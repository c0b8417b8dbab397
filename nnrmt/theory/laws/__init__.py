"""Spectral laws as objects, with NumPy in and out as in scipy.stats."""

from nnrmt.theory.laws.law import Law, ks_distance
from nnrmt.theory.laws.marchenko_pastur import DeformedMarchenkoPastur, MarchenkoPastur
from nnrmt.theory.laws.semicircle import DeformedSemicircle

__all__ = ["DeformedMarchenkoPastur", "DeformedSemicircle", "Law", "MarchenkoPastur", "ks_distance"]
