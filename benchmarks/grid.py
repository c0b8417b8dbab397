"""A random grid of networks and tables as users write them, and the verdict on a prediction."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import torch
from sklearn import datasets
from torch import Tensor, nn

N_TEST = 50
VERDICTS = ("within 5%", "within 15%", "further", "wrong", "empty")


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


class ScaledLinear(nn.Linear):
    """The NTK parametrisation, which the built-in networks have: weights of variance 1."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) / self.in_features**0.5


class Normalised(nn.Module):
    """An activation of mean 0 and variance 1, as in the built-in networks."""

    def __init__(self, kind: type[nn.Module]) -> None:
        super().__init__()
        self.function, (self.std, self.mean) = kind(), _moments(kind)

    def forward(self, x: Tensor) -> Tensor:
        return (self.function(x) - self.mean) / self.std


@cache
def _moments(kind: type[nn.Module]) -> tuple[float, float]:
    quantiles = torch.special.ndtri((torch.arange(10**4, dtype=torch.float64) + 0.5) / 10**4)
    return tuple(map(float, torch.std_mean(kind()(quantiles))))


# ReLU stands twice, since it is the commonest.
ACTIVATIONS = (nn.ReLU, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid, Sine)
INITIALISATIONS = ("default", "default", "Kaiming", "Xavier")
WEIGHTS = {
    "Kaiming": nn.init.kaiming_normal_,
    "Xavier": nn.init.xavier_uniform_,
    "NTK": nn.init.normal_,
}
NORMS = (*["none"] * 8, "before the activation", "after the activation")

Table = tuple[np.ndarray, np.ndarray]  # the rows, and their classes or their real labels


def _labelled(x: np.ndarray, rng: np.random.Generator) -> Table:
    """Noisy labels, nonlinear in three random directions."""
    u = (x - x.mean(0)) @ rng.normal(size=(x.shape[1], 3))
    u /= u.std(0)
    return x, np.sin(u[:, 0]) + np.tanh(u[:, 1] * u[:, 2]) + 0.3 * rng.normal(size=len(x))


def _gaussian(rows: int, rng: np.random.Generator) -> Table:
    return _labelled(rng.normal(size=(rows, rng.integers(16, 100))), rng)


def _few_columns(rows: int, rng: np.random.Generator) -> Table:
    return _labelled(rng.normal(size=(rows, rng.integers(4, 13))), rng)


def _heavy_tailed(rows: int, rng: np.random.Generator) -> Table:
    return _labelled(rng.standard_t(3, size=(rows, rng.integers(10, 50))) / 3**0.5, rng)


def _one_hot(rows: int, rng: np.random.Generator) -> Table:
    levels = rng.integers(2, 9, size=rng.integers(5, 12))
    return _labelled(np.hstack([np.eye(k)[rng.integers(k, size=rows)] for k in levels]), rng)


def _clusters(rows: int, rng: np.random.Generator) -> Table:
    centres = rng.normal(size=(rng.integers(2, 6), rng.integers(16, 60)))
    noise = 10 ** rng.uniform(-1, 0) * rng.normal(size=(rows, centres.shape[1]))
    return _labelled(centres[rng.integers(len(centres), size=rows)] + noise, rng)


def _pixels(rows: int, rng: np.random.Generator) -> Table:
    x, y = datasets.load_digits(return_X_y=True)
    chosen = rng.permutation(len(x))[:rows]
    return x[chosen] / 16, y[chosen] % 3


def _real_table(rows: int, rng: np.random.Generator) -> Table:
    name = rng.choice(["breast_cancer", "diabetes", "wine"])
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    chosen = rng.permutation(len(x))[:rows]
    y = (y - y.mean()) / y.std() if name == "diabetes" else y
    return ((x - x.mean(0)) / x.std(0))[chosen], y[chosen]


TABLES: dict[str, Callable[[int, np.random.Generator], Table]] = {
    "Gaussian": _gaussian,
    "few columns": _few_columns,
    "heavy-tailed": _heavy_tailed,
    "one-hot": _one_hot,
    "clusters": _clusters,
    "uncentred pixels": _pixels,
    "real tables": _real_table,
}


