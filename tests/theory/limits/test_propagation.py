"""Graph networks: each way of writing one has the same kernels."""

import pytest
import torch
from torch import nn

from nnrmt import InputError, empirical_ck, limit_kernels
from nnrmt.theory.limits import Limit
from tests.theory.limits.zoo import Net, dense

N = 9
_source = torch.Generator().manual_seed(1)
FEATURES = torch.randn(N, 3, generator=_source, dtype=torch.float64)
EDGES = torch.randint(N, (2, 20), generator=_source)
WEIGHTS = torch.rand(20, generator=_source, dtype=torch.float64)
MATRIX = FEATURES.new_zeros(N, N).index_put_((EDGES[1], EDGES[0]), WEIGHTS, accumulate=True)
NODES = torch.arange(N)


def by_edges(m, h):
    messages = h.index_select(-2, m.edges[0]) * m.weights[:, None]
    return torch.zeros_like(h).index_add_(-2, m.edges[1], messages)


def by_scattering(m, h):
    messages = m.weights[:, None] * h[..., m.edges[0], :]
    return torch.zeros_like(h).scatter_add(-2, m.edges[1, :, None].expand_as(messages), messages)


SPREADS = {
    "dense": lambda m, h: m.matrix @ h,
    "from the right": lambda m, h: (h.mT @ m.matrix.T).mT,
    "einsum": lambda m, h: torch.einsum("ij,...jf->...if", m.matrix, h),
    "edges": by_edges,
    "scatter": by_scattering,
}


def network(body, spread=SPREADS["dense"], width=32, linear=dense):
    """`body(m, hidden, *x)`, where `hidden` applies two graph layers to the nodes' features."""

    def hidden(m, x):
        h = spread(m, m.first(x)).relu()
        return m.second(h + spread(m, h)).relu()

    torch.manual_seed(0)
    layers = {"first": linear(3, width), "second": dense(width, 32), "head": dense(32, 1, bias=0.0)}
    graph = {"matrix": MATRIX, "edges": EDGES, "weights": WEIGHTS, "features": FEATURES}
    model = Net(lambda m, *x: body(m, lambda x: hidden(m, x), *x), **layers, **graph)
    model.register_buffer("sparse", MATRIX.to_sparse())
    return model.double()


def by_index(m, hidden, nodes):
    return m.head(hidden(m.features)[nodes])


def all_at_once(m, hidden, x):
    return m.head(hidden(x))


@pytest.fixture(scope="module")
def kernels():
    return limit_kernels(network(by_index), NODES)


def assert_same(found, kernels, index=...):
    for name in ("ck", "ntk", "nngp"):
        torch.testing.assert_close(getattr(found, name), getattr(kernels, name)[index])


@pytest.mark.parametrize("spread", [*SPREADS.values(), lambda m, h: torch.sparse.mm(m.sparse, h)])
def test_all_the_rows_of_features_are_the_nodes(kernels, spread):
    assert_same(limit_kernels(network(all_at_once, spread), FEATURES), kernels)


def test_the_matrix_may_be_an_argument(kernels):
    def body(m, x, matrix):
        h = (matrix @ m.first(x)).relu()
        return m.head(m.second(h + matrix @ h).relu())

    model = network(None)
    model.body = body
    assert_same(limit_kernels(model, (FEATURES, MATRIX)), kernels)


@pytest.mark.parametrize("spread", SPREADS)
def test_a_graph_as_one_sample_has_its_nodes_as_positions(kernels, spread):
    found = limit_kernels(network(all_at_once, SPREADS[spread]), FEATURES[None])
    torch.testing.assert_close(found.ntk[0, 0], kernels.ntk.trace())


def test_the_samples_may_name_any_nodes(kernels):
    rows, columns = torch.tensor([4, -1, 4]), torch.tensor([0, 4])
    assert_same(limit_kernels(network(by_index), rows, columns), kernels, (rows[:, None], columns))
    with pytest.raises(InputError, match="nodes from 0 to 9, but the graph has 9"):
        limit_kernels(network(by_index), torch.arange(N + 1))


def test_the_samples_may_pick_rows_of_the_matrix():
    before = network(lambda m, hidden, nodes: m.head(m.matrix[nodes] @ hidden(m.features)))
    after = network(lambda m, hidden, nodes: m.head((m.matrix @ hidden(m.features))[nodes, :]))
    assert_same(limit_kernels(before, NODES.flip(0)), limit_kernels(after, NODES.flip(0)))


def test_uniform_weights_keep_their_law_through_the_graph():
    model = network(lambda m, _, nodes: m.head((m.matrix @ m.first(m.features)).cos()[nodes]))
    model.first, model.head = nn.Linear(3, 2**15).double(), dense(2**15, 1).double()
    drawn, found = empirical_ck(model, NODES), limit_kernels(model, NODES, kernels=["ck"]).ck
    inputs = MATRIX @ torch.cat([FEATURES, FEATURES.new_ones(N, 1)], 1) / 3
    squares = torch.cdist(inputs, inputs).square(), torch.cdist(inputs, -inputs).square()
    gaussian = sum((-square / 2).exp() for square in squares) / 2
    assert (found - drawn).norm() < (gaussian - drawn).norm() / 2


def test_gradients_reach_the_features_of_all_the_nodes():
    model, x = network(all_at_once), FEATURES.clone().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: limit_kernels(model, x, differentiable=True).ntk.sum(), x, fast_mode=True
    )


def test_what_is_no_kernel_of_the_nodes_is_refused():
    with pytest.raises(InputError, match="rows of the samples before the head"):
        limit_kernels(network(lambda m, hidden, nodes: m.head(hidden(m.features))[nodes]), NODES)
    with pytest.raises(InputError, match="rows that are not the samples"):
        limit_kernels(network(lambda m, hidden, x: m.head(hidden(x).flip(0))), FEATURES)
    with pytest.raises(InputError, match="indices of the nodes"):
        limit_kernels(network(all_at_once), FEATURES, FEATURES + 1)
    other = network(by_index)
    other.matrix = MATRIX.T
    with pytest.raises(InputError, match="each draw has another limit"):
        Limit(network(by_index), NODES, draws=[other])
