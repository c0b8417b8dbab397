"""The exact law of each parameter of a model, read from the calls that drew it.

One draw shows a variance only roughly, and a small tensor's hardly at all. But a call such as
`uniform_(−b, b)` states it. So a parameter that is a fixed multiple of what one such call drew has
a known law, whatever else the factory does.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nnrmt.numerics.randomness import Entries
from nnrmt.numerics.samples import tensors_in
from nnrmt.numerics.tensors import as_float64

_ROUNDING = 1e-5  # of a float32 tensor that was scaled a few times


def _uniform(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Any = None
) -> Entries | None:
    return Entries("uniform", b**2 / 3) if a == -b else None


def _normal(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None
) -> Entries | None:
    return Entries("gaussian", std**2) if mean == 0 else None


def _kaiming_uniform(tensor: Tensor, a: float, mode: str, nonlinearity: Any, **_: Any) -> Entries:
    fan = tensor.numel() // tensor.shape[mode.lower() == "fan_out"]
    return Entries("uniform", nn.init.calculate_gain(nonlinearity, a) ** 2 / fan)


# The other initialisers of torch.nn.init show up as the methods that they call.
_LAWS: dict[Any, Callable[..., Entries | None]] = {
    **dict.fromkeys([Tensor.uniform_, nn.init.uniform_], _uniform),
    **dict.fromkeys([Tensor.normal_, nn.init.normal_], _normal),
    **dict.fromkeys([torch.randn, torch.randn_like], lambda *_, **__: Entries()),
    nn.init.kaiming_uniform_: _kaiming_uniform,
}


class _Origin(NamedTuple):
    """A tensor is `factor` times what the call of this number drew from `law`."""

    call: int
    law: Entries
    factor: float


class Initialisation(TorchFunctionMode):
    """While active, keeps a copy of each tensor that is drawn from a centred law."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: list[tuple[Entries, Tensor]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _LAWS and result.numel() and not result.is_meta:
            try:
                law = _LAWS[func](*args, **(kwargs or {}))
            except (TypeError, ValueError):  # as for other keywords, or a variance of 0
                return result
            self._drawn += [(law, result.detach().clone())] if law else []
        return result

    def origins(self, parameter: Tensor) -> Iterator[_Origin]:
        """The calls of whose draws the parameter is a multiple. One of a single entry has many."""
        values = as_float64(parameter.detach()).flatten()
        for call, (law, drawn) in reversed(list(enumerate(self._drawn))):
            if drawn.numel() != len(values) or not (start := drawn.flatten()[:8].to(values)).any():
                continue
            factor = float(values[:8] @ start / (start @ start))
            if values[:8].allclose(factor * start, _ROUNDING, 0) and (
                values.dist(factor * drawn.flatten().to(values)) <= _ROUNDING * values.norm()
            ):
                yield _Origin(call, law, factor)


def stated_laws(
    model: nn.Module, calls: Initialisation, other: nn.Module, other_calls: Initialisation
) -> tuple[dict[str, Entries], bool]:
    """The laws on which two draws of a model agree, and whether no other tensor is random."""
    laws, twins = {}, dict(other.named_parameters())
    fixed, other_fixed = _fixed_tensors(model), _fixed_tensors(other)
    is_all = len(fixed) == len(other_fixed) and all(map(torch.equal, fixed, other_fixed))
    for name, parameter in model.named_parameters():
        if name in twins and parameter.equal(twins[name]):
            continue
        theirs = list(other_calls.origins(twins[name])) if name in twins else []
        shared = (
            mine
            for mine in calls.origins(parameter)
            for each in theirs
            if mine[:2] == each[:2] and math.isclose(mine.factor, each.factor, rel_tol=_ROUNDING)
        )
        if (origin := next(shared, None)) and origin.factor:
            laws[name] = Entries(origin.law.name, origin.law.variance * origin.factor**2)
        else:
            is_all = False
    return laws, is_all


def _fixed_tensors(model: nn.Module) -> list[Tensor]:
    """The buffers, and the tensors among the plain attributes."""
    held = tensors_in([vars(module) for module in model.modules()])
    return [tensor.to_dense() for tensor in held if not isinstance(tensor, nn.Parameter)]