@dataclass(frozen=True, eq=False)
class Case:
    """One network on one table, whose first n rows train, at three widths and two ridges."""

    data: str
    x: np.ndarray
    y: np.ndarray
    n: int
    activation: type[nn.Module]
    initialisation: str
    norm: str
    depth: int
    outputs: int
    widths: list[int]
    ridges: list[float]

    def build(self, dim: int, width: int) -> nn.Sequential:
        layers: list[nn.Module] = []
        for fan in [dim, *[width] * (self.depth - 1)]:
            is_built_in = self.initialisation == "NTK"
            sigma = Normalised(self.activation) if is_built_in else self.activation()
            block = [self._linear(fan, width), sigma]
            if self.norm != "none":
                block.insert(1 if self.norm.startswith("before") else 2, nn.LayerNorm(width))
            layers += block
        return nn.Sequential(*layers, self._linear(width, self.outputs))

    @property
    def labels(self) -> dict[str, object]:
        """What the cells of this case are grouped by."""
        keys = ("data", "initialisation", "norm", "depth")
        return {key: getattr(self, key) for key in keys} | {"activation": self.activation.__name__}

    def _linear(self, fan_in: int, fan_out: int) -> nn.Linear:
        if self.initialisation == "NTK":
            layer: nn.Linear = ScaledLinear(fan_in, fan_out, bias=False)
        else:
            layer = nn.Linear(fan_in, fan_out)
        if self.initialisation != "default":
            WEIGHTS[self.initialisation](layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        return layer


def cases(seed: int, count: int, sizes: tuple[int, int] = (50, 80)) -> Iterator[Case]:
    """The grid of this seed, with n in a range of `sizes`. A longer grid extends a shorter."""
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        data, n = list(TABLES)[index % len(TABLES)], int(rng.integers(*sizes, endpoint=True))
        x, y = TABLES[data](n + N_TEST, rng)
        n = len(x) - N_TEST  # wine has few rows
        choices = ACTIVATIONS, INITIALISATIONS, NORMS, range(1, 7)
        activation, initialisation, norm, depth = (c[rng.integers(len(c))] for c in choices)
        initialisation = "NTK" if index % 6 == 5 else initialisation
        outputs = int(y.max()) + 1 if y.dtype.kind == "i" else 1
        ratios = np.exp(rng.uniform(np.log([0.45, 1.2, 3]), np.log([1.2, 3, 6])))
        widths = [round(n * ratio) for ratio in ratios]
        ridges = [float(f"{10**power:.1g}") for power in rng.uniform([-6, -3], [-3.1, 0])]
        yield Case(data, x, y, n, activation, initialisation, norm, depth, outputs, widths, ridges)


def verdicts(measured: pd.Series, predicted: pd.Series, error: pd.Series) -> np.ndarray:
    """A cell is wrong if its mean is over 25% and four standard errors from the prediction."""
    gap, size = (measured - predicted).abs(), measured.abs()
    gap = gap.mask((gap < 1e-10) & (predicted == 0), 0)  # the rounding of a zero eigenvalue
    is_near = (gap <= 0.25 * size) | (gap <= 4 * error)
    tests = [gap <= 0.05 * size, gap <= 0.15 * size, is_near, predicted.notna()]
    return np.select(tests, VERDICTS[:-1], "empty")


def kernels(model: nn.Sequential, x: Tensor) -> dict[str, Tensor]:
    """The CK and the NTK of one network of the grid, by plain backpropagation."""
    h, layers = x, []
    for module in model:
        below, h = h, module(h)
        if isinstance(module, nn.Linear | nn.LayerNorm):
            layers.append((module, below.detach(), h))
    ntk = x.new_zeros(len(x), len(x))
    for output in h.sum(0):
        gradients = torch.autograd.grad(output, [u for *_, u in layers], retain_graph=True)
        for (module, below, u), g in zip(layers, gradients, strict=True):
            if isinstance(module, ScaledLinear):
                ntk += below @ below.T / module.in_features * (g @ g.T)
            elif isinstance(module, nn.Linear):
                ntk += (below @ below.T + 1) * (g @ g.T)
            else:
                ntk += (g * u.detach()) @ (g * u.detach()).T + g @ g.T
    features = layers[-1][1]
    return {"ck": features @ features.T / features.shape[1], "ntk": ntk}
