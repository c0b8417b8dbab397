"""The rules for C and T, one class for each kind of node.

They are those of Lee et al. (2018), Jacot et al. (2018), Novak et al. (2019), Arora et al. (2019)
and Yang (2020), with the widths at their real values, as in Sohl-Dickstein et al. (2020).
"""

from nnrmt.theory.limits.rules.activation import Curves, Entrywise
from nnrmt.theory.limits.rules.arithmetic import Product, Scale, Shift, Sum, Weights
from nnrmt.theory.limits.rules.leaves import Rows, Statistic, Tokens
from nnrmt.theory.limits.rules.positions import Blend, Gather, Pool, Taps

__all__ = [
    "Blend",
    "Curves",
    "Entrywise",
    "Gather",
    "Pool",
    "Product",
    "Rows",
    "Scale",
    "Shift",
    "Statistic",
    "Sum",
    "Taps",
    "Tokens",
    "Weights",
]
