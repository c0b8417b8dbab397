"""A network that is a plain row of dense layers, as the finite-width theory reads it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from nnrmt.activations import Activation, calculus_of
from nnrmt.activations.calculus import Calculus
from nnrmt.numerics.randomness import Entries


class Norm(NamedTuple):
    """A division by √(the features' mean square + eps). A layer norm also `centres` them first."""

    eps: float
    centres: bool


@dataclass(frozen=True)
class Dense:
    """A linear layer and the activation that follows it.

    Let C be the mean product of the layer's input features. Its pre-activations have the covariance
    gain·C + bias, and its parameters add weight_rate·C + bias_rate to their tangent kernel. For an
    `nn.Linear` of fan-in F those four numbers are F·v_w, v_b, F and 1.

    Attributes:
        activation: Exactly the function that is applied, or None for the read-out.
        kurtosis: The kurtosis of the weights: 3 if they are Gaussian, and 1.8 if uniform.
        bias_cumulant: The fourth cumulant of the bias, which is 0 if the bias is Gaussian.
        norm_before: The norm between the linear layer and the activation, if there is one.
        norm_after: The norm after the activation. Its parameters count in the next layer's rates.
        responses: √rate·∂σ/∂θ for each gain or bias θ that trains between the linear layer and σ.
    """

    width: int
    gain: float
    bias: float
    weight_rate: float
    bias_rate: float
    activation: Activation | None = None
    kurtosis: float = 3.0
    bias_cumulant: float = 0.0
    norm_before: Norm | None = None
    norm_after: Norm | None = None
    responses: tuple[Activation, ...] = ()

    @property
    def is_gaussian(self) -> bool:
        """Whether the weights and the bias are, to within 1% of their kurtosis."""
        return abs(self.kurtosis - 3) < 0.03 and abs(self.bias_cumulant) <= 0.03 * self.bias**2

    @property
    def sigma(self) -> Calculus:
        assert self.activation is not None, "the read-out has no activation"
        return calculus_of(self.activation)


@dataclass(frozen=True)
class Chain:
    """Hidden layers and a linear read-out, on inputs whose mean product is C = XXᵀ/dim.

    The CK is `ck_scale` times the last hidden layer's C, and the NTK is summed over the read-out's
    `width` outputs. In a traced network, `inner_scales` are the like factors of the inputs of its
    earlier linear layers, from the second on.

    One convolution with global pooling is a chain too, whose neurons are its channels. For the
    first so many samples, `patches` then gives the (samples, positions, entries) under its kernel,
    and the pooling's weights.
    """

    hidden: tuple[Dense, ...]
    read_out: Dense
    ck_scale: float
    inner_scales: tuple[float, ...] = ()
    patches: Callable[[int], tuple[Tensor, Tensor]] | None = field(default=None, compare=False)

    @property
    def is_plain(self) -> bool:
        """Whether it has dense layers and nothing else."""
        return not (self.patches or any(d.norm_before or d.norm_after for d in self.hidden))

    @classmethod
    def mlp(
        cls,
        dim: int,
        widths: Sequence[int],
        activation: Activation,
        weight_std: float = 1.0,
        bias_std: float = 0.0,
    ) -> "Chain":
        """The chain of `nnrmt.MLP`, in which every layer but the first divides by √fan-in."""

        def layer(width: int, fan: int, sigma: Activation | None) -> Dense:
            gain, bias = fan * weight_std**2, bias_std**2
            return Dense(width, gain, bias, gain, bias, sigma)

        hidden = (layer(width, 1 if i else dim, activation) for i, width in enumerate(widths))
        return cls(tuple(hidden), layer(1, 1, None), ck_scale=1.0)

    @classmethod
    def two_layer(cls, dim: int, width: int, activation: Activation, weights: Entries) -> "Chain":
        """The chain of `nnrmt.TwoLayerNet`, f(x) = aᵀσ(Wx)/√width."""
        variance, kurtosis = weights.variance, weights.kurtosis
        hidden = Dense(width, variance * dim, 0.0, dim, 0.0, activation, kurtosis)
        return cls((hidden,), Dense(1, variance, 0.0, 1.0, 0.0, None, kurtosis), ck_scale=1.0)
