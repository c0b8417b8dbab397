"""The NTK as a node of the caller's autograd graph, from whole Jacobians."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nnrmt.empirical.modules.gradients import Gradients
from nnrmt.empirical.modules.jacobian import Jacobians
from nnrmt.numerics.samples import Samples


def attached_kernels(gradients: Gradients, x: Samples, x2: Samples) -> dict[str, Tensor]:
    """Each layer's kernel, (n, r, n2, r), with n2 = 1 for the diagonal."""
    function, pairing = gradients.function.variant(attached=True), gradients.pairing
    jacobians = Jacobians(function, list(function.leaves))

    def of(samples: Samples) -> dict[str, Tensor]:
        gradients.survey(samples)
        parts = []
        for batch in samples.parts:
            k = gradients.checked_outputs(batch)
            parts.append(jacobians(batch, torch.eye(k, dtype=function.dtype, device=x.device)))
        whole = {name: torch.cat([part[name] for part in parts]) for name in function.leaves}
        return {name: j if pairing.full else j.view(len(j), 1, -1) for name, j in whole.items()}

    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
        left = of(x)
        right = left if x2 is x else of(x2)
    formula = "irp,isp->irs" if pairing.diagonal else "irp,jsp->irjs"
    terms = defaultdict(list)
    for name, layer in gradients.layers.items():
        term = torch.einsum(formula, left[name], right[name])
        terms[layer].append(term.unsqueeze(2) if pairing.diagonal else term)
    return {layer: sum(found[1:], found[0]) for layer, found in terms.items()}
