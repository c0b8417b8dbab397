"""What only the whole graph shows: that the rules do not hold, or hold only roughly."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nnrmt.theory.limits.calls import Trace, Use
from nnrmt.theory.limits.first_layer import LARGE_BIAS, MOST_INPUTS, excess_kurtosis, typical_design
from nnrmt.theory.limits.graph import Endpoint, Node, ancestry, no_limit
from nnrmt.theory.limits.initialisation import correlated_pair, fits_the_default
from nnrmt.theory.limits.layers.activations import Entrywise
from nnrmt.theory.limits.layers.arithmetic import Product, Scale, Shift
from nnrmt.theory.limits.layers.inputs import Tokens
from nnrmt.theory.limits.layers.linear import Weights
from nnrmt.theory.limits.layers.normalisation import Statistic
from nnrmt.theory.limits.layers.pooling import Pooling
from nnrmt.theory.limits.propagation import Stage

_FEW = 16  # features: a mean over fewer is no limit
_MOST_SAMPLES = 1 / 8  # for each neuron of a first layer's integral; λ_min is then some 15% low
_MOST_EXCESS = 0.25  # of the kurtosis of a first layer that a residual sum takes for Gaussian


def require_rules(trace: Trace, nodes: Sequence[Node]) -> None:
    """Refuses a node that has no rule, and a tensor of weights that serves twice."""
    earlier: dict[int, list[Use]] = defaultdict(list)
    for node in nodes:
        if node in trace.refusals:
            raise no_limit(trace.refusals[node])
        for use in trace.uses.get(node, ()):
            for origin in use.static.origins:
                if first := next((one for one in earlier[origin] if _overlap(one, use)), None):
                    name = repr(use.static.name) if use.static.name else "a tensor"
                    raise no_limit(
                        f"{use.place.described} uses {name} for a second time, after "
                        f"{first.place.described.replace('Layer', 'layer', 1)}. Tied, reused or "
                        "recurrent weights are not independent: give each use its own."
                    )
                earlier[origin].append(use)


def require_independence(trace: Trace, nodes: Sequence[Node]) -> None:
    """Refuses two tensors of random parameters of which one is a copy of the other."""
    uses = list(dict.fromkeys(trace.uses[node][0] for node in nodes if _is_drawn(trace, node)))
    if pair := correlated_pair([use.tensor for use in uses]):
        first, second = (_named(uses[index]) for index in pair)
        raise no_limit(
            f"The entries of {second} are correlated with those of {first}, as those of a copy "
            "are, even if it is scaled, transposed or frozen. The limit is that of independent "
            "parameters. Draw each layer afresh, as reset_parameters() does after copy.deepcopy. "
            "For f(x) − f₀(x), pass f, which has its NTK."
        )


def require_linear_end(trace: Trace, output: Endpoint) -> None:
    """Refuses a nonlinear function of a few outputs, whose gradient stays random at any width."""
    for node in _after_the_read_out(output):
        if _is_nonlinear(node):
            subject = trace.places[node].described if node in trace.places else "The model"
            raise no_limit(
                f"{subject} is not linear in the model's {output.width} random output(s), so the "
                "NTK stays random at any width. End the model with its linear read-out, or ask "
                'for kernels=["ck"].'
            )


def settle_output_bias(trace: Trace, output: Endpoint) -> str | None:
    """Gives the bias of a few outputs its true variance, or says why that cannot be known.

    The mean square of so few entries is no estimate, and in a deep network it is most of the NNGP
    kernel. The variance is known if the bias is a constant that someone chose, or if the rest of
    the model shows that PyTorch drew it. Several draws of the model estimate it well enough.
    """
    for node in dict.fromkeys(_after_the_read_out(output)):
        if not (isinstance(node, Shift) and node.variance):
            continue
        use = trace.uses[node][0]
        entries = use.static.entries.shape.numel()
        if entries * trace.pooling.draws >= _FEW or (entries == 1 and _is_round(use.tensor)):
            continue
        if not _is_default_bias(trace, node, ancestry([output.node])):
            return (
                f"There is no nngp, since it needs the variance of {_named(use)}, which its "
                f"{entries} number(s) do not show, and which is not PyTorch's default. Set that "
                "bias to 0 and add its variance to nngp yourself. The CK and NTK do not need it."
            )
        node.variance = 1 / (3 * trace.fan_ins[node.inputs[0]])
        name, kind, _ = trace.lines[node]
        numbers = f"variance {node.variance:.4g}, as PyTorch draws it"
        trace.lines[node] = name, kind, numbers + ", frozen" * (not node.rate)
    return None


def caveats(
    trace: Trace, nodes: Sequence[Node], stages: Sequence[Stage], ck: Endpoint | None, n: int
) -> list[str]:
    """Sentences that say why the limit may describe this model on n samples only roughly."""
    rough = (sentence for stage in stages for sentence in _taken_for_gaussian(trace, *stage))
    return [*_bottlenecks(trace, nodes, ck), *dict.fromkeys(rough), *_unresolved(nodes, n)]


def _overlap(first: Use, second: Use) -> bool:
    """Whether two uses of one tensor may share entries, as all but disjoint slices of it do."""
    a, b = first.static, second.static
    if first is second or a.is_whole or b.is_whole or not a.name or a.name != b.name:
        return first is not second
    return bool(torch.isin(a.entries.indices(), b.entries.indices()).any())


def _named(use: Use) -> str:
    layer = use.place.described
    return (
        repr(use.static.name) if use.static.name else f"a buffer in {layer[0].lower()}{layer[1:]}"
    )


def _is_drawn(trace: Trace, node: Node) -> bool:
    """Whether the node is a layer of weights or a bias whose entries are random."""
    return node in trace.laws and trace.laws[node].variance > 0


def _after_the_read_out(output: Endpoint) -> Iterator[Node]:
    """The nodes between the last weights and the output, if that has only a few features."""
    waiting = [output.node] if output.width < _FEW else []
    while waiting:
        if not isinstance(node := waiting.pop(), Weights):
            yield node
            waiting += node.needs()


def _is_round(number: Tensor) -> bool:
    """Whether it has two digits, as 0.01 has. One float32 draw in 100,000 has so few."""
    value = float(number.detach().flatten()[0])
    return math.isclose(value, float(f"{value:.2g}"), rel_tol=1e-7)


def _is_default_bias(trace: Trace, bias: Node, nodes: Sequence[Node]) -> bool:
    """Whether all the random biases fit PyTorch's default law, and enough entries bear that out.

    Those entries are the other biases, or else the weights of this bias's own layer.
    """

    def fits(node: Node, layer: Node) -> bool:
        return fits_the_default(trace.uses[node][0].tensor, trace.fan_ins[layer])

    shifts = (node for node in nodes if isinstance(node, Shift) and _is_drawn(trace, node))
    biases = [
        node for node in shifts if isinstance(node.inputs[0], Weights) and node.classes is None
    ]
    if bias not in biases or not all(fits(node, node.inputs[0]) for node in biases):
        return False
    is_borne_out = any(trace.uses[node][0].tensor.numel() >= _FEW for node in biases)
    return is_borne_out or fits(bias.inputs[0], bias.inputs[0])


def _is_nonlinear(node: Node) -> bool:
    if isinstance(node, Product):
        return all(part.is_random for part in node.inputs)
    if isinstance(node, Entrywise | Statistic) or (isinstance(node, Scale) and node.rate):
        return any(part.is_random for part in node.needs())
    return False


def _bottlenecks(trace: Trace, nodes: Sequence[Node], ck: Endpoint | None) -> Iterator[str]:
    widths = [
        (trace.widths[node], trace.places[node].described)
        for node in nodes
        if node in trace.widths and node.needs()[0].is_random
    ]
    widths += [(ck.width, "The CK")] if ck and ck.node.is_random else []
    (least, subject), most = min(widths, default=(0, "")), max(widths, default=(0, ""))[0]
    if 0 < least < _FEW and 4 * least <= most:
        yield (
            f"{subject} averages over only {least} random features, which the limit takes for "
            "infinitely many. The model's kernels stay random unless that number grows too."
        )


def _taken_for_gaussian(
    trace: Trace, nodes: Sequence[Node], data: dict[Node, Tensor]
) -> Iterator[str]:
    """The parameters that are far from Gaussian, and whose law no first layer takes."""
    bent = [node.inputs[0] for node in nodes if isinstance(node, Entrywise) and not node.law]
    designs = {u: typical_design(u, data) for u in bent}
    beyond = [
        u for u, design in designs.items() if not design or len(design.kurtoses) > MOST_INPUTS
    ]
    sources = frozenset().union(*(u.sources for u in beyond))
    for node in nodes:
        if node.serial not in sources or not trace.laws[node].excess:
            continue
        if isinstance(node, Shift):
            cause = "a large bias that is" * (node.variance >= LARGE_BIAS)
        else:
            design = typical_design(node, data)
            is_far = design is not None and excess_kurtosis(design) > _MOST_EXCESS
            is_far = is_far or isinstance(node.inputs[0], Tokens)
            cause = "few effective inputs, and weights that are" * is_far
        if cause:
            yield (
                f"{trace.places[node].described} has {cause} not Gaussian. The limit takes them to "
                f"be, since it has their real law only in a first layer of up to {MOST_INPUTS:,} "
                "inputs. The entries may be off by a few percent, and the smallest eigenvalues by "
                "far more: draw them with nn.init.normal_."
            )


def _unresolved(nodes: Sequence[Node], n: int) -> Iterator[str]:
    """A first layer whose neurons are too few for λ_min. Each counts once at each position."""
    pooled = {node.inputs[0] for node in nodes if isinstance(node, Pooling)}
    for node in nodes:
        law = node.law if isinstance(node, Entrywise) else None
        if not law or law.is_linear:
            continue
        if n > _MOST_SAMPLES * law.neurons * law.terms * (1 if node in pooled else node.positions):
            yield (
                f"The first layer is integrated over {law.neurons:,} neurons, which fix the "
                f"entries of the kernels, but put the smallest of {n:,} eigenvalues too low. Take "
                "fewer samples for those, or draw that layer with nn.init.normal_, which is exact "
                "and faster."
            )
            return
