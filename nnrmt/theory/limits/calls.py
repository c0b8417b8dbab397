"""A call of a torch function as the reader of a layer sees it, and the tables of those readers.

Every tensor of the forward pass is `Static` (it does not depend on x), `Data` (it depends on x
alone), `Hidden` (it depends on x and on random weights) or `Unreadable`.

Each entry of a hidden tensor has a label: its part, sample, position and feature, in one integer.
A function that only moves entries is simply applied to the labels, and one that combines entries
reads from the labels what it combines. So no rule needs to know the axes of a tensor. A *site* is
a label without its feature, and −1 is the label of zero padding.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.randomness import generator
from nnrmt.numerics.samples import tensors_in
from nnrmt.theory.limits.graph import Node, NoRule
from nnrmt.theory.limits.initialisation import EntryLaw, PooledMoments
from nnrmt.tracing.function import SHAPE_ERRORS

Move = Callable[[Tensor], Tensor]
PADDING = -1
MIXES_SAMPLES = (
    "mixes different samples, so a sample has no kernel of its own. Keep the batch on the first "
    "axis, and its samples apart. If they are the nodes of a graph, keep the graph and its "
    "features in the model, and pass the indices of the nodes."
)
F = TypeVar("F", bound=Callable[..., Any])

# The readers, by the names of their torch functions without underscores at either end.
PRIMITIVES: dict[str, Callable[..., Any]] = {}
COMPOSITES: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Arrangement:
    """Where a tensor's entries come from: a tensor of `shape`, rearranged by the `moves`."""

    shape: torch.Size
    moves: tuple[Move, ...] = ()

    def moved(self, move: Move) -> "Arrangement":
        return replace(self, moves=(*self.moves, move))

    def indices(self) -> Tensor:
        """For each entry, its flat index in the tensor that it comes from."""
        indices = torch.arange(self.shape.numel(), device="cpu").view(self.shape)
        for move in self.moves:
            indices = move(indices)
        return indices


@dataclass(frozen=True, eq=False)
class Static:
    """A tensor that does not depend on x: a parameter, a buffer, or a function of those.

    Attributes:
        origins: The `id` of each tensor that it was made from.
        name: The parameter's name, if it comes from one.
        rate: The square of its derivative with respect to the parameter, or 0 if that is frozen.
        is_whole: Whether it holds each of the original entries exactly once.
    """

    origins: frozenset[int]
    entries: Arrangement
    name: str = ""
    rate: float = 0.0
    is_whole: bool = True

    @property
    def trains(self) -> bool:
        return self.rate > 0


@dataclass(frozen=True, eq=False)
class Expression:
    """A recorded function of x: the result number `index` of `function` on the `arguments`.

    Those may hold further expressions. Without a function, it is that tensor of the samples.
    """

    index: int
    function: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Data:
    """A tensor that depends on x alone, and that `expression` computes.

    It holds the `entries` of `origin`, the latest expression that did more than move entries.
    """

    expression: Expression
    origin: Expression
    entries: Arrangement
    trains = False


@dataclass(frozen=True, eq=False)
class Hidden:
    """A tensor that depends on x and on random weights. It may be a concatenation of `parts`.

    Its `labels` have its shape, and say what each entry is.
    """

    parts: tuple[Node, ...]
    labels: Tensor

    @property
    def trains(self) -> bool:
        return any(part.trains for part in self.parts)


@dataclass(frozen=True, eq=False)
class Unreadable:
    """The result of a call that has no rule. That matters only if a kernel depends on it.

    Of several reasons, one that `is_obstacle` is given first: no rewriting would remove it.
    """

    reason: str
    is_obstacle: bool = False
    trains = False


Value: TypeAlias = Static | Data | Hidden | Unreadable
V = TypeVar("V", bound=Value)


