"""A network at infinite width, as a graph with a node for each hidden tensor.

The features of a hidden tensor h are independent and identically distributed, so a few means over
them describe it. For two samples, at a position (a pixel or a token) of each,

    C = mean of h·h′,    T = mean of ⟨∇θh, ∇θh′⟩,

and for one sample at one position μ = mean of h. The rule of a node gives these from those of its
inputs. The rules are in `layers`, and the CK, the NTK and the NNGP kernel are `Term`s of the graph.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.theory.gaussian import PairTile, Parallel

_SERIALS = itertools.count()


class NoRule(Exception):
    """Raised for a call that has no rule. Its text goes on from the layer's name, as a sentence."""


def no_limit(reason: str, options: str = "") -> InputError:
    """The refusal of a model that has kernels, but no rules for them."""
    return InputError(
        f"{reason} nnrmt.mean_kernels(build, x{options}) needs no rules: it averages the kernels "
        "of fresh models."
    )


class SecondMoments(NamedTuple):
    """C and T of a node on a tile of pairs. T is None where it is 0.

    `parallel` holds the exact sines of the nearly parallel pairs, for as long as they are known.
    """

    c: Tensor
    t: Tensor | None = None
    parallel: Parallel | None = None


class Affine(NamedTuple):
    """The rule C′ = gain·C + offset and T′ = gain·T + rate·C + tangent_offset.

    Weights, gains and biases all have this form, and so does any run of them.
    """

    gain: float = 1.0
    rate: float = 0.0
    offset: float = 0.0
    tangent_offset: float = 0.0

    def then(self, later: "Affine") -> "Affine":
        return Affine(
            later.gain * self.gain,
            later.gain * self.rate + later.rate * self.gain,
            later.gain * self.offset + later.offset,
            later.gain * self.tangent_offset + later.rate * self.offset + later.tangent_offset,
        )

    def apply(self, moments: SecondMoments) -> SecondMoments:
        c, t, parallel = moments
        if t is not None:
            t = _line(t, self.gain, self.tangent_offset, is_new=bool(self.rate))
            t = t.add_(c, alpha=self.rate) if self.rate else t
        elif self.rate or self.tangent_offset:
            t = _line(c, self.rate, self.tangent_offset)
        return SecondMoments(_line(c, self.gain, self.offset), t, None if self.offset else parallel)


def _line(tensor: Tensor, slope: float, level: float, is_new: bool = False) -> Tensor:
    """slope·tensor + level in one pass, or the tensor itself if that will do."""
    if slope == 1 and not level and not is_new:
        return tensor
    return torch.add(tensor.new_full((), level), tensor, alpha=slope)


@dataclass
class Marginals:
    """What is known of each sample by itself, in tables of shape (positions, samples, ...).

    Attributes:
        data: The values at the leaves.
        means: μ, unless the node is centred.
        squares: The diagonal of C, for the nodes that another one `measures`.
        scales: The standard deviations of the input of each activation.
        prepared: Whatever a node has worked out for these samples, and keeps for the next tile.
        tolerance: The error allowed in each Gaussian expectation, if not the rule's own choice.
    """

    data: dict["Node", Tensor]
    means: dict["Node", Tensor] = field(default_factory=dict)
    squares: dict["Node", Tensor] = field(default_factory=dict)
    prepared: dict["Node", Any] = field(default_factory=dict)
    tolerance: float | None = None
    scales: dict["Node", Tensor] = field(default_factory=dict)

    def of(self, samples: Tensor) -> "Marginals":
        """The tables of some samples. What is `prepared` is shared, so it must suit any."""
        data, means, squares, scales = (
            {node: table.index_select(1, samples) for node, table in tables.items()}
            for tables in (self.data, self.means, self.squares, self.scales)
        )
        return Marginals(data, means, squares, self.prepared, self.tolerance, scales)

    def mean(self, node: "Node") -> Tensor:
        if node.is_centred:
            some = next(iter(self.data.values()))
            return some.new_zeros(()).expand(node.positions, some.shape[1])
        if node not in self.means:
            self.means[node] = node.mean(self)
        return self.means[node]


