"""The empirical kernels as operators, which never hold an n × n matrix.

kernels         the public functions, which cut the samples into tiles
tiled           the operator F Gᵀ, from tiles of features that are kept or made again
products        Fᵀ v and F w for one feature, whole or factored
"""

from nnrmt.empirical.modules.operators.kernels import ck_operator, ntk_operator

__all__ = ["ck_operator", "ntk_operator"]