@dataclass(frozen=True)
class LabelField:
    """The bits of a label that hold its feature, its position, its sample or its part."""

    shift: int
    bits: int
    name: str

    def of(self, labels: Tensor) -> Tensor:
        return (labels >> self.shift) & (2**self.bits - 1)

    def put(self, values: Tensor) -> Tensor:
        if values.numel() and values.max() >= 2**self.bits:
            raise NoRule(f"has more than the {2**self.bits:,} {self.name} that can be traced.")
        return values << self.shift

    def cleared(self, labels: Tensor) -> Tensor:
        """The labels with 0 in this field. Padding stays."""
        return labels & (~((2**self.bits - 1) << self.shift) | (labels >> 63))


FEATURE = LabelField(0, 22, "features")
POSITION = LabelField(22, 19, "positions")
SAMPLE = LabelField(41, 15, "nodes")
PART = LabelField(56, 7, "concatenated tensors")


def with_features(sites: Tensor, count: int, axis: int = -1) -> Tensor:
    """The labels of a tensor that has `count` features at each site, along a new axis."""
    return (sites[..., None] | FEATURE.put(torch.arange(count, device="cpu"))).movedim(-1, axis)


def in_rows(labels: Tensor, axes: Sequence[int]) -> tuple[Tensor, torch.Size]:
    """A tensor as a matrix whose rows run along the axes, and the shape of its other axes."""
    moved = labels.movedim(tuple(axes), tuple(range(-len(axes), 0)))
    others = moved.shape[: moved.ndim - len(axes)]
    return moved.reshape(others.numel(), -1), others


def distinct_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows in the order in which they first come, and each row's place among them.

    That order keeps neighbouring pixels close in memory.
    """
    # Sorting one random hash a row is many times faster than comparing the rows.
    factors = torch.randint(2**62, matrix.shape[1:], generator=generator(0, "rows"), device="cpu")
    natural = matrix - PADDING  # for the shift below would make one of −1 and 0
    hashes = ((natural ^ (natural >> 22)) * (2 * factors + 1)).sum(1)
    _, firsts, kinds = np.unique(hashes.numpy(), return_index=True, return_inverse=True)
    rows, places = torch.from_numpy(firsts[kinds]).unique(return_inverse=True)
    return matrix[rows], places


def as_table(keys: Tensor, values: Tensor, size: int = 0) -> Tensor | None:
    """A vector with table[keys] = values, or None if one key has two values."""
    keys, values = keys.flatten(), values.flatten()
    table = values.new_zeros(size or int(keys.max()) + 1).scatter_(0, keys, values)
    return table if table[keys].equal(values) else None


def features_along(labels: Tensor, axes: Sequence[int]) -> tuple[int, bool]:
    """How many different features lie along the axes, and whether always the same ones."""
    features = SAMPLE.cleared(POSITION.cleared(in_rows(labels, axes)[0]))
    named = features.amax(0)
    is_aligned = bool(((features == named) | (features == PADDING)).all())
    return len(named[named != PADDING].unique_consecutive().unique()), is_aligned


def require_no_padding(h: Hidden) -> None:
    if h.labels.min() == PADDING:
        raise NoRule("works on zero padding. Pad just before convolving or pooling.")


@dataclass(frozen=True)
class Place:
    """A module, by its name and as a message names it."""

    name: str
    described: str


@dataclass(frozen=True, eq=False)
class Use:
    """One use of a parameter, or of a random buffer, by a layer."""

    place: Place
    static: Static
    tensor: Tensor


@dataclass
class Trace:
    """What a pass on a few samples has shown about its nodes, many of which no kernel needs.

    Attributes:
        samples: How many samples are traced.
        sample_size: The number of entries of one sample, in all its tensors.
        pooling: The moments of the parameters over other draws, if there are any.
        is_whole: Whether the samples are all the nodes of one graph, which the model may mix.
        has_indices: Whether they hold integers, which may name the nodes of a graph in the model.
        preprocessing: For each leaf, the function that computes its data from all the samples.
        laws: The law of the entries of each weight and bias.
        uses: The parameters that a node uses.
        widths: How many features a node averages over, where that mean stands for their limit.
        fan_ins: The fan-in of each layer of weights.
        places: The module in which a node was made.
        refusals: Why a node has no rule.
        lines: The account of a node: its layer, its operation and the numbers that were read.
        leak: The refusal of a value that left torch, and may have steered the pass.
        latest_input: The input of the last layer of weights that ran.
    """

    samples: int
    sample_size: int
    pooling: PooledMoments
    is_whole: bool = False
    has_indices: bool = False
    preprocessing: dict[Node, Callable[[Sequence[Tensor], int | None], Tensor]] = field(
        default_factory=dict
    )
    laws: dict[Node, EntryLaw] = field(default_factory=dict)
    uses: dict[Node, list[Use]] = field(default_factory=lambda: defaultdict(list))
    widths: dict[Node, int] = field(default_factory=dict)
    fan_ins: dict[Node, int] = field(default_factory=dict)
    places: dict[Node, Place] = field(default_factory=dict)
    refusals: dict[Node, str] = field(default_factory=dict)
    lines: dict[Node, tuple[str, str, str]] = field(default_factory=dict)
    leak: str | None = None
    latest_input: Hidden | Unreadable | None = None

    @property
    def first_node(self) -> int:
        """The number of a graph's first node among the samples, whose labels its nodes share."""
        return 0 if self.is_whole else self.samples


