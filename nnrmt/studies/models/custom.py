"""`model=custom`: the user's own module."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nnrmt.empirical.modules import empirical_ck
from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.seeds import seeded_globals
from nnrmt.studies.models.base import Reference
from nnrmt.studies.models.modules import ModuleModel, given_shape

if TYPE_CHECKING:
    from nnrmt.studies.setup import Setup


@dataclass(kw_only=True)
class Custom(ModuleModel):
    """The user's `factory(**arguments)`. It also gets `width` and `dim` if it has those names."""

    name = "custom"
    factory: Callable[..., nn.Module]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    input_shape: Sequence[int] | None = None
    layer: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if "width" in self.arguments:
            width = self.arguments["width"]
            raise InputError(f"model.width={width} would hide the run's own: set width={width}.")

    @property
    def takes_width(self) -> bool:
        return "width" in inspect.signature(self.factory).parameters

    @property
    def takes_activation(self) -> bool:
        """Only without a default, since the name often means something else, such as a class."""
        parameter = inspect.signature(self.factory).parameters.get("activation")
        is_required = parameter is not None and parameter.default is parameter.empty
        return is_required and "activation" not in self.arguments

    @property
    def fixed_by(self) -> str | None:
        return super().fixed_by if self.takes_width else "it has no argument named width"

    def build(self, setup: Setup, width: int, seed: int) -> nn.Module:
        with seeded_globals(seed):
            module = super().build(setup, width, seed)
            self._try_out(module, self.inputs(setup, module, setup.task.x[:2]))  # lazy layers draw
        return module

    def references(self, setup: Setup, test: bool = False) -> Callable[[int], Reference]:
        one, other = (self.build(setup, setup.ladder[0], seed).parameters() for seed in (0, 1))
        if all(map(torch.equal, one, other)):
            raise InputError(
                "model=custom has the same weights under every seed, so there is no mean to "
                "approach: do not seed it or load it yourself, or use study=kernels."
            )
        return super().references(setup, test)

    def inputs(self, setup: Setup, module: nn.Module, rows: Tensor) -> Tensor:
        """In the data's own shape, but flat for a first `Linear` and whole for an `Embedding`."""
        first = next((m for m in module.modules() if list(m.parameters(recurse=False))), None)
        is_dense = isinstance(first, nn.Linear) and first.in_features == rows.shape[1]
        shape = given_shape(self.input_shape, setup) or ((-1,) if is_dense else setup.task.shape)
        x = super().inputs(setup, module, rows).reshape(len(rows), *shape)
        if isinstance(first, nn.Embedding):
            if not x.equal(x.round()):
                raise InputError("the model starts with an Embedding: set data.preprocess=[].")
            x = x.long()
        return x

    def _try_out(self, module: nn.Module, x: Tensor) -> None:
        try:
            with torch.no_grad():
                outputs = module(x)
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise InputError(
                f"model=custom fails on {x.dtype} samples of shape {tuple(x.shape[1:])} "
                f"({cause_of(error)}): set dim, model.input_shape or precision=float32."
            ) from error
        if not isinstance(outputs, Tensor):
            raise InputError(
                f"model=custom returns a {type(outputs).__name__}: "
                "wrap it in a module that returns one tensor."
            )

    def _initialise(self, setup: Setup, width: int, seed: int) -> nn.Module:
        signature = inspect.signature(self.factory)
        offered: dict[str, Any] = {"width": width, "dim": setup.task.x.shape[1]}
        wanted = {key: value for key, value in offered.items() if key in signature.parameters}
        if self.takes_activation:
            wanted["activation"] = setup.activation
        try:
            bound = signature.bind(**wanted | dict(self.arguments))
        except TypeError as error:
            raise InputError(
                f"model=custom: {error}. Set each argument as model.<name>=."
            ) from None
        try:
            module = self.factory(*bound.args, **bound.kwargs)
        except Exception as error:
            raise InputError(
                f"model._target_ fails at width={width} ({cause_of(error)}): mend it, or list the "
                "widths that it allows, as in widths=[64,128]."
            ) from error
        if not isinstance(module, nn.Module):
            raise InputError(f"model._target_ gave a {type(module).__name__}: return an nn.Module.")
        return module

    def _ck(self, module: nn.Module, x: Tensor, x2: Tensor | None) -> Tensor:
        return empirical_ck(module, x, x2, layer=None if self.layer is None else str(self.layer))
