"""Small models, each with something that a shortcut could get wrong. They take 6 samples."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

N = 6


class Net(nn.Module):
    """A module from a function of (self, x), its layers, and the shapes of its bare parameters."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.empty(part)) if type(part) is tuple else part)

    def forward(self, x):
        return self.function(self, x)


def randomised(model, seed=0):
    """The model in float64 and eval mode, with no weight or statistic at a special value."""
    generator = torch.Generator().manual_seed(seed)
    model = model.double().eval()
    for tensor in model.parameters():
        tensor.detach().normal_(0, 0.5, generator=generator)
    for tensor in model.buffers():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5, generator=generator)
    return model


def samples(*shape, tokens=None, seed=1):
    generator = torch.Generator().manual_seed(seed)
    if tokens:
        return torch.randint(tokens, shape, generator=generator)
    return torch.randn(shape, generator=generator, dtype=torch.float64)


@dataclass
class Case:
    model: nn.Module
    x: torch.Tensor
    by_jacobian: set[str]  # the parameters that have no faster route


CASES = {}


def case(name, model, *shape, tokens=None, by_jacobian=""):
    x = samples(N, *shape, tokens=tokens)
    CASES[name] = Case(randomised(model), x, set(by_jacobian.split()))


def chain(*layers):
    return nn.Sequential(*layers)


def headed(size, *layers):
    return chain(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(size, 2))


def mlp():
    return chain(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5), nn.GELU(), nn.Linear(5, 3))


def two_layer(m, x):
    return F.linear(torch.relu(F.linear(x, m.W)), m.a) / math.sqrt(7)


# Dense layers.
case("mlp", mlp(), 4)
case("bare parameters", Net(two_layer, W=(7, 4), a=(7,)), 4)
case("matmul", Net(lambda m, x: (x @ m.U).tanh() @ m.V.T @ m.a, U=(4, 4), V=(3, 4), a=(3,)), 4)
case(
    "scaled weights",
    Net(
        lambda m, x: F.linear(x, m.W / 3, 0.1 * m.b).tanh() @ (m.V * 2).t(),
        W=(5, 4),
        b=(5,),
        V=(2, 5),
    ),
    4,
)
case("addmm", Net(lambda m, x: torch.addmm(m.b, x, m.W).tanh(), W=(4, 3), b=(3,)), 4)
case("wide on tokens", headed(80, nn.Linear(40, 40)), 2, 40)
case("matrix output", chain(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), 3, 4)
case("in place", chain(nn.ReLU(True), nn.Linear(4, 5), nn.SiLU(True), nn.Linear(5, 2)), 4)
case("in place on a view", headed(15, nn.Linear(4, 5), nn.ReLU(True)), 3, 4)
case("in place on the output", Net(lambda m, x: m.f(x).mul_(3).add_(x).sin(), f=nn.Linear(4, 4)), 4)
case(
    "residual",
    Net(lambda m, x: x + m.g(x + m.f(x).tanh()), f=nn.Linear(4, 4), g=nn.Linear(4, 4)),
    4,
)
case("bare elementwise", Net(lambda m, x: m.f(x * m.s), s=(4,), f=mlp()), 4, by_jacobian="s")
case("prelu", headed(5, nn.Linear(4, 5), nn.PReLU()), 4, by_jacobian="1.weight")

frozen = Net(lambda m, x: m.f(x), f=mlp(), unused=nn.Linear(2, 2))
frozen.f[0].weight.requires_grad_(False)
frozen.f[2].bias.requires_grad_(False)
case("frozen and unused", frozen, 4)
case("discarded", Net(lambda m, x: (m.g(x), m.f(x))[1], f=mlp(), g=nn.Linear(4, 2)), 4)
case("detached", Net(lambda m, x: m.f(m.g(x).detach() * m.g(-x)), f=mlp(), g=nn.Linear(4, 4)), 4)

