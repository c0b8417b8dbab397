"""Each public function gives the CPU's numbers on a GPU, and whatever torch's default device is."""

import ast
import contextlib
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

import nnrmt
from nnrmt.numerics.randomness import gaussian, seeded_globals
from nnrmt.numerics.samples import map_tensors
from tests.theory.limits.zoo import CASES

X = (gaussian((12, 9), 0, "rows") / 3).float()
CLASSES = torch.arange(12) % 3
TOKENS = (torch.arange(36).reshape(12, 3) ** 2) % 7
GRAPHS = (
    "graphs_with_a_fixed_matrix_and_their_own",
    "the_nodes_of_one_graph",
    "transposed_convolutions",
)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.first, self.head = nn.Embedding(7, 40), nn.Linear(9, 40), nn.Linear(40, 1)

    def forward(self, tokens, x):
        return self.head((self.embed(tokens).mean(1) + self.first(x)).relu())


def built(make, like):
    with seeded_globals(0), torch.device("cpu"):
        return make().to(like.device)


def dense(like, outputs=1):
    return built(lambda: nn.Sequential(nn.Linear(9, 40), nn.ReLU(), nn.Linear(40, outputs)), like)


def convolutional():
    layers = nn.Unflatten(1, (1, 9)), nn.Conv1d(1, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(56, 2)
    return nn.Sequential(*layers)


def activation(x):
    sigma = nnrmt.Activation("elu", alpha=0.7)  # with an argument, it is not found in a cache
    return sigma(x), sigma.derivative(x), sigma.hermite(3).numpy(), sigma.a, sigma.lipschitz


def laws(x):
    spectrum = x.square().sum(1)
    both = nnrmt.DeformedMarchenkoPastur(spectrum, 0.5), nnrmt.DeformedSemicircle(spectrum, 0.5)
    answers = [(law.pdf(spectrum), law.cdf(spectrum), law.stieltjes(1j * spectrum)) for law in both]
    spikes = both[0].spike(10 * spectrum[:2])
    return answers, spikes, nnrmt.ks_distance(spectrum, nnrmt.MarchenkoPastur(0.5))


def theory(x):
    (law,) = nnrmt.deep_ck_laws("relu", torch.eye(30, device=x.device), [120])
    errors = nnrmt.ridge_limit("relu", 1, 0.1, spectrum=x.square().sum(1))
    constants = nnrmt.thetas("cos", 0.5)
    outlier = nnrmt.PenningtonWorah(*constants[:2], phi=0.1, psi=1).outlier(1)
    return law.support(), errors, constants, outlier, nnrmt.phi0("relu", x), nnrmt.psi0("tanh", x)


def expected(x):
    return nnrmt.expected_ck("tanh", x, x[:3]), nnrmt.expected_ntk("relu", x, depth=2)


def networks(x):
    nets = nnrmt.TwoLayerNet(9, 20), nnrmt.MLP(9, [8, 8], "tanh", bias_std=0.1)
    return [(net.to(x.device)(x), net.ck(x), net.ntk(x, x[:3])) for net in nets]


def empirical(x):
    model = built(convolutional, x)
    return (
        nnrmt.empirical_ck(model, x, x[:3]),
        nnrmt.empirical_ntk(model, x, outputs="full"),
        nnrmt.empirical_ntk(model, x, method="jacobian"),
        nnrmt.empirical_ntk_by_layer(model, x, diagonal=True),
    )


def several_inputs(x):
    model, tokens = built(Pair, x), TOKENS.to(x.device)
    named = {"x": x, "tokens": tokens}
    return (
        nnrmt.empirical_ntk(model, (tokens, x)),
        nnrmt.empirical_ck(model, named),
        nnrmt.ntk_operator(model, named).diagonal(),
    )


class Masked(Pair):
    def forward(self, tokens, attention_mask):
        return self.head(self.embed(tokens).cumsum(1))


def by_layer(x):
    model, given = built(Masked, x), (TOKENS.to(x.device), (TOKENS.cumsum(1) < 5).to(x.device))
    pools = "mean", "last", "flatten"
    kernels = [nnrmt.layer_kernels(model, given, "*", pool) for pool in pools]
    weights = nnrmt.weight_spectra(model)[["lambda_max", "edge"]].to_numpy()
    edge = nnrmt.criticality("relu", 1.2, 0.1).q
    return kernels, nnrmt.cka(*kernels[:2], unbiased=True).to_numpy(), weights, edge


def limits(x):
    found, leaf = nnrmt.limit_kernels(dense(x), x), x[:3].clone().requires_grad_()
    nnrmt.limit_kernels(dense(x), leaf, differentiable=True).ntk.sum().backward()
    return found.ck, found.ntk, found.nngp, leaf.grad


def limits_of_graphs(x):
    def ntk(build, given, _):
        given = map_tensors(lambda tensor: tensor.to(x.device), given)
        return nnrmt.limit_kernels(built(lambda: build(16), x), given, kernels=["ntk"]).ntk

    return [ntk(*CASES[name]) for name in GRAPHS]


def operators(x):
    def answers(op):
        spectral = op.top(2)[0], op.spectrum().quantile([0.5]), op.effective_rank()
        return op @ x, op @ X.numpy(), op.centred().trace(), op.alignment(x[:, 0]), spectral

    model = dense(x)
    fit = nnrmt.KernelRegression(nnrmt.ntk_operator(model, x), x[:, 0], ridge=1.0)
    return (
        answers(nnrmt.ck_operator(model, x)),
        answers(nnrmt.ntk_operator(model, x)),
        fit.predict(nnrmt.ntk_operator(model, x[:3], x)),
    )


def regression(x):
    kernel, y = x @ x.T + torch.eye(12, device=x.device), x[:, 0].sin()
    fit = nnrmt.KernelRegression(kernel, y, [0.1, 1.0], intercept=True)
    flow = nnrmt.KernelRegression(kernel, y.tolist(), 0.1)
    classes = nnrmt.KernelRegression(kernel, CLASSES.to(x.device), 0.1)
    return (
        (fit.predict(kernel[:3]), fit.loo_error, flow.predict(kernel[:3], time=2.0)),
        flow.variance(kernel[:3], kernel.diagonal()[:3]),
        (fit.covariance(kernel[:3], kernel[:3, :3]), fit.log_marginal_likelihood),
        (classes.scores(kernel[:3]), classes.predict(kernel[:3]), classes.loo_accuracy),
        [point.coefficients for point in nnrmt.ridge_path(kernel, y, [0, 0.1])],
        nnrmt.learning_curve(kernel, y, [6], 1.0),
    )


def monitor(x):
    given = dense(x, 3), x, CLASSES.to(x.device)
    return [
        nnrmt.KernelMonitor(*given, weights=True, matrix_free=free).log(0) for free in (False, True)
    ]


def mean(x):
    def build():
        return nn.Sequential(nn.Linear(9, 8, device="cpu"), nn.Linear(8, 1, device="cpu")).to(
            x.device
        )

    found = nnrmt.mean_kernels(build, x, x[:2], 0, max_draws=2)
    return found.ck, found.ntk, found.nngp, found.error


def training(x):
    linear = nnrmt.linearize(model := dense(x, 1))
    for parameter in linear.parameters():
        parameter.data *= 2
    return linear(x).detach(), nnrmt.trained_ensemble(model, x[:8], x[:8, 0], x[8:], 1.0, 0.1)


CALLS = [activation, laws, theory, expected, networks, empirical, several_inputs, limits]
CALLS += [limits_of_graphs]
CALLS += [by_layer, mean, operators, regression, training, monitor]
# The device of the data, and torch's default one.
SETTINGS = [
    pytest.param("cuda", None, marks=pytest.mark.cuda),
    pytest.param("cpu", "cuda", marks=pytest.mark.cuda),
    pytest.param("mps", "mps", marks=pytest.mark.mps),
]


@contextlib.contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


@functools.cache
def on_the_cpu(call):
    return tree_leaves(call(X))


@pytest.mark.parametrize(("device", "default"), SETTINGS)
@pytest.mark.parametrize("call", CALLS)
def test_the_numbers_are_the_cpus(call, device, default):
    with default_device(default):
        found = tree_leaves(call(X.to(device)))
    for value, wanted in zip(found, on_the_cpu(call), strict=True):
        if isinstance(value, torch.Tensor):
            is_too_wide = device == "mps" and value.dtype == torch.float64
            assert value.device.type == ("cpu" if is_too_wide else device)
            value, wanted = value.numpy(force=True), wanted.numpy(force=True)
        scale = np.nanmax(np.abs(np.nan_to_num(wanted)))
        np.testing.assert_allclose(value, wanted, rtol=0, atol=2e-5 * scale + 1e-6)


@pytest.mark.parametrize(("device", "default"), SETTINGS)
def test_what_is_drawn_on_a_device_is_right_there(device, default):
    """A GPU draws other weights than the CPU, so these have oracles of their own."""
    with default_device(default):
        x, net = X.to(device), nnrmt.TwoLayerNet(9, 50, "tanh", seed=1, device=device)
        streamed = [
            next(nnrmt.stream_kernels("tanh", x, [50], 1, True, precision=precision)).ntk
            for precision in ("float32", "auto")
        ]
        equivalent = nnrmt.linear_equivalent((1.0, 0.5, 0.0), 200, 50, 50, device=device)
    torch.testing.assert_close(streamed, [net.ntk(x)] * 2, rtol=0, atol=5e-3)
    assert float(equivalent.diagonal().mean()) == pytest.approx(1, abs=0.1)


def test_every_new_tensor_names_its_device():
    """Otherwise it follows `torch.set_default_device`, away from the tensors that it meets."""
    makers = {f"torch.{maker.__name__}" for maker in _device_constructors()}
    unplaced = [
        f"{path}:{call.lineno}"
        for path in Path(nnrmt.__file__).parent.rglob("*.py")
        for call in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(call, ast.Call)
        and isinstance(call.func, ast.Attribute)
        and isinstance(call.func.value, ast.Name)
        and ast.unparse(call.func) in makers
        and not {"device", None} & {keyword.arg for keyword in call.keywords}
    ]
    assert not unplaced, "\n".join(["Give these a device=:", *unplaced])


@pytest.mark.parametrize(
    "device", [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("cuda", "mps")]
)
def test_dropout_is_refused_and_leaves_the_gpus_generator_alone(device):
    x, gpus = X.to(device), getattr(torch, device)
    model, before = nn.Sequential(dense(x, 8), nn.Dropout()), gpus.get_rng_state()
    with pytest.raises(nnrmt.InputError, match="draws random numbers"):
        nnrmt.empirical_ntk(model, x)
    assert gpus.get_rng_state().equal(before)
