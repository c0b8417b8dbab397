"""The kernels of a graph network whose samples are the nodes of one graph.

Between two products with the graph's matrix, the nodes are samples like any others. So the network
is evaluated in stages, each of which gives C and T on all the nodes, and ends in such a product.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.samples import Batch
from nnrmt.theory.limits.calls import SAMPLE
from nnrmt.theory.limits.evaluation import Evaluation
from nnrmt.theory.limits.first_layer import choose_laws, design_of, typical_design
from nnrmt.theory.limits.graph import Node, Term, ancestry
from nnrmt.theory.limits.layers.mixing import Propagation
from nnrmt.tracing.function import SHAPE_ERRORS, Function

Stage = tuple[list[Node], dict[Node, Tensor]]  # some nodes, and the data of their leaves

_SPARSE = 0.05  # the share of entries below which a sparse product is the quicker


def is_one_graph(function: Function, samples: Batch) -> bool:
    """Whether the rows of x are the nodes of a graph: the model runs on all, but not on two."""
    if any(t.ndim > 2 for t in samples.tensors) or not 2 < len(samples) < 2**SAMPLE.bits:
        return False
    runs = []
    for batch in samples[[0, 1]], samples:
        with contextlib.suppress(*SHAPE_ERRORS), torch.no_grad():
            runs.append(len(batch) if function.run(batch) is not None else 0)
    return runs == [len(samples)]


def stages(roots: Iterable[Node], given: dict[Node, Tensor]) -> Iterator[Stage]:
    """The stages that lead to the roots, with their first layers' laws. The roots' own is last.

    `given` holds the values of the leaves, and the indices of the lookups.
    """
    roots, data = list(roots), dict(given)
    for node in ancestry(roots):
        if isinstance(node, Propagation):
            yield (stage := _stage([node.source], data))
            data[node] = _rows(node, stage[1], given.get(node))
    yield _stage(roots, data)


def _stage(roots: list[Node], data: dict[Node, Tensor]) -> Stage:
    nodes = ancestry(roots, data)
    leaves = {node: data[node] for node in nodes if node in data}
    if len({values.shape[1] for values in leaves.values()}) > 1:
        raise InputError(
            "The model combines tensors that cover different nodes of its graph. Compute each "
            "layer on all the nodes, and pick the rows that you want at the end."
        )
    choose_laws(nodes, leaves)
    return nodes, leaves


def _rows(node: Propagation, data: dict[Node, Tensor], indices: Tensor | None) -> Tensor:
    """The data of a `Propagation`, from those of its source's leaves."""
    source, some, size = node.source, next(iter(data.values())), node.matrix.shape[0]
    count = max(some.shape[1], size)
    require_memory(64 * count**2, f"A graph of {count} nodes", some.device)
    terms = {"c": Term(source)} | ({"t": Term(source, is_tangent=True)} if source.trains else {})
    evaluation, matrix = Evaluation(terms, data), _tensor(node.matrix, some.shape[1], some.device)
    known = evaluation.survey()
    columns = [torch.arange(size, device=some.device).double()[:, None]]
    columns.append(matrix @ known.mean(source).T.contiguous())
    for kernel in evaluation.kernels(some.shape[1]).values():
        columns.append(matrix @ (matrix @ kernel).T.contiguous())
    if (design := typical_design(source, data)) and not design.is_part:
        inputs, node.kurtoses, _ = design_of(source, known, slice(None))
        columns.append(matrix @ inputs[0])
    rows = torch.cat(columns, 1)
    if indices is None:
        return rows[None]
    if not -size <= indices.min() <= indices.max() < size:
        raise InputError(
            f"x holds nodes from {indices.min():.0f} to {indices.max():.0f}, but the graph has "
            f"{size} only."
        )
    return rows[indices[:, :, 0].long()]


def _tensor(matrix: sparse.csr_array, columns: int, device: torch.device) -> Tensor:
    """The matrix on all the nodes of its source, of which it may leave out the last."""
    dense = functional.pad(torch.from_numpy(matrix.toarray()), (0, columns - matrix.shape[1]))
    is_sparse = device.type == "cpu" and matrix.nnz < _SPARSE * dense.numel()
    return dense.to_sparse() if is_sparse else dense.to(device)
