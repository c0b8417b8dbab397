"""The empirical kernels of any `nn.Module`.

ntk, ck         the public functions
arguments       what the caller passed, checked
function        the model as a pure function; `guard` refuses what would make it impure
independence    the check that a sample's result does not depend on the rest of its batch
blocking        the kernel from blocks that fit the memory budget
gradients       the route of each parameter: `tape` and `rules`, or else `jacobian`
features        per-sample gradients, whole or factored, and their inner products
"""

from nnrmt.empirical.modules.ck import empirical_ck
from nnrmt.empirical.modules.ntk import empirical_ntk, empirical_ntk_by_layer

__all__ = ["empirical_ck", "empirical_ntk", "empirical_ntk_by_layer"]
