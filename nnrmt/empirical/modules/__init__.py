"""The empirical kernels of any `nn.Module`.

ntk, ck         the public functions; `arguments` checks what they are given
blocking        the kernel, from blocks that fit the memory budget
gradients       the route of each parameter: the tape if it can be proven, or else `jacobian`
tape            records the calls for which `rules` has a formula; `factors` applies the formulas
features        per-sample gradients, whole or factored, and their inner products
linear          their large products, on the fast CPU back end
independence    the check that a sample's result does not depend on the rest of its batch
function        the model as a pure function, watched by `guard` and `rowwise`
"""

from nnrmt.empirical.modules.ck import empirical_ck
from nnrmt.empirical.modules.ntk import empirical_ntk, empirical_ntk_by_layer

__all__ = ["empirical_ck", "empirical_ntk", "empirical_ntk_by_layer"]
