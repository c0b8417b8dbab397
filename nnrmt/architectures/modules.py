"""Architectures whose kernels come from a module, built anew for each width and trial."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.architectures.base import Architecture, Draw, Draws, Network
from nnrmt.data.task import Task
from nnrmt.empirical.ck import empirical_ck
from nnrmt.empirical.ntk import empirical_ntk
from nnrmt.empirical.two_layer import Margin
from nnrmt.errors import InputError
from nnrmt.numerics.checks import whole
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.randomness import Entries, seeded_globals
from nnrmt.numerics.samples import Samples
from nnrmt.theory.answers import NoTheory
from nnrmt.theory.limits import Limit
from nnrmt.theory.predictor import Description
from nnrmt.tracing.state import lent

_STATE_KEYS = ("state_dict", "model_state_dict", "model")


@dataclass(kw_only=True, eq=False)
class ModuleArchitecture(Architecture):
    """A family whose weights may also come from a file, by `model.checkpoint`."""

    checkpoint: str | None

    def __post_init__(self) -> None:
        self._checkpoint = None if self.checkpoint is None else _checkpoint_path(self.checkpoint)
        only_two_layer = {
            "kernels=[psi]": "psi" in self.compute.kernels,
            "precision=half": self.compute.precision == "half",
            f"weights={self.weights.name} of variance {self.weights.variance:g}": (
                self.weights != Entries()
            ),
        }
        if given := [setting for setting, is_set in only_two_layer.items() if is_set]:
            raise InputError(f"{given[0]} needs model=two_layer: drop it for model={self.name}.")

    @property
    def fixed_by(self) -> str | None:
        return None if self._checkpoint is None else "a checkpoint fixes its weights"

    @contextlib.contextmanager
    def build(self, task: Task, width: int, seed: int) -> Iterator[Network]:
        with contextlib.ExitStack() as lease:
            with seeded_globals(seed):
                module = self._initialise(task, width, seed)
                lease.enter_context(lent(module, self.compute.device, self.compute.dtype))
                if self._checkpoint is not None:
                    _load_checkpoint(module, self._checkpoint)
                network = self._fed(module, task)  # in which lazy layers draw their weights
            yield network

    def draws(
        self,
        task: Task,
        widths: Sequence[int],
        seeds: Sequence[int],
        *,
        test: bool = False,
        hidden: bool = False,
        margin: Margin | None = None,
    ) -> Draws:
        cases = self._cases(widths, seeds)

        def each() -> Iterator[Draw]:
            with progress_bar(len(cases), "kernels", "networks", self.compute.progress) as bar:
                for width, (trial, seed) in cases:
                    yield Draw(trial, width, *self.kernels(task, width, seed, test, hidden))
                    bar.update()

        dtype = self.compute.dtype
        return Draws(each(), str(dtype).removeprefix("torch."), eps=torch.finfo(dtype).eps)

    def description(self, task: Task, seed: int) -> Description:
        def unknown(width: int, layers: object = None) -> Limit:
            raise NoTheory("there is no theory for a checkpoint's weights")

        return self._description(task, seed) if self._checkpoint is None else Description(unknown)

    @property
    def is_random(self) -> bool:
        return self._checkpoint is None

    def kernels(
        self, task: Task, width: int, seed: int, test: bool, hidden: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """One network's kernels by name: of the rows, and between them and the test rows."""
        with self.build(task, width, seed) as network:
            square = self._earlier_layers(network) if hidden else {}
            cross = {}
            for name in self.compute.kernels:
                square[name] = self._kernel(name, network, None).double()
                if test:
                    cross[name] = self._kernel(name, network, network.x_test).double()
        return square, cross

    def _kernel(self, name: str, network: Network, x2: Tensor | Samples | None) -> Tensor:
        module, x, compute = network.module, network.x, self.compute
        how: dict[str, Any] = {"dtype": compute.dtype, "memory": compute.memory, "progress": False}
        if name == "ck":
            return empirical_ck(module, x, x2, **network.ck_options, **how)
        return empirical_ntk(module, x, x2, backend=compute.backend, **network.ntk_options, **how)

    def _earlier_layers(self, network: Network) -> dict[str, Tensor]:
        return {}

    def _fed(self, module: nn.Module, task: Task) -> Network:
        return self._shaped(module, task, task.x.shape[1:], self.compute.dtype)

    def _shaped(
        self, module: nn.Module, task: Task, shape: Sequence[int], dtype: torch.dtype
    ) -> Network:
        x, x_test = (
            rows.to(self.compute.device, dtype).reshape(len(rows), *shape)
            for rows in (task.x, task.x_test)
        )
        return Network(module, x, x_test)

    @abstractmethod
    def _initialise(self, task: Task, width: int, seed: int) -> nn.Module: ...

    @abstractmethod
    def _description(self, task: Task, seed: int) -> Description: ...


def given_shape(shape: Sequence[int] | None, task: Task) -> tuple[int, ...] | None:
    if shape is None:
        return None
    listed = shape if isinstance(shape, Sequence) else [shape]
    sizes, dim = tuple(whole("model.input_shape", size) for size in listed), task.x.shape[1]
    if math.prod(sizes) != dim:
        raise InputError(f"model.input_shape={list(sizes)} must multiply to dim, which is {dim}.")
    return sizes


def _checkpoint_path(given: object) -> Path:
    if not (path := Path(str(given)).expanduser()).is_file():
        raise InputError(f"model.checkpoint={given} is not a file: check the path.")
    return path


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
