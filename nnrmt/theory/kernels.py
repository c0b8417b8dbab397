"""The expected kernels of a row of dense layers, for any activation and rows of any norm."""

from torch import Tensor, nn

from nnrmt.activations import Activation, ActivationLike, as_activation
from nnrmt.errors import InputError
from nnrmt.numerics.checks import whole
from nnrmt.numerics.tensors import Rows, as_rows, warn_of_detaching
from nnrmt.theory.chain import Chain
from nnrmt.theory.limits import Limit
from nnrmt.theory.limits.evaluation import in_dtype

_NORMALISED = 1e-6  # a mean this near to 0 and a standard deviation this near to 1


def expected_ck(
    activation: ActivationLike, x: Rows, x2: Rows | None = None, depth: int = 1
) -> Tensor:
    """The conjugate kernel of a `TwoLayerNet` or an `MLP` at infinite width, (n, n2).

    Φ_ij = E σ(wᵀx_i)σ(wᵀx2_j) for w ~ N(0, I). At `depth` L this is Φ_L, where
    Φ_l = E σ(u)σ(u)ᵀ for u ~ N(0, Φ_{l−1}), from Φ_0 = XXᵀ.

    A name such as "relu" stands for that function **centred and rescaled**, as `Activation(f)`
    does. `Activation(f, normalize=False)` is f as it is, and a bare function for which the two
    differ is refused. For a model of your own, use `limit_kernels`.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.expected_ck("tanh", torch.eye(3)).trace()
        tensor(3.)
        >>> nnrmt.expected_ck(nnrmt.Activation(torch.relu, normalize=False), torch.eye(3)).trace()
        tensor(1.5000)
    """
    return _expected("ck", activation, x, x2, depth)


def expected_ntk(
    activation: ActivationLike, x: Rows, x2: Rows | None = None, depth: int = 1
) -> Tensor:
    """The neural tangent kernel of a `TwoLayerNet` or an `MLP` at infinite width, (n, n2).

    It is Φ + Ψ with Ψ_ij = x_iᵀx2_j E σ′(wᵀx_i)σ′(wᵀx2_j). At `depth` L this is Θ_L, where
    Θ_l = Φ_l + Θ_{l−1} ⊙ E σ′(u)σ′(u)ᵀ, from Θ_0 = XXᵀ.

    A name such as "relu" stands for that function **centred and rescaled**, as `Activation(f)`
    does. `Activation(f, normalize=False)` is f as it is, and a bare function for which the two
    differ is refused. For a model of your own, use `limit_kernels`.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.expected_ntk("relu", torch.eye(3), torch.ones(2, 3), depth=2).shape
        torch.Size([3, 2])
    """
    return _expected("ntk", activation, x, x2, depth)


def unambiguous(activation: ActivationLike) -> Activation:
    """The activation that the caller means. A bare function that normalising changes is refused."""
    sigma = as_activation(activation)
    is_unchanged = max(abs(sigma.raw_mean), abs(sigma.raw_std - 1)) <= _NORMALISED
    if isinstance(activation, str | Activation) or is_unchanged:
        return sigma
    raise InputError(
        f"The function {sigma.name} does not have mean 0 and variance 1 on a standard Gaussian, so "
        "its kernel depends on whether it is normalised. Pass nnrmt.Activation(f, normalize=False) "
        "for the function f as it is, or nnrmt.Activation(f) for f centred and rescaled, as in "
        "Wang and Zhu."
    )


def _expected(
    kernel: str, activation: ActivationLike, x: Rows, x2: Rows | None, depth: int
) -> Tensor:
    if _is_network(activation):
        raise InputError(
            f"This takes an activation, and {type(activation).__name__} is a network with weights. "
            "For a model's infinite-width kernels, use nnrmt.limit_kernels(model, x)."
        )
    sigma, rows = unambiguous(activation), as_rows(x)
    columns = None if x2 is None else as_rows(x2, "x2", rows.shape[1])
    warn_of_detaching("the kernel", x=x, x2=x2)
    chain = Chain.mlp(rows.shape[1], [1] * whole("depth", depth), sigma)
    limit = Limit.of_chain(chain, rows, columns, [kernel])
    return in_dtype(limit.cross()[kernel], rows.dtype, rows.device)


def _is_network(activation: ActivationLike) -> bool:
    """Whether it holds a matrix, and is not a learnt entrywise function."""
    if not isinstance(activation, nn.Module) or all(p.ndim < 2 for p in activation.parameters()):
        return False
    try:
        as_activation(activation)
    except InputError:
        return True
    return False