@dataclass(frozen=True)
class Constant:
    """A tensor whose entries all have one value. If it trains, it has a `rate` and `classes`."""

    value: float
    rate: float = 0.0
    classes: Tensor | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Step:
    """One call of an entrywise function. Its operands are nodes, slots and constants."""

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


class Node:
    """A hidden tensor. A subclass is one rule: it sets these attributes and writes two methods.

    Attributes:
        inputs: The nodes whose moments the rule takes, at the same pairs of positions.
        needs_all_pairs: Whether it takes those at all the P² pairs instead, in the order of rows.
            A `Gather` takes the pairs that it names.
        measures: The nodes whose `Marginals.squares` it takes.
        positions: The number of pixels or tokens.
        sources: The layers that give each feature its own randomness. Two tensors are independent
            if they have none in common.
        borrowed: For some sources, the features of theirs that this node draws on, or None for
            any. Of every other source, each feature draws on the one of its own number alone.
        centre: If the features are Gaussian, with one mean for all samples and positions and with
            gradients that do not depend on their values, that mean. Otherwise None.
        is_centred: Whether μ = 0.
        is_shared: Whether all features are equal, as those of a mask or a norm's scale are.
        trains: Whether T differs from 0.
        step: The entrywise call that made the node, if one did. A later one may extend it.
        nanoseconds: Roughly what one entry of a tile costs one core.
    """

    nanoseconds, needs_all_pairs = 1.0, False

    def __init__(self, *inputs: "Node") -> None:
        self.serial, self.inputs = next(_SERIALS), inputs
        self.measures: tuple[Node, ...] = ()
        self.positions: int = inputs[0].positions if inputs else 1
        self.sources: frozenset[object] = frozenset().union(*(node.sources for node in inputs))
        self.borrowed: dict[object, Tensor | None] = {
            source: features for node in inputs for source, features in node.borrowed.items()
        }
        self.centre: float | None = None
        self.is_centred = False
        self.step: Step | None = None
        self.is_shared: bool = bool(inputs) and all(node.is_shared for node in inputs)
        self.trains: bool = any(node.trains for node in inputs)

    @property
    def is_random(self) -> bool:
        return bool(self.sources - {"data"})

    def mean(self, known: Marginals) -> Tensor:
        """μ, of shape (positions, samples). A centred node is not asked."""
        raise NotImplementedError

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        """C and T on the tile. The inputs may have other readers, and must be left as they are."""
        raise NotImplementedError

    def affine(self) -> Affine | None:
        """The rule, if it has that form. The schedule then joins it to such rules next to it."""
        return None

    def needs(self) -> tuple["Node", ...]:
        """The nodes that must come before this one."""
        return self.inputs + self.measures


class Term(NamedTuple):
    """A kernel: `factor` times C, or T if `is_tangent`, of a node with one position."""

    node: Node
    factor: float = 1.0
    is_tangent: bool = False

    def of(self, moments: SecondMoments) -> Tensor | float:
        tile = moments.t if self.is_tangent else moments.c
        return 0.0 if tile is None else self.factor * tile[0]


@dataclass(frozen=True)
class Endpoint:
    """A tensor whose kernel is wanted, with all of a sample's entries as the features of a node.

    There are `size` entries, among which are `width` different features.
    """

    node: Node
    size: int
    width: int


def ancestry(nodes: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """The nodes and all that they need, in an order in which they can be evaluated.

    Those that are `given` need nothing.
    """
    found = set(nodes)
    waiting = list(found)
    while waiting:
        node = waiting.pop()
        new = set() if node in given else set(node.needs()) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda node: node.serial)


def total(*terms: Tensor | None) -> Tensor | None:
    """The sum of some tensors, where None stands for 0."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], start=present[0]) if present else None


def sharing(tile: PairTile, classes: Tensor | None) -> Tensor | float:
    """The indicator of the pairs of positions that share a parameter's entries.

    Those are the positions of one class. With None for `classes`, all positions share them.
    """
    if classes is None:
        return 1.0
    classes = classes.to(tile.p.device)
    return (classes[tile.p] == classes[tile.q]).double()[:, None, None]
