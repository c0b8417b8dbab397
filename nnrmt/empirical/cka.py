"""Centred kernel alignment: how alike two representations of the same samples are."""

import math
from collections.abc import Mapping
from typing import Any, overload

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import flag
from nnrmt.numerics.samples import is_finite
from nnrmt.numerics.tensors import CPU, as_float64

Kernel = Tensor | np.ndarray


@overload
def cka(kernel: Kernel, other: Kernel, unbiased: bool = False) -> float: ...
@overload
def cka(
    kernel: Mapping[str, Kernel], other: Mapping[str, Kernel] | None = None, unbiased: bool = False
) -> pd.DataFrame: ...


def cka(kernel: Any, other: Any = None, unbiased: bool = False) -> float | pd.DataFrame:
    """The cosine between two centred kernels of the same samples (Kornblith et al., 2019).

    It is 1 for features that differ by a rotation, a shift and a scale, and NaN for a kernel that
    is constant to within rounding.

    Args:
        kernel: An (n, n) kernel, or several by name, as `layer_kernels` gives them.
        other: Likewise; by default `kernel`. Names on either side give a table of all the pairs.
        unbiased: Whether to leave out each sample's product with itself (Song et al., 2012), which
            takes n ≥ 4. With more features than samples those products dominate, and the biased
            value is near 1 even for unrelated features. The unbiased one is then near 0.

    Raises:
        InputError: If the kernels are not symmetric matrices of one size.

    Examples:
        >>> import torch, nnrmt
        >>> a, b = torch.randn(2, 100, 10_000)
        >>> nnrmt.cka(a @ a.T, b @ b.T) > 0.98, abs(nnrmt.cka(a @ a.T, b @ b.T, True)) < 0.1
        (True, True)
    """
    flag("unbiased", unbiased)
    given = [kernel] if other is None else [kernel, other]
    sides = [
        {name: _centred(k, unbiased) for name, k in each.items()}
        for each in (side if isinstance(side, Mapping) else {"kernel": side} for side in given)
    ]
    if len(sizes := {len(k) for side in sides for k in side.values()}) != 1:
        raise InputError(
            f"The kernels have the sizes {sorted(sizes)}: use the same samples in all."
        )
    rows, columns = sides[0], sides[-1]
    cosines = [
        [float(a.flatten() @ b.to(a.device).flatten()) for b in columns.values()]
        for a in rows.values()
    ]
    if not any(isinstance(side, Mapping) for side in given):
        return cosines[0][0]
    return pd.DataFrame(cosines, index=list(rows), columns=list(columns))


def _centred(given: Kernel, unbiased: bool) -> Tensor:
    """The kernel less its rows' and columns' means, in float64 and with norm 1."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
        given = torch.tensor(given.copy(), device=CPU)
    if not isinstance(given, Tensor) or given.ndim != 2 or given.shape[0] != given.shape[1]:
        raise InputError("cka takes (n, n) kernels: for features h, pass h @ h.T.")
    n, least = len(given), 4 if unbiased else 2
    if n < least or not is_finite(given):
        raise InputError(f"cka takes finite kernels of at least {least} samples.")
    eps = torch.finfo(given.dtype if given.is_floating_point() else torch.float64).eps
    kernel = as_float64(given.detach())
    kernel = kernel / (float(kernel.abs().max()) or 1.0)
    if (kernel - kernel.T).abs().max() > max(1e-3, 4 * eps):
        raise InputError("cka takes symmetric kernels: for features h, pass h @ h.T.")
    if unbiased:
        kernel.fill_diagonal_(0)
    rounding, sums = 4 * eps * float(kernel.norm()), kernel.sum(1)
    count, pairs = (n - 2, (n - 1) * (n - 2)) if unbiased else (n, n**2)
    kernel -= (sums[:, None] + sums) / count - sums.sum() / pairs
    if unbiased:
        kernel.fill_diagonal_(0)
    norm = float(kernel.norm())
    return kernel / (norm if norm > rounding else math.nan)
