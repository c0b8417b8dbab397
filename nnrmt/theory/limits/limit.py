"""`limit_kernels`, and `Limit`: the graph of a network with the samples at its leaves."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.errors import AccuracyWarning, InputError
from nnrmt.numerics.checks import one_of, several
from nnrmt.numerics.randomness import Entries
from nnrmt.numerics.ranks import Group, Ranks
from nnrmt.numerics.samples import Batch, Samples, Source
from nnrmt.numerics.tensors import as_float64
from nnrmt.theory.chain import Chain
from nnrmt.theory.limits.by_layer import LayerLimits, with_positions
from nnrmt.theory.limits.chains import as_chain, as_pooled_chain, chain_graph
from nnrmt.theory.limits.evaluation import Evaluation, in_dtype
from nnrmt.theory.limits.graph import Endpoint, Node, Term, ancestry, no_limit
from nnrmt.theory.limits.initialisation import PooledMoments
from nnrmt.theory.limits.layers.mixing import Mixing
from nnrmt.theory.limits.propagation import is_one_graph, stages
from nnrmt.theory.limits.tracing import ForwardPass
from nnrmt.theory.limits.validity import (
    caveats,
    require_independence,
    require_linear_end,
    require_rules,
    settle_output_bias,
)
from nnrmt.tracing.capture import Capture
from nnrmt.tracing.function import Function, Select, plain_autograd
from nnrmt.tracing.independence import refusing_a_fixed_batch
from nnrmt.tracing.inputs import Inputs, Selection, chosen
from nnrmt.tracing.padding import Padding

KERNELS = ("ck", "ntk", "nngp")


@dataclass(frozen=True, eq=False, repr=False)
class LimitKernels:
    """A model's kernels at infinite width, each (n, n2), or None if it was not asked for.

    Attributes:
        ck: The limit of `empirical_ck`.
        ntk: The limit of `empirical_ntk`, summed over the outputs.
        account: What was read: the layer, the name and the numbers of each operation.
    """

    ck: Tensor | None
    ntk: Tensor | None
    _nngp: Tensor | str | None  # or why there is none
    account: Sequence[tuple[str, str, str]]

    @property
    def nngp(self) -> Tensor | None:
        """E f(x)f(x′) of one output, over the initialisations.

        Raises:
            InputError: If the last bias has too few entries to show its variance, and is neither a
                constant nor drawn by PyTorch's default.
        """
        if isinstance(self._nngp, str):
            raise InputError(self._nngp)
        return self._nngp

    def __repr__(self) -> str:
        kernels = zip(KERNELS, (self.ck, self.ntk, self._nngp), strict=True)
        held = {name: kernel for name, kernel in kernels if isinstance(kernel, Tensor)}
        shape = tuple(next(iter(held.values())).shape)
        wide = [max((len(line[column]) for line in self.account), default=0) for column in (0, 1)]
        table = [f"  {a:{wide[0]}}  {b:{wide[1]}}  {c}".rstrip() for a, b, c in self.account]
        return "\n".join([f"Infinite-width {', '.join(held)} of shape {shape}, from", *table])


def limit_kernels(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    layer: str | None = None,
    *,
    kernels: Sequence[str] = KERNELS,
    select: Select = None,
    parameters: Selection = None,
    differentiable: bool = False,
    memory: float = 1e9,
    group: Group = None,
) -> LimitKernels:
    """The CK, the NTK and the NNGP kernel of your own model at infinite width.

    It follows the operations that the model calls, and takes each tensor of weights or biases for
    independent centred Gaussians whose variance is its mean square. A linear layer of fan-in F then
    maps a covariance C to F·v_w·C + v_b, and an activation σ maps it to E σ(u)σ(u′). Each F keeps
    its real value, so the results compare directly with `empirical_ck` and `empirical_ntk`.
    docs/limits.md lists the layers.

    Args:
        model: As it was initialised, and in eval mode. It is not changed.
        x: n samples, in any form that `empirical_ntk` takes. The kernels have its device and dtype.
        x2: n2 samples of the same shape; by default `x`.
        layer: The module whose output gives the CK; by default the last linear layer's input does.
        kernels: Those to compute. The CK alone needs no derivative, and no rule for later layers.
        select: Picks the tensor from what the model returns.
        parameters: Those that train; by default all that require grad.
        differentiable: Whether gradients flow from the kernels to `x` and `x2`, though never to the
            parameters. docs/limit_gradients.md has examples.
        memory: About how many bytes to use, in the backward pass too, besides the results and a few
            numbers for each layer, sample and position.
        group: A `torch.distributed` process group whose ranks share the work. Each passes the same
            arguments, and gets the whole result.

    Returns:
        An object with the (n, n2) tensors `ck`, `ntk` and `nngp`. Printed, it shows what was read.

    Raises:
        InputError: If the rules do not hold, as for tied, copied or trained weights, max
            pooling or attention. The message names the layer and the remedy.

    Warns:
        AccuracyWarning: If they hold only roughly, as after a layer of very few features.

    Examples:
        >>> import torch, nnrmt
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(20, 4000), nn.Tanh(), nn.Linear(4000, 1))
        >>> x = torch.randn(5, 20)
        >>> limit, drawn = nnrmt.limit_kernels(model, x).ntk, nnrmt.empirical_ntk(model, x)
        >>> bool((drawn - limit).norm() < 0.1 * limit.norm())
        True
    """
    with Ranks(group) as ranks:
        ranks.refuse_gradients(differentiable)
        options: dict[str, Any] = {"kernels": kernels, "select": select, "parameters": parameters}
        limit = Limit(model, x, x2, layer, differentiable=differentiable, **options)
        ranks.agree(model=model, x=limit.inputs.x, x2=limit.inputs.x2, memory=memory)
        if not differentiable:
            limit.inputs.warn_of_detaching("Pass differentiable=True.")
        for caveat in limit.caveats:
            warnings.warn(caveat, AccuracyWarning, stacklevel=2)
        found = limit.cross(memory, ranks=ranks)
    dtype, device = limit.inputs.result_dtype, limit.inputs.result_device
    ck, ntk, nngp = (in_dtype(found.pop(k), dtype, device) if k in found else None for k in KERNELS)
    return LimitKernels(ck, ntk, limit.unavailable.get("nngp", nngp), limit.account)


class Limit:
    """The infinite-width limit of a network on x and x2: its graph, with the samples at the leaves.

    The arguments are those of `limit_kernels`, and a model without a limit raises `InputError`.
    `draws` are other initialisations of the same model. Each variance is then the mean over them
    all, and carries that much less of one draw's noise, or none if `laws` has the parameter's exact
    law. A limit holds on to none of the models.
    `layers` are those to keep for `by_layer`, each with the axis of its features.

    Attributes:
        caveats: Sentences that say why the limit may describe the model only roughly.
        account: For each operation that matters, its layer, its name and the numbers read.
        unavailable: The kernels that were asked for but cannot be given, each with the cause.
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
        differentiable: bool = False,
        laws: Mapping[str, Entries] | None = None,
        layers: Mapping[str, int] | None = None,
    ) -> None:
        self.inputs = inputs = Inputs(model, x, x2)
        self._n, wanted = len(inputs.x), several("kernels", kernels, partial(one_of, names=KERNELS))
        trains = parameters is not None or any(p.requires_grad for p in model.parameters())
        trained = chosen(model, parameters) if trains and "ntk" in wanted else []
        with plain_autograd(inputs.device):
            samples = _joined(inputs) if differentiable else _joined(inputs).map(Tensor.detach)
            pooling, other = PooledMoments(model, laws), None
            for draw in draws:
                pooling.add(draw)
                other = other or draw
            function = Function(model, trained, inputs.dtype, select)
            read = partial(self._traced, function, layer, pooling, wanted, layers or {})
            try:
                forward = read(probe := _probe(samples))
            except InputError:
                if inputs.x2 is not inputs.x or not is_one_graph(function, samples):
                    raise
                forward = read(probe := samples.map(Tensor.detach), is_whole=True)
            trace, ends = forward.trace, [term.node for term in self._terms.values()]
            nodes = ancestry(roots := [*ends, *self._layers.values()])
            self._parameter_names = {
                n: [u.static.name for u in uses] for n, uses in trace.uses.items()
            }
            batch = None if trace.is_whole else len(probe)
            given = {
                leaf: as_float64(trace.preprocessing[leaf](samples.tensors, batch))
                for leaf in nodes
                if leaf in trace.preprocessing
            }
            self._constants = _constants(nodes, given)
            if other is not None:
                again = Limit(other, Samples([probe]), None, layer, kernels=wanted, select=select)
                _require_agreement(self._constants, again._constants)
            steps = list(stages(roots, given))
        self._data = steps[-1][1]
        features = forward.features if "ck" in wanted else None
        self.caveats = caveats(trace, nodes, steps, features, self._n)
        self.account = [trace.lines[node] for node in nodes if node in trace.lines]

    @classmethod
    def of_chain(
        cls,
        chain: Chain,
        x: Tensor,
        x2: Tensor | None = None,
        kernels: Sequence[str] = ("ck", "ntk"),
        layers: Mapping[str, int] | None = None,
    ) -> "Limit":
        """The limit of a row of dense layers, with no module. `chain_graph` lists its kernels.

        Its `layers` are named as the runs of an `MLP`'s activation are, as in "activation#2".
        """
        terms, data = chain_graph(chain, x, x2, trains=not {"ntk", "psi"}.isdisjoint(kernels))
        limit = cls.__new__(cls)
        limit._terms, limit._data = {name: terms[name] for name in kernels}, data
        depths = {name: name.partition("#")[2] or len(chain.hidden) for name in layers or ()}
        limit._layers = {name: terms[f"ck_{depth}"].node for name, depth in depths.items()}
        limit._parameter_names = {}
        limit._n, limit._chain = len(x), lambda data: chain
        limit.caveats, limit.account, limit.unavailable = [], [], {}
        return limit

    def square(self, memory: float = 1e9, progress: bool = True) -> dict[str, Tensor]:
        """The kernels of x by name, (n, n), in float64."""
        return self._evaluation(False, memory).kernels(self._n, progress)

    def cross(
        self, memory: float = 1e9, progress: bool = True, ranks: Ranks | None = None
    ) -> dict[str, Tensor]:
        """The kernels between x and x2 by name, (n, n2), in float64."""
        return self._evaluation(True, memory).kernels(self._n, progress, ranks=ranks)

    def by_layer(self, memory: float = 1e9) -> LayerLimits:
        """The limits at the `layers` that it was made with."""
        ntk = self._terms.get("ntk")
        return LayerLimits(self._layers, self._data, ntk, self._parameter_names, memory)

    def seconds(self, cross: bool = False) -> float:
        """Roughly how long `square`, or `cross`, takes on a CPU."""
        return self._evaluation(cross, 1e9).seconds(self._n)

    def chain(self) -> Chain | None:
        """The network as a row of dense layers on the flattened samples, or as pooled channels."""
        try:
            return self._chain(self._data)
        except InputError:  # an activation that the kernels did not need cannot be analysed
            return None

    def _evaluation(self, cross: bool, memory: float) -> Evaluation:
        data = {leaf: x if cross else x[:, : self._n] for leaf, x in self._data.items()}
        return Evaluation(self._terms, data, memory)

    def _traced(
        self,
        function: Function,
        layer: str | None,
        pooling: PooledMoments,
        wanted: Sequence[str],
        layers: Mapping[str, int],
        probe: Batch,
        is_whole: bool = False,
    ) -> ForwardPass:
        """Reads a pass on some samples, or on the whole of a graph whose nodes they are."""
        capture = Capture(function, layer or "")
        with refusing_a_fixed_batch(function, self.inputs.x):
            forward = ForwardPass(function, probe, layer, pooling, layers, is_whole)
            self._read(forward, wanted, layers)
            if "ck" in wanted:
                _refuse_padding(function.model, self.inputs, forward.features)
            # This refuses what the calls cannot show, such as a division by the batch's size.
            if not is_whole:
                (capture if wanted == ("ck",) else Capture(function, ""))(probe)
        return forward

    def _read(self, forward: ForwardPass, wanted: Sequence[str], layers: Mapping[str, int]) -> None:
        """Takes the wanted kernels from the traced graph, once the rules are shown to hold."""
        trace, terms = forward.trace, {}
        if "ck" in wanted:
            terms["ck"] = Term(forward.features.node)
        if wanted != ("ck",):
            output = forward.output
            terms |= {"ntk": Term(output.node, output.size, True), "nngp": Term(output.node)}
        self._layers = {k: with_positions(forward.hidden(k), axis) for k, axis in layers.items()}
        nodes = ancestry([*(term.node for term in terms.values()), *self._layers.values()])
        require_rules(trace, nodes)
        require_independence(trace, nodes)
        if "ntk" in terms:
            require_linear_end(trace, output)
        cause = settle_output_bias(trace, output) if "nngp" in wanted else None
        self.unavailable = {"nngp": cause} if cause else {}
        self._terms = {name: terms[name] for name in wanted if name not in self.unavailable}
        if not self._terms:
            raise InputError(cause)
        self._chain: Callable[[dict[Node, Tensor]], Chain | None] = lambda data: None
        with contextlib.suppress(InputError):  # an end that no wanted kernel needs may have no rule
            if "ntk" not in terms:
                require_rules(trace, nodes := ancestry([forward.output.node]))
                require_independence(trace, nodes)
            ends = forward.features, forward.output
            self._chain = lambda data: as_chain(*ends) or as_pooled_chain(ends[0], data)


