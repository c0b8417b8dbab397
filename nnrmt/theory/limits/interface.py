"""`limit_kernels`, and its result."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from nnrmt.errors import AccuracyWarning
from nnrmt.numerics.samples import Source
from nnrmt.numerics.tensors import warn_of_detaching
from nnrmt.theory.limits.limit import KERNELS, Limit
from nnrmt.theory.limits.sweep import in_dtype
from nnrmt.tracing.parameters import Selection
from nnrmt.tracing.selection import Select


@dataclass(frozen=True, eq=False, repr=False)
class LimitKernels:
    """A model's kernels at infinite width, each (n, n2), or None if it was not asked for.

    Attributes:
        ck: The limit of `empirical_ck`.
        ntk: The limit of `empirical_ntk`, summed over the outputs.
        nngp: E f(x)f(x′) of one output, over the initialisations.
        account: What was read: the layer, the name and the numbers of each operation.
    """

    ck: Tensor | None
    ntk: Tensor | None
    nngp: Tensor | None
    account: Sequence[tuple[str, str, str]]

    def __repr__(self) -> str:
        held = {name: kernel for name in KERNELS if (kernel := getattr(self, name)) is not None}
        shape = tuple(next(iter(held.values())).shape)
        wide = [max((len(line[column]) for line in self.account), default=0) for column in (0, 1)]
        table = [f"  {a:{wide[0]}}  {b:{wide[1]}}  {c}".rstrip() for a, b, c in self.account]
        return "\n".join([f"Infinite-width {', '.join(held)} of shape {shape}, from", *table])


def limit_kernels(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    layer: str | None = None,
    *,
    kernels: Sequence[str] = KERNELS,
    select: Select = None,
    parameters: Selection = None,
    memory: float = 1e9,
) -> LimitKernels:
    """The CK, the NTK and the NNGP kernel of your own model at infinite width.

    It follows the operations that the model calls, and takes each tensor of weights or biases for
    independent centred Gaussians whose variance is its mean square. A linear layer of fan-in F then
    maps a covariance C to F·v_w·C + v_b, and an activation σ maps it to E σ(u)σ(u′). Each F keeps
    its real value, so the results compare directly with `empirical_ck` and `empirical_ntk`.
    docs/limits.md lists the layers.

    Args:
        model: As it was initialised, and in eval mode. It is not changed.
        x: n samples, in any form that `empirical_ntk` takes. The kernels have its device and dtype.
        x2: n2 samples of the same shape; by default `x`.
        layer: The module whose output gives the CK; by default the last linear layer's input does.
        kernels: Those to compute. The CK alone needs no derivative, and no rule for later layers.
        select: Picks the tensor from what the model returns.
        parameters: Those that train; by default all that require grad.
        memory: About how many bytes to use, besides the results and a few numbers for each layer,
            sample and position.

    Returns:
        An object with the (n, n2) tensors `ck`, `ntk` and `nngp`. Printed, it shows what was read.

    Raises:
        InputError: If the rules do not hold, as for tied or trained weights, max pooling or
            attention. The message names the layer and the remedy.

    Warns:
        AccuracyWarning: If they hold only roughly, as for uniform weights on one or two inputs.

    Examples:
        >>> import torch, nnrmt
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(20, 4000), nn.Tanh(), nn.Linear(4000, 1))
        >>> x = torch.randn(5, 20)
        >>> limit, drawn = nnrmt.limit_kernels(model, x).ntk, nnrmt.empirical_ntk(model, x)
        >>> bool((drawn - limit).norm() < 0.1 * limit.norm())
        True
    """
    limit = Limit(model, x, x2, layer, kernels=kernels, select=select, parameters=parameters)
    sets = zip(("x", "x2"), limit.inputs.sets, strict=False)
    warn_of_detaching("the kernel", **{name: samples.parts[0].tensors for name, samples in sets})
    for caveat in limit.caveats:
        warnings.warn(caveat, AccuracyWarning, stacklevel=2)
    found, dtype, device = (
        limit.cross(memory),
        limit.inputs.result_dtype,
        limit.inputs.result_device,
    )
    ck, ntk, nngp = (in_dtype(found.pop(k), dtype, device) if k in found else None for k in KERNELS)
    return LimitKernels(ck, ntk, nngp, limit.account)
