"""Moved to `nnrmt.numerics.randomness`."""

from nnrmt.numerics.randomness import ENTRY_LAWS as ENTRY_LAWS
from nnrmt.numerics.randomness import Entries as Entries
from nnrmt.numerics.randomness import Neurons as Neurons
from nnrmt.numerics.randomness import as_entries as as_entries