# Convolutions.
case("conv", headed(48, nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(True), nn.Conv2d(3, 3, 2)), 2, 5, 5)
case("conv strides", headed(18, nn.Conv2d(2, 3, (2, 3), (2, 1), (0, 1), (1, 2))), 2, 5, 5)
case("conv groups", headed(54, nn.Conv2d(4, 6, 2, groups=2), nn.Conv2d(6, 6, 1, groups=6)), 4, 4, 4)
case("conv same", headed(32, nn.Conv2d(2, 2, (2, 4), padding="same")), 2, 4, 4)
for mode in "reflect", "replicate", "circular":
    case(f"conv {mode}", headed(32, nn.Conv2d(2, 2, 3, padding=1, padding_mode=mode)), 2, 4, 4)
case("conv1d", headed(9, nn.Conv1d(2, 3, 3, stride=2, padding="valid")), 2, 8)
case("conv3d", headed(16, nn.Conv3d(1, 2, 2)), 1, 3, 3, 3)
case("conv factored", headed(128, nn.Conv2d(24, 32, 3, padding=1)), 24, 2, 2)
case("conv kept compact", headed(1152, nn.Conv2d(32, 32, 3, padding=1)), 32, 6, 6)
case("conv to a point", headed(3, nn.Conv2d(2, 3, 3)), 2, 3, 3)
case("conv reused", headed(8, conv := nn.Conv2d(2, 2, 2), nn.Tanh(), conv), 2, 4, 4)
case("conv pooled", headed(12, nn.Conv2d(2, 3, 2), nn.MaxPool2d(2)), 2, 5, 5)
case(
    "conv transposed",
    headed(9, nn.ConvTranspose2d(2, 1, 2)),
    2,
    2,
    2,
    by_jacobian="0.weight 0.bias",
)

# Normalisation.
for norm in (
    nn.BatchNorm2d(4),
    nn.GroupNorm(2, 4),
    nn.InstanceNorm2d(4, affine=True),
    nn.LayerNorm((3, 3)),
    nn.RMSNorm(3),
):
    case(type(norm).__name__, headed(36, nn.Conv2d(2, 4, 2), norm, nn.ReLU(True)), 2, 4, 4)
case("BatchNorm1d", headed(5, nn.Linear(4, 5), nn.BatchNorm1d(5)), 4)

# Embeddings.
case("embedding", headed(12, nn.Embedding(5, 3)), 4, tokens=5)
case("embedding, one token", headed(3, nn.Embedding(3, 3)), tokens=3)
case("embedding, large", headed(12, nn.Embedding(900, 3, padding_idx=1)), 4, tokens=5)
case("embedding, padded", headed(12, nn.Embedding(5, 3, padding_idx=-2)), 4, tokens=5)
case("embedding, sparse", headed(12, nn.Embedding(5, 3, sparse=True)), 4, tokens=5)
case("embedding bag", headed(3, nn.EmbeddingBag(5, 3)), 4, tokens=5, by_jacobian="0.weight")
case("one-hot", Net(lambda m, x: m.f(F.one_hot(x, 4).double()), f=mlp()), tokens=4)

