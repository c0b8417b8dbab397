"""What only the whole graph shows: that the rules do not hold, or hold only roughly."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.theory.limits.calls import Trace, Use
from nnrmt.theory.limits.graph import Endpoint, Node
from nnrmt.theory.limits.layers.activations import Entrywise
from nnrmt.theory.limits.layers.arithmetic import Product, Scale, Shift
from nnrmt.theory.limits.layers.inputs import Tokens, Vectors
from nnrmt.theory.limits.layers.linear import Weights
from nnrmt.theory.limits.layers.normalisation import Statistic
from nnrmt.theory.limits.layers.pooling import Gather

_FEW = 16  # features: a mean over fewer is no limit
_MOST_EXCESS = 0.5  # of the kurtosis of a pre-activation; at 1.2 a kernel errs by some 4%
_LARGE_BIAS = 0.25  # a variance that spreads the neurons over the bends of the usual activations


def require_rules(trace: Trace, nodes: Sequence[Node]) -> None:
    """Refuses a node that has no rule, and a tensor of weights that serves twice."""
    first: dict[int, Use] = {}
    for node in nodes:
        if node in trace.refusals:
            raise InputError(trace.refusals[node])
        for use in trace.uses.get(node, ()):
            for origin in use.static.origins:
                if first.setdefault(origin, use) is not use:
                    name = repr(use.static.name) if use.static.name else "a tensor"
                    raise InputError(
                        f"{use.place.described} uses {name} for a second time, after "
                        f"{first[origin].place.described.replace('Layer', 'layer', 1)}. Tied or "
                        "reused weights are not independent: give each use its own, or use "
                        "empirical_ck and empirical_ntk."
                    )


def require_linear_end(trace: Trace, output: Endpoint) -> None:
    """A few outputs stay random at any width, and so does a gradient that depends on them."""
    waiting = [output.node] if output.width < _FEW else []
    while waiting:
        node = waiting.pop()
        if isinstance(node, Weights):
            continue
        if _is_nonlinear(node):
            subject = trace.places[node].described if node in trace.places else "The model"
            raise InputError(
                f"{subject} is not linear in the model's {output.width} random output(s), so the "
                "NTK stays random at any width. End the model with its linear read-out, or ask "
                'for kernels=["ck"].'
            )
        waiting += node.needs()


def caveats(
    trace: Trace, nodes: Sequence[Node], data: dict[Node, Tensor], ck: Endpoint | None
) -> list[str]:
    """Why the limit may describe this model only roughly."""
    return [*_bottlenecks(trace, nodes, ck), *_rough_layers(trace, nodes, data)]


def roughness(trace: Trace, nodes: Sequence[Node], data: dict[Node, Tensor]) -> float:
    """The largest excess kurtosis that a first layer's weights pass on to an activation."""
    return max((_passed_on(trace, node, data) for node in _not_gaussian(trace, nodes)), default=0.0)


def _is_random(node: Node) -> bool:
    return bool(node.sources - {"data"})


def _is_nonlinear(node: Node) -> bool:
    if isinstance(node, Product):
        return all(map(_is_random, node.inputs))
    if isinstance(node, Entrywise | Statistic) or (isinstance(node, Scale) and node.rate):
        return any(map(_is_random, node.needs()))
    return False


def _bottlenecks(trace: Trace, nodes: Sequence[Node], ck: Endpoint | None) -> Iterator[str]:
    widths = [
        (trace.widths[node], trace.places[node].described)
        for node in nodes
        if node in trace.widths and _is_random(node.needs()[0])
    ]
    widths += [(ck.width, "The CK")] if ck and _is_random(ck.node) else []
    (least, subject), most = min(widths, default=(0, "")), max(widths, default=(0, ""))[0]
    if 0 < least < _FEW and 4 * least <= most:
        yield (
            f"{subject} averages over only {least} random features, which the limit takes for "
            "infinitely many. The model's kernels stay random unless that number grows too."
        )


def _not_gaussian(trace: Trace, nodes: Sequence[Node]) -> list[Node]:
    """The weights and biases that are not Gaussian, and that reach an activation."""
    bent = frozenset().union(*(node.sources for node in nodes if isinstance(node, Entrywise)))
    return [node for node in nodes if node.serial in bent and trace.laws[node].excess]


def _passed_on(trace: Trace, node: Node, data: dict[Node, Tensor]) -> float:
    if isinstance(node, Shift) or _is_random(node.inputs[0]):
        return 0.0
    return abs(trace.laws[node].excess) * _concentration(node.inputs[0], data)


def _rough_layers(trace: Trace, nodes: Sequence[Node], data: dict[Node, Tensor]) -> Iterator[str]:
    for node in _not_gaussian(trace, nodes):
        if isinstance(node, Shift):
            cause = "a large bias that is" if node.variance >= _LARGE_BIAS else ""
        else:
            is_rough = _passed_on(trace, node, data) > _MOST_EXCESS
            cause = "few effective inputs, and weights that are" if is_rough else ""
        if cause:
            yield (
                f"{trace.places[node].described} has {cause} not Gaussian, but the limit takes its "
                "outputs to be. The kernels may be off by several percent at any width: draw "
                "these parameters with nn.init.normal_."
            )


def _concentration(node: Node, data: dict[Node, Tensor]) -> float:
    """Σx⁴/(Σx²)² over the inputs of a first layer: the share of its weights' excess kurtosis that
    reaches its outputs."""
    gathers = []
    while node.inputs:
        gathers += [node] if isinstance(node, Gather) else []
        node = node.inputs[0]
    if not isinstance(node, Vectors):
        return float(isinstance(node, Tokens))
    squares = data[node][:, :256].square()
    second, fourth = squares.sum(2), squares.square().sum(2)
    for gather in reversed(gathers):
        second, fourth = gather.mix(second), gather.mix(fourth, power=2)
    return float(fourth.sum() / second.square().sum())


def settle_output_bias(trace: Trace, output: Endpoint) -> str | None:
    return None
