"""`Limit`: a model that has been read, with the samples at the leaves of its graph."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of, several
from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.samples import Batch, Samples, Source
from nnrmt.theory.chain import Chain
from nnrmt.theory.limits.chains import as_chain, graph_of
from nnrmt.theory.limits.graph import Node, ancestry
from nnrmt.theory.limits.pooling import Pooling
from nnrmt.theory.limits.reading import checks
from nnrmt.theory.limits.reading.network import Network
from nnrmt.theory.limits.sweep import Sweep, Term
from nnrmt.tracing.capture import Capture
from nnrmt.tracing.function import Function, plain_autograd
from nnrmt.tracing.inputs import Inputs
from nnrmt.tracing.parameters import Selection, chosen
from nnrmt.tracing.selection import Select

KERNELS = ("ck", "ntk", "nngp")


class Limit:
    """The infinite-width limit of a model on x and x2. It raises `InputError` if there is none.

    The arguments are those of `limit_kernels`. `draws` are other initialisations of the same model.
    Each variance is then the mean over them all, and carries that much less of one draw's noise.

    Attributes:
        caveats: Sentences that say why the limit may describe the model only roughly.
        roughness: The excess kurtosis of the first pre-activations, which the limit takes for 0.
        account: For each operation that matters, its layer, its name and the numbers read.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Source,
        x2: "Source | None" = None,
        layer: str | None = None,
        *,
        kernels: Sequence[str] = KERNELS,
        select: Select = None,
        parameters: Selection = None,
        draws: Iterable[nn.Module] = (),
    ) -> None:
        self.inputs = Inputs(model, x, x2)
        self._n = len(self.inputs.x)
        self._chain = lambda: as_chain(self._network, self._samples)
        self._wanted = several("kernels", kernels, partial(one_of, names=KERNELS))
        self._layer, self._select = layer, select
        trains = parameters is not None or any(p.requires_grad for p in model.parameters())
        trained = chosen(model, parameters) if trains and "ntk" in self._wanted else []
        with plain_autograd(self.inputs.device):
            self._samples = _joined(self.inputs)
            # Flat rows are cheap, and more of them show better whether the weights are trained.
            count = 8 if all(tensor.ndim <= 2 for tensor in self._samples.tensors) else 2
            self._probe = self._samples[[row % len(self._samples) for row in range(count)]]
            pooling, other = self._pooled(model, draws)
            self._read(Function(model, trained, self.inputs.dtype, select), pooling)
        if other and not _agree(self._data, other._data):
            raise InputError(
                "The model applies random numbers of its own to x before its first weights, so "
                "each draw has another limit. Fix those numbers, or make them a layer's weights."
            )

    @classmethod
    def of_chain(
        cls,
        chain: Chain,
        x: Tensor,
        x2: Tensor | None = None,
        kernels: Sequence[str] = ("ck", "ntk"),
    ) -> "Limit":
        """The limit of a row of dense layers, with no module. `graph_of` lists its kernels."""
        terms, data = graph_of(chain, x, x2, trains=not {"ntk", "psi"}.isdisjoint(kernels))
        limit = cls.__new__(cls)
        limit._terms, limit._data = {name: terms[name] for name in kernels}, data
        limit._n, limit._chain = len(x), lambda: chain
        limit.caveats, limit.roughness, limit.account = [], 0.0, []
        return limit

    def square(self, memory: float = 1e9, progress: bool = True) -> dict[str, Tensor]:
        """The kernels of x by name, (n, n), in float64."""
        return self._sweep(False, memory).kernels(self._n, progress)

    def cross(self, memory: float = 1e9, progress: bool = True) -> dict[str, Tensor]:
        """The kernels between x and x2 by name, (n, n2), in float64."""
        return self._sweep(True, memory).kernels(self._n, progress)

    def seconds(self, cross: bool = False) -> float:
        """Roughly how long `square`, or `cross`, takes on a CPU."""
        return self._sweep(cross, 1e9).seconds(self._n)

    def chain(self) -> Chain | None:
        """The model as a row of dense layers on the flattened samples, if it is one."""
        try:
            return self._chain()
        except InputError:  # an end that the wanted kernels did not need has no rule
            return None

    def _sweep(self, cross: bool, memory: float) -> Sweep:
        count = None if cross else self._n
        return Sweep(self._terms, {leaf: x[:, :count] for leaf, x in self._data.items()}, memory)

    def _read(self, function: Function, pooling: Pooling) -> None:
        capture = Capture(function, self._layer or "")
        self._network = network = Network(function, self._probe, self._layer, pooling)
        book, terms = network.book, {}
        features = network.features() if "ck" in self._wanted else None
        output = network.output() if self._wanted != ("ck",) else None
        if features:
            terms["ck"] = Term(features.node)
        if output:
            terms |= {"ntk": Term(output.node, output.size, True), "nngp": Term(output.node)}
        self._terms = {name: terms[name] for name in self._wanted}
        nodes = ancestry(term.node for term in terms.values())
        checks.require_rules(book, nodes)
        if output:
            checks.require_linear_end(book, output)
        # This refuses what the calls cannot show, such as a division by the size of the batch.
        (Capture(function, "") if output else capture)(self._probe)
        self._data = {
            leaf: as_float64(book.feeds[leaf].values(self._samples.tensors, len(self._probe)))
            for leaf in nodes
            if leaf in book.feeds
        }
        self.caveats = checks.caveats(book, nodes, self._data, features)
        self.roughness = checks.roughness(book, nodes, self._data)
        self.account = [book.lines[node] for node in nodes if node in book.lines]

    def _pooled(
        self, model: nn.Module, draws: Iterable[nn.Module]
    ) -> tuple[Pooling, "Limit | None"]:
        """The moments over the draws, and the first draw's limit on the probe."""
        pooling, other, probe = Pooling(model), None, Samples([self._probe])
        for draw in draws:
            pooling.add(draw)
            other = other or Limit(
                draw, probe, layer=self._layer, kernels=self._wanted, select=self._select
            )
        return pooling, other


def chain_of(
    model: nn.Module, x: Source, layer: str | None = None, draws: Iterable[nn.Module] = ()
) -> Chain | None:
    """The model as a row of dense layers, or None if it is anything else or has no limit."""
    try:
        return Limit(model, x, layer=layer, draws=draws).chain()
    except InputError:
        return None


def _joined(inputs: Inputs) -> Batch:
    """The samples of x, and then those of x2 if that is given."""
    parts = inputs.x.parts + ([] if inputs.x2 is inputs.x else inputs.x2.parts)
    if any(_form(part) != _form(parts[0]) for part in parts):
        raise InputError(
            "The samples differ in shape or in their arguments, so their positions cannot be "
            "paired. Pad x and x2 to one shape."
        )
    if len(parts) == 1:
        return parts[0].map(Tensor.detach)
    columns = zip(*(part.tensors for part in parts), strict=True)
    return parts[0].with_tensors([torch.cat(column).detach() for column in columns])


def _form(batch: Batch) -> tuple[object, ...]:
    """The shapes of one sample's tensors, and the arguments that are the same for all samples."""
    rest = batch.map(lambda _: torch.zeros((), device="cpu"))
    return [tensor.shape[1:] for tensor in batch.tensors], rest.args, [*rest.kwargs.items()]


def _agree(data: dict[Node, Tensor], other: dict[Node, Tensor]) -> bool:
    """Whether the leaves of two graphs hold the same values for the first sample."""
    mine, theirs = ([values[:, 0] for values in leaves.values()] for leaves in (data, other))
    return len(mine) == len(theirs) and all(map(torch.equal, mine, theirs))
