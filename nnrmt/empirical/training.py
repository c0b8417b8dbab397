"""The trainer, from lazy to rich, and the sharpness of the objective that it descends."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor
from torch.nn import functional

from nnrmt.numerics.operators import DenseOperator
from nnrmt.numerics.randomness import gaussian, generator
from nnrmt.numerics.tensors import as_float64

LOSSES, OPTIMIZERS = ("squared_error", "cross_entropy"), ("sgd", "adam")
_DIVERGED = 1e12  # times the initial loss. A catapult's peak is of the order of the width.

Outputs = Callable[..., Tensor]  # of the keywords `rows`, None for all, and `test`


@dataclass(frozen=True)
class Method:
    """How a network is trained, but for the rate and the batches.

    Attributes:
        momentum: For Adam it is β₁.
        richness: γ, or None to train the network as it is.
        factors: The factor on the rate of each parameter, by name, where it is not 1.
    """

    loss: str = "squared_error"
    optimizer: str = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    richness: float | None = None
    factors: Mapping[str, float] = field(default_factory=dict)

    def error(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean squared error or cross-entropy. One column of labels is two classes, as ±1."""
        if self.loss == "squared_error":
            return functional.mse_loss(outputs, labels)
        if labels.shape[1] == 1:
            return functional.softplus(-labels * outputs).mean()
        return functional.cross_entropy(outputs, labels)


class Trainer:
    """Descends half the mean squared error, or the mean cross-entropy, with PyTorch's optimisers.

    With a richness γ it trains (f − f₀)/(γ√width), and the optimiser gets γ²·width times the
    gradient. A neuron's step is then of order γη at any width: the maximal-update parametrisation
    (Yang and Hu, 2021). Adam ignores the gradient's size, so there that order is put in the rate.

    Args:
        outputs: Gives f on the training rows, on some of them, or on the test rows.
        parameters: Those that train, by name.
        y: The labels of the training rows, (n, k).
        rate: η.
        width: That of a network in the NTK parametrisation, which only a richness needs.
        wide_axes: How many of each parameter's axes have that size, where it is not one.
    """

    def __init__(
        self,
        outputs: Outputs,
        parameters: Mapping[str, Tensor],
        y: Tensor,
        method: Method,
        rate: float,
        width: int = 1,
        wide_axes: Mapping[str, int] | None = None,
    ) -> None:
        self._raw, self._parameters, self.y, self.method = (
            outputs,
            [*parameters.values()],
            y,
            method,
        )
        self._scale = method.richness and method.richness * math.sqrt(width)
        self._starts: dict[bool, Tensor] = {}
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in parameters.items():
            own, decay = rate * method.factors.get(name, 1.0), method.weight_decay
            if method.richness and method.optimizer == "adam":
                size = width ** ((1 - (wide_axes or {}).get(name, 1)) / 2)  # of its gradient
                own, decay = own * method.richness * size, decay * size
            groups.setdefault((own, decay), []).append(parameter)
        listed: Any = [{"params": p, "lr": r, "weight_decay": d} for (r, d), p in groups.items()]
        self._optimiser = (
            torch.optim.SGD(listed, momentum=method.momentum)
            if method.optimizer == "sgd"
            else torch.optim.Adam(listed, betas=(method.momentum, 0.999))
        )

    def outputs(self, rows: Tensor | None = None, test: bool = False) -> Tensor:
        """What is fitted to the labels. With a richness, first ask for all the rows at step 0."""
        found = self._raw(rows=rows, test=test).reshape(-1, self.y.shape[1])
        if not self._scale:
            return found
        start = self._starts.setdefault(test, found.detach())
        return (found - (start if rows is None else start[rows])) / self._scale

    def descend(self, steps: int, batches: Iterator[Tensor] | None = None) -> Iterator[float]:
        """Yields the error on all the rows after 0 to `steps` steps, or until training diverges.

        The network is at that step until the next error is asked for.
        """
        gain = (self._scale or 1) ** 2 / (2 if self.method.loss == "squared_error" else 1)
        most = math.inf
        for step in range(steps + 1):
            with torch.set_grad_enabled(batches is None):
                error = self.method.error(self.outputs(), self.y)
            if not (value := error.item()) < most:
                return
            most = most if step else _DIVERGED * (value or 1)
            yield value
            if step < steps:
                if batches is not None:
                    rows = next(batches)
                    error = self.method.error(self.outputs(rows), self.y[rows])
                self._optimiser.zero_grad()
                (gain * error).backward(inputs=self._parameters)
                self._optimiser.step()


def shuffled_batches(n: int, size: int, seed: int, trial: int) -> Iterator[Tensor]:
    """The rows of each step. Each epoch is a new shuffle, less those that do not fill a batch."""
    source = generator(seed, "batches", trial)
    while True:
        yield from torch.randperm(n, generator=source, device="cpu").split(size)[: n // size]


def sharpness(ntk: Tensor | Callable[[Tensor], Tensor], outputs: Tensor, loss: str) -> float:
    """The top eigenvalue of the objective's Gauss–Newton matrix JᵀCJ, at these (n, k) outputs.

    C = BBᵀ is the Hessian in the outputs, so this is λ_max(BᵀHB) for the NTK H = JJᵀ, and
    λ_max(H)/nk for the squared error. Descent with the momentum β is stable while the sharpness is
    under 2(1 + β)/η (Cohen et al., 2021).

    Args:
        ntk: H, of shape (n, n, k, k), or its product with a tensor of shape (n, k).
    """
    (n, k), f = outputs.shape, outputs.detach()
    if loss == "squared_error":
        spread, p = torch.full_like(f, k**-0.5), torch.zeros_like(f)
    elif k == 1:
        spread, p = (f.sigmoid() * (-f).sigmoid()).sqrt(), torch.zeros_like(f)
    else:  # diag(p) − ppᵀ has the factor B = (I − p1ᵀ) diag(√p)
        spread = (p := f.softmax(1)).sqrt()

    def transposed(w: Tensor) -> Tensor:
        return spread * (w - (p * w).sum(-1, keepdim=True))

    if isinstance(ntk, Tensor):
        half = transposed(ntk.transpose(1, 2)).permute(2, 3, 0, 1)
        return float(DenseOperator(as_float64(transposed(half).reshape(n * k, -1))).top(1)[0]) / n

    def times(vector: np.ndarray) -> np.ndarray:
        v = spread * torch.from_numpy(vector).to(f).view(n, k)
        return as_float64(transposed(ntk(v - p * v.sum(1, keepdim=True)))).flatten().cpu().numpy()

    start = gaussian((n * k,), 0, "sharpness").numpy()
    if not (start := times(start)).any():  # as when every ReLU has died
        return 0.0
    operator = LinearOperator((n * k, n * k), times, dtype=float)
    return float(eigsh(operator, 1, which="LA", v0=start, ncv=14, tol=1e-3)[0][0]) / n
