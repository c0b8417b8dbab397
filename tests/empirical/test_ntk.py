"""The arguments of `empirical_ntk`, and those that the other kernel functions share with it."""

import copy
import warnings
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn
from tqdm import tqdm

from nnrmt import (
    MLP,
    Activation,
    InputError,
    ck_operator,
    empirical_ck,
    empirical_ntk,
    empirical_ntk_by_layer,
    ntk_operator,
)
from nnrmt.empirical import factors
from nnrmt.empirical.factors import Pairing
from nnrmt.numerics import products, progress
from tests.empirical.oracle import (
    assert_matches,
    assert_same_gradients,
    jacobian,
    looped_ntk,
    summed,
)
from tests.empirical.zoo import CASES, Net, chain, mlp, randomised, samples


def dense(operator, *args, **options):
    op = operator(*args, **options)
    return op @ torch.eye(op.shape[1])


NTKS = pytest.mark.parametrize("ntk", [empirical_ntk, partial(dense, ntk_operator)])
KERNELS = pytest.mark.parametrize(
    "kernel",
    [empirical_ntk, empirical_ck, partial(dense, ntk_operator), partial(dense, ck_operator)],
)


@pytest.fixture
def model():
    return randomised(mlp())


@pytest.fixture
def x():
    return samples(7, 4)


@pytest.mark.parametrize(
    ("name", "memory"),
    [
        *product(["mlp", "routed", "embedding, large"], [1, 5e3, 2e4, 1e5]),
        *product(["conv kept compact"], [5e5, 2e6]),
    ],
)
def test_the_budget_does_not_change_the_result(name, memory):
    model, x = CASES[name].model, CASES[name].x
    expected = summed(looped_ntk(model, x))
    assert_matches(empirical_ntk(model, x, memory=memory), expected)
    assert_matches(empirical_ntk(model, x[:2], x, memory=memory), expected[:2])
    assert_matches(empirical_ntk(model, x, diagonal=True, memory=memory), expected.diagonal())


@pytest.mark.parametrize("memory", [4e5, 1e9])
def test_more_samples_than_a_strip_holds(model, memory):
    x = samples(300, 4)
    expected = looped_ntk(model, x)
    assert_matches(empirical_ntk(model, x, memory=memory), summed(expected))
    assert_matches(empirical_ntk(model, x, outputs="full", memory=memory), expected)


def test_the_diagonal_of_a_kernel_too_large_to_hold(model):
    x = samples(200_000, 4)
    diagonal = empirical_ntk(model, x, diagonal=True)
    assert_matches(diagonal[-3:], summed(looped_ntk(model, x[-3:])).diagonal())


@pytest.mark.parametrize("lengths", [(1, 3), (2, 50), (50, 2)])
def test_sequences_of_different_lengths(lengths):
    model = randomised(Net(lambda m, x: m.f(x).tanh().mean(1)[:, :2], f=nn.Linear(40, 40)))
    x, x2 = samples(3, lengths[0], 40), samples(2, lengths[1], 40, seed=2)
    assert_matches(empirical_ntk(model, x, x2), summed(looped_ntk(model, x, x2)))


def test_a_model_that_squeezes_away_a_batch_of_one(model, x):
    squeezing = Net(lambda m, x: m.f(x).squeeze().log_softmax(1), f=model)
    expected = summed(looped_ntk(chain(model, nn.LogSoftmax(1)), x))
    for options in {}, {"memory": 1}, {"method": "jacobian"}:
        assert_matches(empirical_ntk(squeezing, x, **options), expected)
    assert_matches(empirical_ck(squeezing, x), empirical_ck(model, x))


def test_outputs_that_cancel_are_not_taken_for_coupling(model, x):
    centred = Net(lambda m, x: m.f(x) - m.f(x * 3 / 3).detach(), f=model)
    assert_matches(empirical_ntk(centred, x), summed(looped_ntk(model, x)))


def test_a_layer_that_only_some_batches_use():
    def forward(m, x):
        rare = x[:, :1] > 5
        return m.f(x) + (rare * m.g(x) if rare.any() else 0)

    model, x = randomised(Net(forward, f=mlp(), g=mlp())), samples(7, 4)
    x[[1, 5], 0] = 6
    assert_matches(empirical_ntk(model, x, memory=1), summed(looped_ntk(model, x)))


def test_parameters_by_name_prefix_or_tensor(model, x):
    model[2].requires_grad_(False)
    kernels = [
        empirical_ntk(model, x, parameters=choice)
        for choice in ("2", ["2.weight", "2.bias", "2"], model[2].parameters())
    ]
    expected = looped_ntk(model.requires_grad_(), x, parameters=list(model[2].parameters()))
    for kernel in kernels:
        assert_matches(kernel, summed(expected))


