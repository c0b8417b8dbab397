"""`stream_kernels`, the public face of the streaming path."""

from collections.abc import Iterator, Sequence

import torch

from nnrmt.activations import ActivationLike, as_activation
from nnrmt.empirical.precision import plan_precision
from nnrmt.empirical.stream import Kernels, Stream
from nnrmt.numerics.checks import flag, one_of, several, whole
from nnrmt.numerics.entries import Entries, as_entries
from nnrmt.numerics.products import BACKENDS, PRECISIONS
from nnrmt.numerics.tensors import Rows, as_rows


def stream_kernels(
    activation: ActivationLike,
    x: Rows,
    widths: Sequence[int],
    seed: int = 0,
    ntk: bool = False,
    *,
    x2: Rows | None = None,
    weights: Entries | str = "gaussian",
    precision: str | None = None,
    backend: str = "auto",
    block: int | None = None,
) -> Iterator[Kernels]:
    """The kernels of a two-layer network at many widths, in memory that does not grow with them.

    They are those of `TwoLayerNet(dim, width, activation, seed)`, narrowest first, from one pass
    over the neurons. Each has its `.width`, and `.ck` = σ(XWᵀ)σ(XWᵀ)ᵀ/width of shape (n, n).

    Args:
        activation: σ. A name or a function is centred and rescaled, as `Activation` does.
        x: samples of shape (n, dim). The kernels have its dtype and its device.
        widths: the widths at which to stop and yield.
        seed: fixes the neurons.
        ntk: whether to fill in `.ntk` and `.psi` as well as `.ck`.
        x2: other samples, whose kernels with x go in `.cross`.
        weights: the law of the entries of W and a.
        precision: "float64", "float32", "half", or "auto" for the fastest whose rounding stays
            below 1% of the sampling noise. By default, that of x.
        backend: "torch" or "onednn", for float32 products on a CPU. "auto" times both, once, if
            the work is large enough to repay that.
        block: how many neurons are multiplied at once. It changes the result only by rounding.

    Examples:
        >>> import torch, nnrmt
        >>> narrow, wide = nnrmt.stream_kernels("relu", torch.eye(3), widths=[100, 100_000])
        >>> wide.width, float((wide.ck - torch.eye(3)).abs().max()) < 0.03
        (100000, True)
    """
    x = as_rows(x)
    widths, seed = several("widths", widths, whole), whole("seed", seed, least=0)
    stream = Stream(
        as_activation(activation),
        x,
        None if x2 is None else as_rows(x2, "x2", x.shape[1]).to(x),
        flag("ntk", ntk),
        as_entries(weights),
        one_of("backend", backend, BACKENDS),
        None if block is None else whole("block", block),
    )
    if precision is None:
        precision = "float64" if x.dtype == torch.float64 else "float32"
    if one_of("precision", precision, ("auto", *PRECISIONS)) != "auto":
        return stream.run(dict.fromkeys(widths, precision), seed)
    plan = plan_precision(stream, widths, "auto", ("ck", "ntk") if ntk else ("ck",))
    return stream.run(plan.precisions, seed)
