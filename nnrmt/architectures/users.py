"""The user's own model: a function that builds one, or one that is built already."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nnrmt.architectures.base import Network
from nnrmt.architectures.modules import given_shape
from nnrmt.architectures.traced import TracedArchitecture
from nnrmt.data.task import Task
from nnrmt.errors import InputError, cause_of
from nnrmt.tracing.function import has_unfitted_batch_norm


@dataclass(kw_only=True, eq=False)
class _Users(TracedArchitecture):
    name = "custom"
    is_lazy = False
    input_shape: Sequence[int] | None
    layer: str | int | None
    _batch_statistics: bool | None = field(default=None, init=False)

    def notes(self) -> list[str]:
        return [
            "The model's batch norm has no fitted running statistics, so it normalises by those of "
            "the training rows, as it does in training. Test rows are normalised by them too."
        ] * bool(self._batch_statistics)

    def _fed(self, module: nn.Module, task: Task) -> Network:
        """The rows in the first shape and dtype that the module takes."""
        failures = []
        for dtype, shape in itertools.product(self._dtypes(task), self._shapes(module, task)):
            network = self._shaped(module, task, shape, dtype)
            try:
                outputs = module(network.x[:2].clone())
            except Exception as error:  # a model refuses its input in any way that it likes
                failures.append((dtype, shape, error))
                continue
            if not isinstance(outputs, Tensor):
                raise InputError(
                    f"model=custom returns a {type(outputs).__name__}: "
                    "wrap it in a module that returns one tensor."
                )
            if self._batch_statistics is None:
                self._batch_statistics = has_unfitted_batch_norm(module, network.x)
            layer = None if self.layer is None else str(self.layer)
            return network._replace(layer=layer, batch_statistics=self._batch_statistics)
        raise _refusal(module, *failures[0]) from failures[0][-1]

    def _dtypes(self, task: Task) -> list[torch.dtype]:
        """The data's own kind comes first. Whole numbers may be tokens, however they are stored."""
        real = self.compute.dtype
        if task.integer_dtype is not None:
            return list(dict.fromkeys([task.integer_dtype, torch.int64, real]))
        return [real, torch.int64] if task.is_whole else [real]

    def _shapes(self, module: nn.Module, task: Task) -> list[tuple[int, ...]]:
        """The data's own comes first, unless the first layer is a `Linear` of the flat size."""
        if given := given_shape(self.input_shape, task):
            return [given]
        first = next((m for m in module.modules() if list(m.parameters(recurse=False))), None)
        shapes = list(dict.fromkeys([task.shape, (dim := task.x.shape[1],)]))
        return shapes[::-1] if isinstance(first, nn.Linear) and first.in_features == dim else shapes


@dataclass(kw_only=True, eq=False)
class Factory(_Users):
    """`factory(**arguments)`. It also gets `width` and `dim` if it has those names."""

    factory: Callable[..., nn.Module]
    arguments: Mapping[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if "width" in self.arguments:
            width = self.arguments["width"]
            raise InputError(f"model.width={width} would hide the run's own: set width={width}.")
        self._signature = inspect.signature(self.factory)

    @property
    def has_width(self) -> bool:
        return "width" in self._signature.parameters

    @property
    def fixed_by(self) -> str | None:
        return super().fixed_by if self.has_width else "it has no argument named width"

    @property
    def idle_keys(self) -> list[str]:
        takes = {"width": self.has_width, "activation": self._takes_activation}
        return [key for key in takes if not takes[key]]

    def require_fresh_draws(self, task: Task, width: int, study: str) -> None:
        super().require_fresh_draws(task, width, study)
        if all(map(torch.equal, *(self._traits(task, width, seed) for seed in (0, 1)))):
            raise InputError(
                "model=custom is the same under every seed, so there is no mean to approach: "
                "do not seed it or load it yourself, or use study=kernels."
            )

    def _traits(self, task: Task, width: int, seed: int) -> list[Tensor]:
        """A network's parameters and buffers, and its outputs for whatever else it holds."""
        with self.build(task, width, seed) as (module, x, *_):
            held = [*module.parameters(), *module.buffers(), module(x[:2].clone())]
            return [tensor.detach().to_dense().clone() for tensor in held]

    @property
    def _takes_activation(self) -> bool:
        """Only without a default, since the name often means something else, such as a class."""
        parameter = self._signature.parameters.get("activation")
        is_required = parameter is not None and parameter.default is parameter.empty
        return is_required and "activation" not in self.arguments

    def _initialise(self, task: Task, width: int, seed: int) -> nn.Module:
        offered: dict[str, Any] = {"width": width, "dim": task.x.shape[1]}
        wanted = {key: value for key, value in offered.items() if key in self._signature.parameters}
        if self._takes_activation:
            wanted["activation"] = self.activation
        try:
            bound = self._signature.bind(**wanted | dict(self.arguments))
        except TypeError as error:
            raise InputError(
                f"model=custom: {error}. It gets the arguments named width and dim; "
                "set each other one as model.<name>=."
            ) from None
        try:
            module = self.factory(*bound.args, **bound.kwargs)
        except Exception as error:
            raise InputError(
                f"model=custom fails at width={width} ({cause_of(error)}): mend it, or list the "
                "widths that it allows, as in widths=[64,128]."
            ) from error
        if not isinstance(module, nn.Module):
            raise InputError(f"model=custom gave a {type(module).__name__}: return an nn.Module.")
        return module


@dataclass(kw_only=True, eq=False)
class Fixed(_Users):
    """One module, with the weights that it has."""

    module: nn.Module

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(map(is_lazy, self.module.parameters())):
            raise InputError("the model has lazy layers with no weights yet: run it once first.")

    @property
    def has_width(self) -> bool:
        return False

    @property
    def is_random(self) -> bool:
        return False

    @property
    def fixed_by(self) -> str:
        return "it is one module, and not a function of width that builds one"

    @property
    def idle_keys(self) -> list[str]:
        return ["width", "widths", "activation"]

    def _initialise(self, task: Task, width: int, seed: int) -> nn.Module:
        return self.module


def _refusal(
    module: nn.Module, dtype: torch.dtype, shape: tuple[int, ...], error: Exception
) -> InputError:
    remedy = "set dim, model.input_shape or precision=float32"
    if dtype.is_floating_point and any(isinstance(m, nn.Embedding) for m in module.modules()):
        remedy = "if they are tokens for its Embedding, set data.preprocess=[]"
    return InputError(
        f"model=custom fails on {dtype} samples of shape {shape} ({cause_of(error)}): {remedy}."
    )
