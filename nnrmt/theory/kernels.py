"""The expected kernels of a row of dense layers, for any activation and rows of any norm."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnrmt.activations import Activation, ActivationLike, as_activation
from nnrmt.errors import InputError
from nnrmt.numerics.checks import whole
from nnrmt.numerics.tensors import Rows, as_rows
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.limits import rules
from nnrmt.theory.limits.graph import Node
from nnrmt.theory.limits.sweep import Sweep, Term, in_dtype


class ExpectedKernels(NamedTuple):
    """Φ and Ψ between x and x2, and Φ(x2_j, x2_j), in float64 on the CPU. EH is Φ + Ψ."""

    phi: Tensor
    psi: Tensor | None
    phi_diagonal: Tensor


def expected_ck(
    activation: ActivationLike, x: Rows, x2: Rows | None = None, depth: int = 1
) -> Tensor:
    """The conjugate kernel of a `TwoLayerNet` or an `MLP` at infinite width, (n, n2).

    Φ_ij = E σ(wᵀx_i)σ(wᵀx2_j) for w ~ N(0, I). At `depth` L this is Φ_L, where
    Φ_l = E σ(u)σ(u)ᵀ for u ~ N(0, Φ_{l−1}), from Φ_0 = XXᵀ.

    σ is the activation **centred and rescaled**, even if you pass `torch.relu` itself, unless it
    is an `Activation` with `normalize=False`. For a model of your own, use `limit_kernels`.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.expected_ck("tanh", torch.eye(3)).trace()
        tensor(3.)
    """
    sigma, x, x2 = _checked(activation, x, x2)
    return in_dtype(expected_kernels(sigma, x, x2, depth).phi, x.dtype, x.device)


def expected_ntk(
    activation: ActivationLike, x: Rows, x2: Rows | None = None, depth: int = 1
) -> Tensor:
    """The neural tangent kernel of a `TwoLayerNet` or an `MLP` at infinite width, (n, n2).

    It is Φ + Ψ with Ψ_ij = x_iᵀx2_j E σ′(wᵀx_i)σ′(wᵀx2_j). At `depth` L this is Θ_L, where
    Θ_l = Φ_l + Θ_{l−1} ⊙ E σ′(u)σ′(u)ᵀ, from Θ_0 = XXᵀ.

    σ is the activation **centred and rescaled**, even if you pass `torch.relu` itself, unless it
    is an `Activation` with `normalize=False`. For a model of your own, use `limit_kernels`.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.expected_ntk("relu", torch.eye(3), torch.ones(2, 3), depth=2).shape
        torch.Size([3, 2])
    """
    sigma, x, x2 = _checked(activation, x, x2)
    data, features = _graph(_plain(sigma, x, depth), x, x2, ntk=True)
    output = rules.Weights(features, gain=1, rate=1)
    kernels = Sweep({"ntk": Term(output, is_tangent=True)}, data).kernels(len(x))
    return in_dtype(kernels["ntk"], x.dtype, x.device)


def expected_kernels(
    activation: Activation, x: Tensor, x2: Tensor | None = None, depth: int = 1, ntk: bool = False
) -> ExpectedKernels:
    data, features = _graph(_plain(activation, x, depth), x, x2, ntk)
    terms = {"phi": Term(features)} | ({"psi": Term(features, is_tangent=True)} if ntk else {})
    sweep = Sweep(terms, data)
    kernels = sweep.kernels(len(x))
    diagonal = sweep.diagonal(features)[0 if x2 is None else len(x) :]
    return ExpectedKernels(kernels["phi"], kernels.get("psi"), diagonal)


def chain_kernels(
    chain: Chain, x: Tensor, x2: Tensor | None = None, ntk: bool = True
) -> dict[str, Tensor]:
    """The "ck" and the "ntk" of a chain at infinite width, in float64 on the CPU."""
    data, features = _graph(chain.hidden, x, x2, ntk)
    terms = {"ck": Term(features, chain.ck_scale)}
    if ntk:
        output = _affine(chain.read_out, features, ntk)
        terms["ntk"] = Term(output, chain.read_out.width, is_tangent=True)
    return Sweep(terms, data).kernels(len(x))


def _plain(activation: Activation, x: Tensor, depth: int) -> list[Dense]:
    """The hidden layers of the `MLP` with weights of variance 1 and no biases, at any width."""
    gains = [x.shape[1], *[1] * (whole("depth", depth) - 1)]
    return [Dense(1, gain, 0, gain, 0, activation) for gain in gains]


def _graph(
    hidden: Sequence[Dense], x: Tensor, x2: Tensor | None, ntk: bool
) -> tuple[dict[Node, Tensor], Node]:
    """The data at the leaf, and the last hidden layer."""
    h: Node = rules.Rows(1, x.shape[1])
    rows = x.cpu() if x2 is None else torch.cat([x.cpu(), x2.cpu()])
    data = {h: rows.double()[None]}
    for dense in hidden:
        assert dense.activation is not None
        h = rules.Entrywise(_affine(dense, h, ntk), partial(rules.Curves, dense.activation))
    return data, h


def _affine(dense: Dense, h: Node, trains: bool) -> Node:
    product = rules.Weights(h, dense.gain, trains * dense.weight_rate)
    return rules.Shift(product, 0.0, dense.bias, trains * dense.bias_rate)


def _checked(
    activation: ActivationLike, x: Rows, x2: Rows | None
) -> tuple[Activation, Tensor, Tensor | None]:
    if _is_network(activation):
        raise InputError(
            f"This takes an activation, and {type(activation).__name__} is a network with weights. "
            "For a model's infinite-width kernels, use nnrmt.limit_kernels(model, x)."
        )
    x = as_rows(x)
    return as_activation(activation), x, None if x2 is None else as_rows(x2, "x2", x.shape[1])


def _is_network(activation: ActivationLike) -> bool:
    """Whether it holds a matrix, and is not a learnt entrywise function."""
    if not isinstance(activation, nn.Module) or all(p.ndim < 2 for p in activation.parameters()):
        return False
    try:
        as_activation(activation)
    except InputError:
        return True
    return False