@dataclass
class TorchCall:
    """A call of a torch function, with its result and with the values of its tensors."""

    trace: Trace
    place: Place
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    values: dict[int, Value]
    result: Any = None

    @property
    def tensors(self) -> list[Tensor]:
        """The operands: those arguments whose values matter."""
        return [t for t in tensors_in((self.args, self.kwargs)) if id(t) in self.values]

    @property
    def results(self) -> list[Tensor]:
        return list(tensors_in(self.result))

    def operands(self, kind: type[V]) -> list[V]:
        return [value for value in self.values.values() if isinstance(value, kind)]

    def through(self, rule: Callable[..., Any], *first: Any) -> Any:
        """Calls a reader with this call's arguments. Arguments that it cannot take have no rule."""
        try:
            return rule(*first, *self.args, **self.kwargs)
        except InputError:
            raise
        except (TypeError, *SHAPE_ERRORS) as error:
            raise self.unknown() from error

    def value(self, arg: Any) -> Value | None:
        return self.values.get(id(arg)) if isinstance(arg, Tensor) else None

    def traced(self, arg: Any) -> Data | Hidden:
        """The value of an argument that must depend on x."""
        value = self.value(arg)
        if not isinstance(value, Data | Hidden):
            raise self.unknown()
        return value

    def static(self, arg: Any) -> Static:
        """The value of an argument that must not depend on x."""
        value = self.value(arg)
        if not isinstance(value, Static):
            raise NoRule(
                f"calls {self.name} on two tensors that both depend on x, as attention does. Only "
                "entrywise products of independent branches have a rule."
            )
        return value

    def note(self, node: Node, operation: str, numbers: str = "", name: str = "") -> None:
        """Enters a node in the account that the user can print."""
        self.trace.places[node] = self.place
        self.trace.lines[node] = name or self.place.name or "forward", operation, numbers

    def unknown(self) -> NoRule:
        return NoRule(
            f"calls {self.name}, for which there is no infinite-width rule with these arguments. "
            "Write the layer with operations that have one."
        )


def primitive(names: str) -> Callable[[F], F]:
    """Enters a reader that makes nodes, for the torch functions of these names.

    The reader takes the `TorchCall` and then the function's own arguments, and returns the `Hidden`
    value of the result, or a list of them.
    """
    return _entered_in(PRIMITIVES, names)


def composite(names: str) -> Callable[[F], F]:
    """Enters torch code that is run, and read, in place of the functions of these names.

    It takes the function's own arguments, and may return NotImplemented to leave the call as it is.
    """
    return _entered_in(COMPOSITES, names)


def _entered_in(table: dict[str, Callable[..., Any]], names: str) -> Callable[[F], F]:
    def enter(function: F) -> F:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return enter
