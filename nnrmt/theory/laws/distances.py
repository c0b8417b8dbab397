"""Moved to `nnrmt.theory.laws.law`."""

from nnrmt.theory.laws.law import distance_between as distance_between
from nnrmt.theory.laws.law import distances_when_shifted as distances_when_shifted
from nnrmt.theory.laws.law import ks_distance as ks_distance