def _refuse_padding(model: nn.Module, inputs: Inputs, features: Endpoint) -> None:
    """`empirical_ck` leaves out the positions that a mask hides, and the limit would not."""
    if features.size > features.width and Padding.of(model, inputs.sets):
        raise InputError(
            "The layer of the CK has a vector for each token, and its limit would count padding. "
            'Name a pooled layer with layer=, or ask for kernels=["ntk", "nngp"].'
        )


def _probe(samples: Batch) -> Batch:
    """The samples to trace. Flat rows are cheap, and more of them show trained weights better."""
    is_flat = all(tensor.ndim <= 2 for tensor in samples.tensors)
    has_tokens = not all(tensor.is_floating_point() for tensor in samples.tensors)
    count = 2 if not is_flat else 8 if has_tokens else min(max(len(samples), 8), 32)
    return samples[[row % len(samples) for row in range(count)]].map(Tensor.detach)


def _joined(inputs: Inputs) -> Batch:
    """The samples of x, and then those of x2 if that is given."""
    parts = inputs.x.parts + ([] if inputs.x2 is inputs.x else inputs.x2.parts)
    if any(_form(part) != _form(parts[0]) for part in parts):
        raise InputError(
            "The samples differ in shape or in their arguments, so their positions cannot be "
            "paired. Pad x and x2 to one shape."
        )
    if len(parts) == 1:
        return parts[0]
    columns = zip(*(part.tensors for part in parts), strict=True)
    return parts[0].with_tensors([torch.cat(column) for column in columns])


def _form(batch: Batch) -> tuple[object, ...]:
    """What all samples must have in common: their tensors' shapes, and their other arguments."""
    rest = batch.map(lambda _: torch.zeros((), device="cpu"))
    return [tensor.shape[1:] for tensor in batch.tensors], rest.args, [*rest.kwargs.items()]


def _constants(nodes: Sequence[Node], data: dict[Node, Tensor]) -> list[Tensor]:
    """What all draws of a model must have in common: the first sample's data, and the matrices."""
    matrices = [node.matrix for node in nodes if isinstance(node, Mixing)]
    parts = [torch.from_numpy(part) for m in matrices for part in (m.indices, m.data)]
    return [*(values[:, 0].detach() for values in data.values()), *parts]


def _require_agreement(mine: list[Tensor], theirs: list[Tensor]) -> None:
    if len(mine) != len(theirs) or not all(map(torch.equal, mine, theirs)):
        raise no_limit(
            "The model applies random numbers of its own to x before its first weights, or to its "
            "positions, so each draw has another limit. Fix those numbers, or make them a layer's "
            "weights."
        )