def test_a_prefix_is_a_whole_name(x):
    model = randomised(Net(lambda m, x: m.fc(x) * m.fc2(x), fc=mlp(), fc2=mlp()))
    expected = looped_ntk(model, x, parameters=list(model.fc.parameters()))
    assert_matches(empirical_ntk(model, x, parameters="fc"), summed(expected))


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("mlp", ["0", "2", "4"]),
        ("scaled weights", ["W", "b", "V"]),
        ("weight norm", ["0", "3"]),
        ("tied weights", ["0", "2", "5"]),
        ("frozen and unused", ["f.0", "f.2", "f.4", "unused"]),
    ],
)
def test_layers_sum_to_the_whole(name, layers):
    model, x = CASES[name].model, CASES[name].x
    kernels = empirical_ntk_by_layer(model, x, outputs="full")
    assert list(kernels) == layers
    assert_matches(sum(kernels.values()), looped_ntk(model, x))
    own = [p for n, p in model.named_parameters() if n.startswith(layers[0]) and p.requires_grad]
    assert_matches(kernels[layers[0]], looped_ntk(model, x, parameters=own))


def test_the_kernel_has_the_dtype_of_x(model, x):
    exact = summed(looped_ntk(model.float().double(), x))
    for kernel in empirical_ntk(model, x.float()), empirical_ntk(model.float(), x.float()):
        assert kernel.dtype == torch.float32
        assert_matches(kernel, exact, 1e-5)
    assert_matches(empirical_ntk(model, x.numpy()[::-1]), exact.flip(0, 1))
    assert all(p.dtype == torch.float32 for p in model.parameters())


def test_float64_reaches_what_a_float32_model_makes_for_itself(x):
    def forward(m, x):
        return m.f(x.float() @ m.mixing @ torch.eye(4))

    inner = randomised(mlp()).float()
    kernel = empirical_ntk(Net(forward, f=inner, mixing=torch.eye(4)), x)
    assert_matches(kernel, summed(looped_ntk(inner.double(), x)))


def test_integer_samples_give_the_dtype_of_the_model():
    model = chain(nn.Embedding(5, 3), nn.Linear(3, 1))
    assert empirical_ntk(model, np.arange(5, dtype=np.int32)).dtype == torch.float32
    assert empirical_ntk(model.double(), torch.arange(5)).dtype == torch.float64


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_autograd_mode_does_not_matter(context):
    model, x = randomised(Net(lambda m, x: m.f(x * m.s), s=(4,), f=mlp())).float(), samples(5, 4)
    expected = empirical_ntk(model, x.float()), empirical_ck(model, x.float())
    with context():
        assert torch.equal(empirical_ntk(model, x.float()), expected[0])
        assert torch.equal(empirical_ck(model, x.float()), expected[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": torch.full((2, 4), torch.nan)}, "x holds NaN"),
        ({"x2": np.full((2, 4), np.inf)}, "x2 holds NaN or infinite"),
        ({"x": torch.zeros(0, 4)}, "no samples"),
        ({"x": [[1.0] * 4]}, "real tensor or NumPy array"),
        ({"x": torch.full((2, 4), 1e200, dtype=torch.float64), "model": nn.Linear(4, 1)}, "finite"),
        ({"outputs": "mean"}, "outputs must be"),
        ({"method": "fast"}, "method must be"),
        ({"memory": 0}, "memory must be"),
        ({"diagonal": True, "x2": torch.zeros(2, 4)}, "Leave x2 out"),
        ({"parameters": ["head"]}, "'head', which matches no parameter"),
        ({"parameters": []}, "no parameter to differentiate"),
        ({"model": nn.LazyLinear(2)}, "lazy"),
        ({"model": nn.LSTM(4, 2)}, "returns tuple"),
        ({"model": Net(lambda m, x: m.f(x).sum(), f=mlp())}, "no row for each sample"),
    ],
)
def test_bad_arguments(model, x, options, message):
    with pytest.raises(InputError, match=message):
        empirical_ntk(**{"model": model, "x": x} | options)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["mlp", "BatchNorm2d", "tied readout", "transformer", "LSTM"])
def test_cuda_agrees_with_the_cpu(name):
    model, x = CASES[name].model, CASES[name].x
    for kernel in empirical_ntk, empirical_ck:
        on_gpu = kernel(copy.deepcopy(model).cuda(), x.cuda())
        assert on_gpu.is_cuda
        assert_matches(on_gpu.cpu(), kernel(model, x))


@pytest.mark.parametrize("outputs", ["sum", "full"])
@pytest.mark.parametrize("backend", products.available_backends())
@pytest.mark.parametrize("name", ["mlp", "conv", "transformer"])
def test_float32_on_each_back_end(name, backend, outputs, monkeypatch):
    monkeypatch.setattr(factors, "_WORTH_A_BACKEND", 0)
    model, x = copy.deepcopy(CASES[name].model).float(), CASES[name].x
    exact = looped_ntk(CASES[name].model, x)
    kernel = empirical_ntk(model, x.float(), outputs=outputs, backend=backend)
    assert_matches(kernel, exact if outputs == "full" else summed(exact), 1e-5)


