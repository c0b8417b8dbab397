"""The rules of a graph fused by `torch.compile`, for a kernel that is long enough to repay that.

A rule is a dozen cheap steps, each of which passes over the tile in memory. The compiler makes one
loop of each layer. It reads the same rules that otherwise run step by step.
"""

import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from nnrmt.theory.limits.graph import Marginals, Node
from nnrmt.theory.limits.layers.activations import Entrywise

Kernels = dict[str, Tensor | float]
Rules = Callable[[Marginals, slice, slice], Kernels]

LEAST_SECONDS = 60.0  # of one core; compiling takes 20 s or more, and then saves half
_AGREEMENT = 1e-9
_OPTIONS: dict[str, Any] = {"assert_indirect_indexing": False}  # all are in range


def repays(seconds: float) -> bool:
    """Whether work of so many seconds on one core is worth compiling, which only one core does."""
    return seconds > LEAST_SECONDS * min(max(torch.get_num_threads() / 2, 1), 4)


def can_fuse(nodes: Sequence[Node], known: Marginals) -> bool:
    """Whether the steps of the rules are the same on every tile, and run on a CPU.

    A series chooses its length by the tile, and flat rows are searched for parallel pairs.
    """
    is_fixed = all(node.has_closed_form(known) for node in nodes if isinstance(node, Entrywise))
    return is_fixed and all(x.is_cpu and len(x) > 1 for x in known.data.values())


class Fused:
    """The `rules`, compiled for tiles of one `shape`, to which smaller ones are padded.

    The first tile is also computed step by step. If the two differ, or if compiling fails, as it
    does on a machine with no C++ compiler, all the tiles are.
    """

    def __init__(self, rules: Rules, shape: tuple[int, int]) -> None:
        self._rules, self._shape = rules, shape
        self._compiled: Rules | None = None

    def __call__(self, known: Marginals, rows: slice, columns: slice) -> Kernels:
        if self._compiled is None:
            self._compiled = self._compile(known, rows, columns)
        return self._compiled(known, rows, columns)

    def _compile(self, known: Marginals, rows: slice, columns: slice) -> Rules:
        rules, (height, width) = self._rules, self._shape

        def whole_tile(known: Marginals) -> Kernels:
            return rules(known, slice(0, height), slice(height, height + width))

        def fused(known: Marginals, rows: slice, columns: slice) -> Kernels:
            found = compiled(known.of(torch.cat([_padded(rows, height), _padded(columns, width)])))
            place = slice(rows.stop - rows.start), slice(columns.stop - columns.start)
            return {name: k[place] if isinstance(k, Tensor) else k for name, k in found.items()}

        expected = rules(known, rows, columns)
        try:
            with warnings.catch_warnings(action="ignore"):
                compiled = torch.compile(
                    _with_own_code(whole_tile), fullgraph=True, dynamic=False, options=_OPTIONS
                )
                found = fused(known, rows, columns)
        except Exception:
            return rules
        return fused if all(_agree(found[name], k) for name, k in expected.items()) else rules


def _padded(samples: slice, count: int) -> Tensor:
    indices = torch.arange(samples.start, samples.start + count, device="cpu")
    return indices.clamp_max_(samples.stop - 1)


def _with_own_code(function: Callable[[Marginals], Kernels]) -> Callable[[Marginals], Kernels]:
    """A copy of a function. Torch compiles one code object for no more than eight graphs."""
    return FunctionType(function.__code__.replace(), globals(), closure=function.__closure__)


def _agree(found: Tensor | float, expected: Tensor | float) -> bool:
    if not isinstance(expected, Tensor):
        return bool(found == expected)
    return bool((found - expected).abs().max() <= _AGREEMENT * expected.abs().max())
