"""Architectures whose kernels come from a module, built anew for each width and trial."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from nnrmt.empirical.modules import empirical_ck, empirical_ntk
from nnrmt.empirical.precision import Margin
from nnrmt.empirical.stream import Kernels
from nnrmt.errors import InputError
from nnrmt.numerics.checks import whole
from nnrmt.numerics.entries import Entries
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.seeds import derive
from nnrmt.studies.models.base import Draws, Model, Reference, mean_of, module_dtype

if TYPE_CHECKING:
    from nnrmt.studies.setup import Setup

_PARTS = 4  # of a sampled mean; their spread gives its standard error
_STATE_KEYS = ("state_dict", "model_state_dict", "model")


@dataclass(kw_only=True)
class ModuleModel(Model):
    """An architecture with no formula for its expected kernels, which are therefore sampled."""

    checkpoint: str | None = None
    initialisations: int = 16

    def __post_init__(self) -> None:
        self.initialisations = whole("model.initialisations", self.initialisations, _PARTS)
        if self.initialisations % _PARTS:
            raise InputError(
                f"model.initialisations={self.initialisations} is not allowed: "
                f"give a multiple of {_PARTS}."
            )
        if self.checkpoint is not None and not Path(str(self.checkpoint)).expanduser().is_file():
            raise InputError(f"model.checkpoint={self.checkpoint} is not a file: check the path.")

    @property
    def fixed_by(self) -> str | None:
        return None if self.checkpoint is None else "a checkpoint fixes its weights"

    def check(self, setup: Setup) -> None:
        only_two_layer = {
            "kernels=[psi]": "psi" in setup.kernels,
            "precision=half": setup.precision == "half",
            f"weights={setup.weights.name} of variance {setup.weights.variance:g}": (
                setup.weights != Entries()
            ),
        }
        if given := [setting for setting, is_set in only_two_layer.items() if is_set]:
            raise InputError(f"{given[0]} needs model=two_layer: drop it for model={self.name}.")

    def build(self, setup: Setup, width: int, seed: int) -> nn.Module:
        module = self._initialise(setup, width, seed).to(setup.device, module_dtype(setup)).eval()
        if self.checkpoint is not None:
            _load_checkpoint(module, Path(str(self.checkpoint)).expanduser())
        return module

    def draws(
        self, setup: Setup, widths: Sequence[int], test: bool = False, margin: Margin | None = None
    ) -> Draws:
        cases = list(itertools.product(widths, range(1 if self.checkpoint else setup.trials)))

        def trials() -> Iterator[tuple[int, Kernels]]:
            with progress_bar(len(cases), "kernels", "networks", setup.progress) as bar:
                for width, trial in cases:
                    yield trial, self._kernels(setup, width, setup.weight_seed(trial), test)
                    bar.update()

        dtype = module_dtype(setup)
        return Draws(trials(), str(dtype).removeprefix("torch."), eps=torch.finfo(dtype).eps)

    def references(self, setup: Setup, test: bool = False) -> Callable[[int], Reference]:
        share = self.initialisations // _PARTS

        @functools.lru_cache(maxsize=1)
        def at(width: int) -> Reference:
            def draw(index: int) -> Kernels:
                return self._kernels(setup, width, derive(setup.seed, "reference", index), test)

            starts = range(0, self.initialisations, share)
            parts = [mean_of(map(draw, range(start, start + share))) for start in starts]
            return Reference(mean_of(parts), parts)

        return at

    def notes(self, setup: Setup, widths: Sequence[int]) -> list[str]:
        return [
            f"Φ has no formula for model={self.name}. The expected kernel at each width is the "
            f"mean over {self.initialisations} other initialisations; the rows named "
            "*_standard_error give its standard error."
        ]

    @abstractmethod
    def _initialise(self, setup: Setup, width: int, seed: int) -> nn.Module: ...

    def _ck(self, module: nn.Module, x: Tensor, x2: Tensor | None) -> Tensor:
        return empirical_ck(module, x, x2)

    def _ntk(self, module: nn.Module, x: Tensor, x2: Tensor | None) -> Tensor:
        return empirical_ntk(module, x, x2)

    def _kernels(self, setup: Setup, width: int, seed: int, test: bool) -> Kernels:
        module = self.build(setup, width, seed)
        x = self.inputs(setup, module, setup.task.x)

        def against(x2: Tensor | None, cross: Kernels | None) -> Kernels:
            ck = self._ck(module, x, x2).double() if "ck" in setup.kernels else torch.zeros(())
            ntk = self._ntk(module, x, x2).double() if setup.needs_ntk else None
            return Kernels(width, ck, ntk, cross=cross)

        cross = against(self.inputs(setup, module, setup.task.x_test), None) if test else None
        return against(None, cross)


def given_shape(shape: Sequence[int] | None, setup: Setup) -> tuple[int, ...] | None:
    if shape is None:
        return None
    listed = shape if isinstance(shape, Sequence) else [shape]
    sizes, dim = tuple(whole("model.input_shape", size) for size in listed), setup.task.x.shape[1]
    if math.prod(sizes) != dim:
        raise InputError(f"model.input_shape={list(sizes)} must multiply to dim, which is {dim}.")
    return sizes


def _load_checkpoint(module: nn.Module, path: Path) -> None:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        state = next((state[k] for k in _STATE_KEYS if isinstance(state.get(k), Mapping)), state)
    except Exception as error:  # the unpickler raises whatever a foreign file leads it to
        remedy = "save it with torch.save(model.state_dict(), path)."
        raise InputError(f"model.checkpoint={path} is not a plain state dict: {remedy}") from error
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:240]
        raise InputError(
            f"model.checkpoint={path} does not fit the model ({cause}): match width and dim to it."
        ) from error
