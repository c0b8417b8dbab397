"""Moved to `nnrmt.numerics.randomness`."""

from nnrmt.numerics.randomness import derive as derive
from nnrmt.numerics.randomness import gaussian as gaussian
from nnrmt.numerics.randomness import generator as generator
from nnrmt.numerics.randomness import seeded_globals as seeded_globals
