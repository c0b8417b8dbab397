"""Moved."""

from nnrmt.empirical.operators import ck_operator as ck_operator
from nnrmt.empirical.operators import ntk_operator as ntk_operator
