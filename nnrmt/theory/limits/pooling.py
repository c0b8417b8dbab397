"""The moments of each parameter over several initialisations of one model."""

from collections import defaultdict

from torch import nn

from nnrmt.numerics.float64 import as_float64


class Pooling:
    """It starts from the model that is read. Parameters go by their names."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._moments: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def add(self, draw: nn.Module) -> None:
        for model in [draw] if self._moments else [self._model, draw]:
            for name, parameter in model.named_parameters():
                squares = as_float64(parameter.detach()).square()
                self._moments[name].append((float(squares.mean()), float(squares.square_().mean())))

    def ratio(self, name: str) -> float:
        """The mean square over the draws, relative to that in the model that is read."""
        squares = [second for second, _ in self._moments.get(name, ())]
        return sum(squares) / (len(squares) * squares[0]) if squares and squares[0] else 1.0

    def kurtosis(self, name: str) -> float | None:
        moments = self._moments.get(name, ())
        second, fourth = (sum(pair[order] for pair in moments) for order in (0, 1))
        return len(moments) * fourth / second**2 if second else None
