"""Small models that have a limit, one for each rule. Each is a function of its width."""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import nnrmt
from nnrmt.models import CNN


class Net(nn.Module):
    """`body(self, *x)`, with the given modules and parameters."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            is_tensor = isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter)
            (self.register_buffer if is_tensor else self.__setattr__)(name, part)

    def forward(self, *x):
        return self.body(self, *x)


def drawn(layer, gain=2.0, bias=0.1):
    """The layer with Gaussian weights of variance gain/fan-in, and biases of variance `bias`."""
    nn.init.normal_(layer.weight, std=math.sqrt(gain / layer.weight[0].numel()))
    if layer.bias is not None:
        nn.init.normal_(layer.bias, std=math.sqrt(bias))
    return layer


def dense(inputs, outputs, gain=2.0, bias=0.1):
    return drawn(nn.Linear(inputs, outputs, bias is not None), gain, bias)


def conv(inputs, outputs, kernel=3, kind=nn.Conv2d, **options):
    return drawn(kind(inputs, outputs, kernel, **options))


def normal(*shape, std=1.0):
    return nn.Parameter(std * torch.randn(shape))


def filled(layer, name, value):
    nn.init.constant_(getattr(layer, name), value)
    return layer


_source = torch.Generator().manual_seed(0)
ROWS = torch.randn(5, 6, generator=_source) + 0.3
LINES = torch.randn(4, 2, 7, generator=_source) + 0.3
IMAGES = torch.randn(4, 2, 4, 3, generator=_source) + 0.3
TOKENS = torch.randint(5, (5, 4), generator=_source)
MASK = (torch.arange(4) < torch.tensor([4, 2, 3, 1, 4])[:, None]).float()
GRAPH = torch.rand(5, 5, generator=_source).round() * torch.rand(
    5, 1, generator=_source
) + 0.3 * torch.eye(5)
NODES = torch.randn(4, 5, 2, generator=_source) + 0.3
GRAPHS = torch.rand(4, 5, 5, generator=_source).tril()


class Case(NamedTuple):
    build: object
    x: object
    layer: str | None


CASES = {}


def case(x=ROWS, layer=None):
    def enter(build):
        CASES[build.__name__] = Case(build, x, layer)
        return build

    return enter


@case()
def a_different_activation_in_each_layer(w):
    layers = dense(6, w), nn.ReLU(inplace=True), dense(w, w), nn.Tanh(), dense(w, w), nn.GELU()
    return nn.Sequential(*layers, dense(w, 3))


@case(layer="1")
def a_hidden_layer_and_frozen_weights(w):
    frozen = dense(w, w).requires_grad_(False)
    return nn.Sequential(dense(6, w), nn.Sigmoid(), frozen, nn.Softplus(), dense(w, 1))


@case(layer="act")
def bare_parameters_with_the_scale_outside(w):
    def body(m, x):
        h = m.act(x @ m.u.T / math.sqrt(6) + 0.3 * m.b)
        h = torch.einsum("bi,oi->bo", h, m.v / math.sqrt(w)).sin()
        return (m.a @ h.T).mul_(w**-0.5)

    return Net(body, u=normal(w, 6), b=normal(w), v=normal(w, w), a=normal(w), act=nn.ELU())


@case()
def a_formula_and_a_constant_bias(w):
    def body(m, x):
        z = m.first(2 * x.tanh() - 1)
        h = torch.where(z > 0, z * z.sigmoid(), 0.2 * z) - 0.4
        return m.head(m.second(h).clamp(-1, 2) + 0.5)

    first, second = filled(dense(6, w), "bias", 0.7), dense(w, w, bias=None)
    return Net(body, first=first, second=second, head=dense(w, 2))


@case()
def residual_sums(w):
    def body(m, x):
        h = m.first(x)
        h += 0.7 * m.second(F.relu(h))
        return m.head(h.relu() + m.third(h.tanh()).sigmoid())

    return Net(body, first=dense(6, w), second=dense(w, w), third=dense(w, w), head=dense(w, 1))


@case()
def concatenation(w):
    def body(m, x):
        h = m.first(x).relu()
        return m.head(m.mix(torch.cat([x, h, 2 * m.second(h).tanh()], dim=1)).relu())

    parts = {"first": dense(6, w), "second": dense(w, w // 2), "mix": dense(6 + w + w // 2, w)}
    return Net(body, **parts, head=dense(w, 1))


@case()
def a_gate(w):
    def body(m, x):
        return m.head(m.gate(x).sigmoid() * m.value(x))

    return Net(body, gate=dense(6, w), value=dense(6, w), head=dense(w, 1, 30.0))


@case()
def norms_before_and_after_activations(w):
    gain = filled(filled(nn.LayerNorm(w), "weight", 1.5), "bias", 0.3)
    first = dense(6, w, 5.0), gain, nn.Tanh(), dense(w, w), nn.ReLU(), nn.LayerNorm(w)
    return nn.Sequential(*first, dense(w, w), nn.RMSNorm(w), nn.ReLU(), dense(w, 1, 30.0))


@case()
def batch_norm_dropout_and_prelu(w):
    norm = filled(nn.BatchNorm1d(w, eps=1.0), "weight", 2.0)
    return nn.Sequential(dense(6, w), norm, nn.PReLU(w), nn.Dropout(0.5), dense(w, 1, 30.0)).eval()


@case()
def default_residual_layer_norm(w):
    def body(m, x):
        h = m.first(x)
        return m.head(m.norm(h + m.block(h)))

    block = nn.Sequential(nn.LayerNorm(w), nn.Linear(w, 2 * w), nn.GELU(), nn.Linear(2 * w, w))
    return Net(body, first=nn.Linear(6, w), block=block, norm=nn.LayerNorm(w), head=nn.Linear(w, 2))


@case()
def the_built_in_mlp(w):
    seed = int(torch.randint(2**31, ()))
    return nnrmt.MLP(6, [w, w], "relu", seed, weight_std=1.2, bias_std=0.5)


@case(IMAGES)
def the_built_in_cnn(w):
    return CNN((2, 4, 3), [w, w], "tanh", int(torch.randint(2**31, ())), pooling="average")


@case(LINES)
def stride_dilation_and_zero_padding(w):
    first = conv(2, w, kind=nn.Conv1d, padding=2, dilation=2)
    second = conv(w, w, 2, nn.Conv1d, stride=2, padding=1)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), dense(4 * w, 2))


@case(IMAGES)
def circular_padding_and_global_pooling(w):
    first = conv(2, w, padding=1, padding_mode="circular"), nn.ReLU()
    second = conv(w, w, (2, 1)), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*first, *second, nn.Flatten(), dense(w, 1))


@case(IMAGES)
def average_pooling_and_a_group_norm(w):
    first = conv(2, w, padding="same"), nn.GroupNorm(2, w), nn.ReLU(), nn.AvgPool2d(2, 2, 1)
    return nn.Sequential(*first, conv(w, w, 1), nn.ReLU(), nn.Flatten(), dense(6 * w, 1))


@case(IMAGES, layer="act")
def reshapes_of_positions_and_an_output_at_each(w):
    def body(m, x):
        h = m.first(x.permute(0, 2, 3, 1)).flatten(1, 2)
        h = m.act(h + m.second(h.relu()).roll(1, 1))
        return m.head(h.reshape(len(x), 6, 2 * w)[:, ::3])

    return Net(body, first=dense(2, w), second=dense(w, w), act=nn.ReLU(), head=dense(2 * w, 1))


@case((TOKENS, MASK))
def embeddings_and_a_masked_mean(w):
    def body(m, tokens, mask):
        places = m.places(torch.arange(4, device=tokens.device))
        h = m.hidden((m.words(tokens) + places).tanh()).relu()
        return m.head((h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    tables = {"words": nn.Embedding(5, w, padding_idx=0), "places": nn.Embedding(4, w)}
    return Net(body, **tables, hidden=dense(w, w), head=dense(w, 1, 30.0))


@case((NODES, GRAPHS))
def graphs_with_a_fixed_matrix_and_their_own(w):
    def body(m, x, graphs):
        h = (graphs @ m.first(x)).relu()
        spread = torch.sparse.mm(m.graph, h.transpose(0, 1).flatten(1)).view(5, len(x), w)
        h = m.second(h / 2 + spread.transpose(0, 1))
        return m.head(torch.einsum("bpf,bqp->bqf", h, graphs).relu().mean(1))

    layers = {"first": nn.Linear(2, w), "second": dense(w, w, 8.0), "head": dense(w, 1)}
    return Net(body, **layers, graph=GRAPH.to_sparse())


@case(torch.tensor([3, 0, 4, 1]))
def the_nodes_of_one_graph(w):
    def body(m, nodes):
        h = (m.graph @ m.first(m.features)).relu()
        h = m.second(m.graph @ h) + m.own(h)
        return m.head((m.graph @ h.relu())[nodes] + 0.5)

    layers = {"first": dense(6, w), "second": dense(w, w), "own": dense(w, w), "head": dense(w, 1)}
    return Net(body, **layers, graph=GRAPH, features=ROWS)


@case(LINES)
def grouped_convolutions(w):
    def body(m, x):
        h = m.first(x).relu()
        return m.head(m.last(m.second(torch.cat([h, 3 * m.other(x)], 1)).relu()).relu().flatten(1))

    grouped = {"first": 2, "second": 2 * w, "last": w}
    layers = {name: conv(size, w, 2, nn.Conv1d, groups=2) for name, size in grouped.items()}
    return Net(body, **layers, other=conv(2, w, 2, nn.Conv1d), head=dense(4 * w, 1))


@case(LINES)
def a_depthwise_convolution_and_a_gate(w):
    first = conv(2, 2 * w, 1, nn.Conv1d), conv(2 * w, 2 * w, 3, nn.Conv1d, groups=2 * w, padding=1)
    halves = Net(lambda m, h: torch.mul(*h.chunk(2, 1)))
    last = conv(w, w, 1, nn.Conv1d), nn.ReLU(), nn.Flatten(), dense(7 * w, 1)
    return nn.Sequential(*first, halves, *last)


@case(IMAGES[:, :, :2, :2])
def transposed_convolutions(w):
    first = conv(2, w, (3, 1), nn.ConvTranspose2d, stride=2, padding=(1, 0), output_padding=(1, 0))
    nn.init.normal_(first.weight)
    second = conv(w, w, (2, 1), nn.ConvTranspose2d, dilation=2)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), dense(18 * w, 1))


@case()
def slices_of_one_layer_and_of_one_weight(w):
    def body(m, x):
        a, b, c = m.second(F.glu(m.first(x))).chunk(3, 1)
        h, (u, v) = F.silu(a) * b + c, m.packed.chunk(2)
        return m.head((h @ u.T).relu() + h @ v.T)

    layers = {"first": dense(6, 2 * w), "second": dense(w, 3 * w), "head": dense(w, 1)}
    return Net(body, **layers, packed=normal(2 * w, w, std=w**-0.5))