def test_faint_samples_that_swap_places_inside_the_model():
    def forward(m, x):
        order = x[:, 0].argsort()
        return m.f(x[order])[order.argsort()] * x[:, 1:2]

    model, x = randomised(Net(forward, f=mlp())), samples(8, 4)
    x[:, 0], x[:, 1] = torch.tensor([0, 2, 1, 3, 4, 5, 6, 7]), 1
    x[1:3, 1] = 1e-7
    kernel = empirical_ntk(model.float(), x.float())
    assert_matches(kernel[1:3, 1:3], summed(looped_ntk(model.double(), x))[1:3, 1:3], 1e-5)


@pytest.mark.parametrize("activation", ["tanh", "gelu"])
def test_a_deep_network_that_amplifies_rounding_is_not_taken_for_coupled(activation):
    model, x = MLP(4, [8] * 150, Activation(activation), weight_std=2), samples(6, 4)
    assert_matches(empirical_ntk(model, x), model.ntk(x), 1e-6)


@KERNELS
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_a_narrow_model_has_a_float32_kernel(kernel, narrow):
    def forward(m, x):
        return m.f(x.to(narrow) if x.is_floating_point() else m.e(x).mean(1))

    model = randomised(Net(forward, e=nn.Embedding(50, 4), f=mlp())).to(narrow)
    for x in samples(200, 3, tokens=50), samples(20, 4).to(narrow):
        wide = copy.deepcopy(model).double()
        h = x.double() if x.is_floating_point() else None
        exact = kernel(wide, x) if h is None else kernel(wide.f, h)
        found = kernel(model, x)
        assert found.dtype == torch.float32
        assert_matches(found, exact, 1e-5)
        assert_matches(kernel(model, x, dtype=torch.float64), exact)


@NTKS
@pytest.mark.parametrize("backend", products.available_backends())
def test_the_back_end_is_obeyed(ntk, backend, monkeypatch):
    calls, multiply = [], products.OneDnnProducts.multiply
    monkeypatch.setattr(
        products.OneDnnProducts, "multiply", lambda *a: calls.append(a) or multiply(*a)
    )
    model, x = (
        randomised(chain(nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 1))),
        samples(200, 300),
    )
    exact = ntk(model, x[:3])
    assert_matches(ntk(model.float(), x.float(), backend=backend)[:3, :3], exact, 1e-5)
    assert bool(calls) == (backend == "onednn")
    with pytest.raises(InputError, match="backend=mkl is unknown"):
        ntk(model, x, backend="mkl")


@KERNELS
@pytest.mark.parametrize("shown", [True, False])
def test_progress(kernel, shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    kernel(mlp(), samples(6, 4), progress=shown)
    out, err = capsys.readouterr()
    assert (out, "%" in err) == ("", shown)


@KERNELS
def test_float64_is_computed_and_returned_on_request(kernel):
    model, x = randomised(mlp()).float(), samples(5, 4).float()
    found = kernel(model, x, dtype=torch.float64)
    assert found.dtype == torch.float64
    assert_matches(found, kernel(copy.deepcopy(model).double(), x.double()), 1e-14)


@pytest.mark.parametrize(
    ("kernel", "operator"),
    [
        (empirical_ntk, "ntk_operator"),
        (empirical_ntk_by_layer, "ntk_operator"),
        (empirical_ck, "ck_operator"),
        (lambda _, x: MLP(1, [2]).ntk(x), "ntk_operator"),
    ],
)
def test_a_kernel_too_large_to_hold_is_refused_before_the_model_runs(kernel, operator):
    with pytest.raises(InputError, match=f"3,000,000 samples needs.*{operator}"):
        kernel(Net(None, w=(1,)), torch.zeros(3_000_000, 1))


@pytest.mark.parametrize(
    "kernel", [empirical_ntk, empirical_ntk_by_layer, empirical_ck, ntk_operator]
)
def test_a_detached_kernel_warns_if_x_requires_grad(kernel):
    model, x = randomised(mlp()), samples(5, 4).requires_grad_()
    with pytest.warns(UserWarning, match="detached.*differentiable=True") as caught:
        kernel(model, x)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"), torch.no_grad():
        kernel(model, x)


@pytest.mark.parametrize("name", ["mlp", "conv", "tied weights", "routed", "GRU", "transformer"])
def test_gradients_flow_through_a_differentiable_ntk(name):
    model, x = CASES[name].model, CASES[name].x[:3].clone().requires_grad_()
    parameters = list(model.parameters())
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        rows = jacobian(model, x, parameters, create_graph=True)
    exact = torch.einsum("icp,jcp->ij", rows, rows)
    assert_same_gradients(empirical_ntk(model, x, differentiable=True), exact, [x, *parameters])


def test_a_gpu_takes_larger_tiles_than_a_cpu():
    pairing = Pairing(False, False, 2048, 10**9, "torch")
    for device, count in ("cpu", 31), ("meta", 3):
        assert len(list(pairing.tiles(torch.empty(2048, 0, device=device), 1, 1, True))) == count
