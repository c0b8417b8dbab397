"""Entrywise calls in a row, joined into one function of one Gaussian tensor."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nnrmt.activations import Activation
from nnrmt.theory.limits.graph import Node
from nnrmt.theory.limits.rules import Curves


@dataclass(frozen=True)
class Constant:
    """A tensor whose entries all have this value. If it trains, it has a `rate` and `classes`."""

    value: float
    rate: float = 0.0
    classes: Tensor | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Slot:
    """An earlier result in a formula. The input has the number 0."""

    number: int


@dataclass(frozen=True)
class Step:
    """One entrywise call. Its tensors are nodes or slots, and constants."""

    name: str
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()

    def operands(self, kind: type) -> list[Any]:
        return [arg for arg in (*self.args, *dict(self.kwargs).values()) if isinstance(arg, kind)]

    def mapped(self, change: Callable[[Any], Any]) -> "Step":
        kwargs = tuple((key, change(value)) for key, value in self.kwargs)
        return Step(self.name, self.function, tuple(map(change, self.args)), kwargs)

    def __call__(self, value_of: Callable[[Any], Any]) -> Tensor:
        step = self.mapped(value_of)
        return step.function(*step.args, **dict(step.kwargs))


@dataclass(frozen=True)
class Formula:
    """z ↦ the last of the steps, where slot 0 holds z + `centre`.

    With `by`, it is instead √rate times the derivative by the constant in the step of that number.
    """

    steps: tuple[Step, ...]
    centre: float = 0.0
    by: int | None = None

    @classmethod
    def of(cls, base: Node, steps: list[tuple[Node | None, Step]]) -> "Formula":
        """From `base` through the steps, each with the node that it makes."""
        slots = {node: Slot(number) for number, (node, _) in enumerate([(base, None), *steps])}
        mapped = (
            step.mapped(lambda a: slots[a] if isinstance(a, Node) else a) for _, step in steps
        )
        return cls(tuple(mapped), base.centre or 0.0)

    @property
    def __name__(self) -> str:
        names = [step.name for step in self.steps if step.name not in ("add", "mul")]
        return "∘".join(reversed(names)) or ("polynomial" if self.steps else "identity")

    def __call__(self, z: Tensor) -> Tensor:
        if self.by is None:
            return self._run(z, None)
        (constant,) = self.steps[self.by].operands(Constant)
        with torch.inference_mode(False), torch.enable_grad():
            theta = torch.full_like(z, constant.value, requires_grad=True)
            (slope,) = torch.autograd.grad(self._run(z.detach(), theta).sum(), theta)
        return slope * constant.rate**0.5

    def trained(self) -> Iterator[tuple[int, Constant]]:
        """The constants that train, each with the number of its step."""
        for number, step in enumerate(self.steps):
            yield from ((number, c) for c in step.operands(Constant) if c.rate)

    def curves(self) -> Curves:
        responses = tuple(
            (_analysed(Formula(self.steps, self.centre, number)), constant.classes)
            for number, constant in self.trained()
        )
        return Curves(_analysed(self), responses)

    def _run(self, z: Tensor, theta: Tensor | None) -> Tensor:
        results = [z + self.centre if self.centre else z]

        def value_of(arg: Any) -> Any:
            if isinstance(arg, Constant):
                return theta if len(results) - 1 == self.by else z.new_tensor(arg.value)
            return results[arg.number] if isinstance(arg, Slot) else arg

        for step in self.steps:
            results.append(step(value_of))
        return results[-1]


def unwind(
    nodes: list[Node], steps: Mapping[Node, Step], is_base: Callable[[Node], bool]
) -> tuple[Node, list[tuple[Node | None, Step]]] | None:
    """The latest base of which the nodes are entrywise functions, and the steps from there."""
    frontier, undone = set(nodes), list[tuple[Node | None, Step]]()
    while True:
        last = max(frontier, key=lambda node: node.serial)
        if len(frontier) == 1 and is_base(last):
            return last, undone[::-1]
        if last not in steps:
            return None
        frontier = frontier - {last} | set(steps[last].operands(Node))
        undone.append((last, steps[last]))


@functools.lru_cache(maxsize=256)
def _analysed(formula: Formula) -> Activation:
    """Layers that apply one formula share its analysis, which takes longer than most kernels."""
    return Activation(formula, normalize=False)
