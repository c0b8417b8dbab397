"""What is noted about the nodes while a model is read, and one call as an operation sees it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.theory.limits.graph import Node
from nnrmt.theory.limits.pooling import Pooling
from nnrmt.theory.limits.reading.feeds import Feed
from nnrmt.theory.limits.reading.formula import Step
from nnrmt.theory.limits.reading.laws import Law
from nnrmt.theory.limits.reading.layout import (
    POSITION,
    SAMPLE,
    distinct_rows,
    in_rows,
    with_features,
)
from nnrmt.theory.limits.reading.values import Data, Fixed, Hidden, Refusal, Value, tensors_in
from nnrmt.theory.limits.rules import Rows
from nnrmt.tracing.function import SHAPE_ERRORS

V = TypeVar("V", bound=Value)


@dataclass(frozen=True)
class Place:
    """A module, by its name and as a message names it."""

    name: str
    described: str


@dataclass(frozen=True, eq=False)
class Use:
    """One use of a parameter or of drawn numbers."""

    place: Place
    fixed: Fixed
    tensor: Tensor


@dataclass
class Book:
    """The notes on a pass over `samples` samples. Many nodes turn out not to matter.

    Attributes:
        pooling: The parameters' moments over other draws, if there are any.
        steps: The entrywise call that made a node.
        laws: Those of the weights and the biases.
        widths: How many features a node has, where a mean over them stands for their limit.
        refusals: Why a node has no rule.
        lines: The account of a node: its layer, its operation and the numbers that were read.
        latest_input: That of the last weights.
    """

    samples: int
    pooling: Pooling
    steps: dict[Node, Step] = field(default_factory=dict)
    feeds: dict[Node, Feed] = field(default_factory=dict)
    laws: dict[Node, Law] = field(default_factory=dict)
    uses: dict[Node, list[Use]] = field(default_factory=lambda: defaultdict(list))
    widths: dict[Node, int] = field(default_factory=dict)
    places: dict[Node, Place] = field(default_factory=dict)
    refusals: dict[Node, str] = field(default_factory=dict)
    lines: dict[Node, tuple[str, str, str]] = field(default_factory=dict)
    latest_input: Hidden | None = None

    def entries_of(self, data: Data, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A sample's entries as (positions, features along the axes), and the site of each row."""
        rows, shape = in_rows(data.entries.indices(), axes)
        size, rest = divmod(data.entries.shape.numel(), self.samples)
        owners = rows // max(size, 1)
        if rest or not owners.eq(owners[:, :1]).all():
            raise Refusal("mixes different samples. Keep the batch on the first axis.")
        entries, positions = distinct_rows(rows % size)
        return entries, (SAMPLE.put(owners[:, 0]) | POSITION.put(positions)).view(shape)

    def as_hidden(self, value: Data | Hidden, axis: int | None) -> Hidden:
        """Data become a leaf of the graph, with their features along the axis, or with one."""
        if isinstance(value, Hidden):
            return value
        entries, sites = self.entries_of(value, [] if axis is None else [axis])
        leaf = Rows(*entries.shape)
        self.feeds[leaf] = Feed(value.origin, entries)
        return Hidden((leaf,), sites if axis is None else with_features(sites, leaf.features, axis))


@dataclass
class Call:
    """A call of a torch function, with its result and with the values of its tensors."""

    book: Book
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
        return tensors_in(self.result)

    def operands(self, kind: type[V]) -> list[V]:
        return [value for value in self.values.values() if isinstance(value, kind)]

    def through(self, rule: Callable[..., Any], *first: Any) -> Any:
        """What a rule makes of the call's arguments. One that it cannot take has no rule."""
        try:
            return rule(*first, *self.args, **self.kwargs)
        except InputError:
            raise
        except (TypeError, *SHAPE_ERRORS) as error:
            raise self.unknown() from error

    def value(self, arg: Any) -> Value | None:
        return self.values.get(id(arg)) if isinstance(arg, Tensor) else None

    def traced(self, arg: Any) -> Data | Hidden:
        value = self.value(arg)
        if not isinstance(value, Data | Hidden):
            raise self.unknown()
        return value

    def fixed(self, arg: Any) -> Fixed:
        value = self.value(arg)
        if not isinstance(value, Fixed):
            raise Refusal(
                f"calls {self.name} on two tensors that both depend on x, as attention does. That "
                "has no deterministic limit here: use empirical_ck and empirical_ntk."
            )
        return value

    def note(self, node: Node, operation: str, numbers: str = "", name: str = "") -> None:
        self.book.places[node] = self.place
        self.book.lines[node] = name or self.place.name or "forward", operation, numbers

    def unknown(self) -> Refusal:
        return Refusal(
            f"calls {self.name}, for which there is no infinite-width rule with these arguments. "
            "Write the layer with operations that have one, or use empirical_ck and empirical_ntk."
        )