# Sharing.
case("reused layer", headed(4, layer := nn.Linear(4, 4), nn.Tanh(), layer), 4)
tied = headed(4, nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
tied[2].weight = tied[0].weight
case("tied weights", tied, 4)
case("tied transpose", Net(lambda m, x: m.f(x).tanh() @ m.f.weight, f=nn.Linear(4, 4)), 4)
case(
    "tied readout",
    Net(lambda m, x: F.linear(m.e(x).tanh().mean(1), m.e.weight), e=nn.Embedding(5, 3)),
    4,
    tokens=5,
)
case(
    "weight used elsewhere",
    Net(lambda m, x: m.f(x).tanh() * m.f.weight.sum(1), f=nn.Linear(4, 3)),
    4,
    by_jacobian="f.weight",
)
case(
    "weight changed in place",
    Net(lambda m, x: F.linear(x, (m.W * 2).sin_()).tanh(), W=(3, 4)),
    4,
    by_jacobian="W",
)
first = nn.Linear(4, 3)
case("weight in a list", Net(lambda m, x: F.linear(x, m.w[0]).tanh(), f=first, w=[first.weight]), 4)
case("weight in a closure", Net(lambda m, x: F.linear(x, first.weight).tanh(), f=first), 4)

# Parametrisations.
original = "0.parametrizations.weight.original"
case(
    "weight norm",
    headed(5, parametrizations.weight_norm(nn.Linear(4, 5))),
    4,
    by_jacobian=f"{original}0 {original}1",
)
case(
    "spectral norm",
    headed(5, parametrizations.spectral_norm(nn.Linear(4, 5))),
    4,
    by_jacobian=original,
)


# Layouts. N tokens, or N rows, look like the batch.
def on_tokens(forward, **parts):
    return headed(N * 3, Net(forward, f=nn.Linear(3, 3), **parts))


def sorted_inside(m, x):
    order = x[:, 0, 0].argsort()
    return m.f(x[order])[order.argsort()]


def by_sign(m, x):
    positive = x[:, 0, 0] > 0
    return x.index_put((positive,), m.f(x[positive]))


inner = "0.f.weight 0.f.bias"
case("time first", on_tokens(lambda m, x: m.f(x.transpose(0, 1)).transpose(0, 1)), N, 3)
case("tokens folded", on_tokens(lambda m, x: m.f(x.flatten(0, 1)).view(x.shape)), N, 3)
case(
    "tokens folded, time first",
    on_tokens(lambda m, x: m.f(x.transpose(0, 1).flatten(0, 1)).view(N, -1, 3).transpose(0, 1)),
    N,
    3,
)
case(
    "loop over tokens", on_tokens(lambda m, x: torch.stack([m.f(t) for t in x.unbind(1)], 1)), N, 3
)
case("flipped", on_tokens(lambda m, x: m.f(x.flip(0)).flip(0)), N, 3, by_jacobian=inner)
case("sorted", on_tokens(sorted_inside), N, 3, by_jacobian=inner)
case("routed", on_tokens(by_sign), N, 3, by_jacobian=inner)
case(
    "no batch axis",
    on_tokens(lambda m, x: x * m.f(m.p), p=(N, 3)),
    N,
    3,
    by_jacobian=f"{inner} 0.p",
)
case(
    "positions",
    on_tokens(lambda m, x: m.f(x + m.e(torch.arange(N))), e=nn.Embedding(N, 3)),
    N,
    3,
    by_jacobian="0.e.weight",
)


def with_positions(m, x):
    return x + m.e(torch.arange(5)[None])


case("shared positions", headed(15, Net(with_positions, e=nn.Embedding(7, 3, padding_idx=1))), 5, 3)
case(
    "shared positions, used twice",
    headed(15, Net(lambda m, x: (x + (p := m.e(torch.arange(5)))) * p, e=nn.Embedding(7, 3))),
    5,
    3,
    by_jacobian="0.e.weight",
)

# Sequence layers.
attention = " ".join(
    f"0.self_attn.{name}"
    for name in ("in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias")
)
block = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
case("transformer", headed(N * 4, block), N, 4, by_jacobian=attention)
block = nn.TransformerEncoderLayer(4, 2, 6, norm_first=True)
case(
    "transformer, time first",
    headed(N * 4, Net(lambda m, x: m.f(x.transpose(0, 1)).transpose(0, 1), f=block)),
    N,
    4,
    by_jacobian=attention.replace("0.", "0.f."),
)
for rnn in (
    nn.GRU(3, 2, batch_first=True),
    nn.LSTM(3, 1, 2, batch_first=True, dropout=0.5, bidirectional=True),
):
    recurrent = " ".join(f"0.f.{name}" for name, _ in rnn.named_parameters())
    model = headed(8, Net(lambda m, x: m.f(x)[0], f=rnn))
    case(type(rnn).__name__, model, 4, 3, by_jacobian=recurrent)


# Autograd inside the model.
def force(m, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(m.f(x).tanh().sum(), x, create_graph=True)[0]


case("force", Net(force, f=nn.Linear(4, 3)), 4, by_jacobian="f.weight f.bias")
case(
    "checkpoint",
    Net(lambda m, x: checkpoint(m.f, x, use_reentrant=False), f=chain(nn.Linear(4, 3), nn.Tanh())),
    4,
)
