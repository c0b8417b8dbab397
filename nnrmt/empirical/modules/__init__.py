"""The empirical kernels of any `nn.Module`, which `nnrmt.tracing` runs.

ntk, ck         the dense kernels
operators       the same kernels, known by their products
blocking        the kernel, from blocks that fit the memory budget
differentiable  the kernel as a node of the caller's autograd graph
gradients       the route of each parameter: the tape if it can be proven, or else `jacobian`
tape            records the `calls` for which `rules` has a formula; `factors` applies the formulas
layout          which sample each row of a recorded call belongs to
features        per-sample gradients, whole or factored, and their inner products
joining         the features of several batches as one
linear          their large products, on the fast CPU back end
"""

from nnrmt.empirical.modules.ck import empirical_ck
from nnrmt.empirical.modules.ntk import empirical_ntk, empirical_ntk_by_layer

__all__ = ["empirical_ck", "empirical_ntk", "empirical_ntk_by_layer"]
