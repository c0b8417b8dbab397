"""A network of dense layers in a row, as the finite-width theory needs to know it."""

from dataclasses import dataclass

from nnrmt.activations import Activation, calculus_of
from nnrmt.activations.calculus import Calculus


@dataclass(frozen=True)
class Dense:
    """A linear map on features whose mean product is C, and the activation that follows it.

    Its outputs have the covariance gain·C + bias, and its parameters add weight_rate·C + bias_rate
    to their tangent kernel. For `nn.Linear` of fan-in F those are F·v_w, v_b, F and 1.
    The activation is exactly the function applied, and None for the read-out.
    `kurtosis` is that of the weights: 3 if they are Gaussian, and 1.8 if uniform.
    `bias_cumulant` is the fourth cumulant of the bias, and so 0 if that is Gaussian.
    """

    width: int
    gain: float
    bias: float
    weight_rate: float
    bias_rate: float
    activation: Activation | None = None
    kurtosis: float = 3.0
    bias_cumulant: float = 0.0

    @property
    def is_gaussian(self) -> bool:
        return self.kurtosis == 3 and not self.bias_cumulant

    @property
    def sigma(self) -> Calculus:
        assert self.activation is not None, "the read-out has no activation"
        return calculus_of(self.activation)


@dataclass(frozen=True)
class Chain:
    """The input has C = XXᵀ/dim. The CK is `ck_scale` times the last hidden layer's C.

    The NTK is summed over the read-out's `width` outputs.
    """

    hidden: tuple[Dense, ...]
    read_out: Dense
    ck_scale: float
