"""Moved to `nnrmt.numerics.products`."""

from nnrmt.numerics.products import GramSum as GramSum
from nnrmt.numerics.products import gram as gram
from nnrmt.numerics.products import lower_tiles as lower_tiles
from nnrmt.numerics.products import mirror_ as mirror_
