"""`stream_kernels` against `TwoLayerNet` and against the formulas."""

import numpy as np
import pytest
import torch
from torch import nn

from nnrmt import Activation, Entries, InputError, TwoLayerNet, stream_kernels
from nnrmt.numerics.entries import ENTRY_LAWS
from nnrmt.numerics.products import PRECISIONS, available_backends
from tests.empirical.two_layer_oracle import FUNCTIONS, assert_close, data, plain_kernels

X, X2 = data(20, 12), data(7, 12, seed=1)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# Thirty unit roundoffs for float32, and two for half, whose sums are in float32.
TOLERANCES = {"float64": 1e-12, "float32": 30 * 2**-24, "half": 2 * 2**-11}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_width_is_a_prefix_of_one_network(name, normalize, device):
    x, x2, sigma = X.to(device), X2.to(device), Activation(name, normalize=normalize)
    found = list(stream_kernels(sigma, x, [1500, 1, 1024, 37], seed=3, ntk=True, x2=x2))
    assert [k.width for k in found] == [1, 37, 1024, 1500]
    for k in found:
        for kernels, other in [(k, None), (k.cross, x2)]:
            ck, ntk = plain_kernels(name, x, k.width, 3, other, normalize=normalize)
            assert_close(kernels.ck, ck)
            assert_close(kernels.ntk, ntk)
            assert_close(kernels.psi, ntk - ck)
        assert k.ck.device == x.device
        assert torch.equal(k.ck, k.ck.T) and torch.equal(k.ntk, k.ntk.T)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "activation", ["tanh", "gelu", torch.tanh, nn.PReLU(), nn.ReLU(inplace=True)]
)
def test_equals_the_kernels_of_two_layer_net(activation, device):
    x, x2, sigma = X.to(device), X2.to(device), Activation(activation)
    net = TwoLayerNet(12, 300, sigma, seed=5, device=device)
    (k,) = stream_kernels(sigma, x, [300], seed=5, ntk=True, x2=x2)
    (alone,) = stream_kernels(sigma, x, [300], seed=5)
    for actual, expected in [
        (alone.ck, net.ck(x)),
        (k.ck, net.ck(x)),
        (k.ntk, net.ntk(x)),
        (k.cross.ck, net.ck(x, x2)),
        (k.cross.ntk, net.ntk(x, x2)),
    ]:
        assert_close(actual, expected)
        assert not actual.requires_grad
    assert alone.ntk is alone.psi is alone.cross is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("block", [1, 7, 64, 10_000])
def test_the_block_size_changes_only_the_rounding(block, precision, device):
    x = X.to(device)
    for k in stream_kernels("tanh", x, [50, 130], ntk=True, block=block, precision=precision):
        ck, ntk = plain_kernels("tanh", x, k.width)
        assert_close(k.ck, ck, TOLERANCES[precision])
        assert_close(k.ntk, ntk, TOLERANCES[precision])


@pytest.mark.parametrize("name", ["tanh", "cos"])
@pytest.mark.parametrize("backend", available_backends())
@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_back_end_on_several_tiles(precision, backend, name):
    x, x2 = data(333, 41), data(9, 41, seed=1)
    options = {"precision": precision, "backend": backend, "block": 128}
    (k,) = stream_kernels(name, x, [300], ntk=True, x2=x2, **options)
    for kernels, other in [(k, None), (k.cross, x2)]:
        ck, ntk = plain_kernels(name, x, 300, x2=other)
        assert_close(kernels.ck, ck, TOLERANCES[precision])
        assert_close(kernels.ntk, ntk, TOLERANCES[precision])


@pytest.mark.cuda
@pytest.mark.parametrize("precision", PRECISIONS)
def test_several_tiles_and_blocks_on_cuda(precision):
    x = data(1100, 41).cuda()
    (k,) = stream_kernels("tanh", x, [600], ntk=True, precision=precision, block=256)
    ck, ntk = plain_kernels("tanh", x, 600)
    assert_close(k.ck, ck, TOLERANCES[precision])
    assert_close(k.ntk, ntk, TOLERANCES[precision])


@pytest.mark.parametrize("backend", available_backends())
def test_tanh_keeps_its_relative_accuracy_on_tiny_rows(backend):
    (k,) = stream_kernels("tanh", 1e-6 * X, [100], precision="float32", backend=backend)
    assert_close(k.ck, plain_kernels("tanh", 1e-6 * X, 100)[0], TOLERANCES["float32"])


@pytest.mark.parametrize("weights", [*ENTRY_LAWS, Entries("uniform", variance=2)], ids=str)
def test_laws_of_the_weights(weights):
    (k,) = stream_kernels("relu", X, [200], ntk=True, weights=weights)
    assert_close(k.ntk, plain_kernels("relu", X, 200, weights=weights)[1])


@pytest.mark.parametrize(
    ("weights", "fourth", "eighth"),
    [
        ("gaussian", 3, 105),
        ("rademacher", 1, 1),
        ("uniform", 9 / 5, 9),
        ("gaussian_rademacher", 2, 53),
    ],
)
def test_the_kernel_of_a_square_reads_the_kurtosis(weights, fourth, eighth):
    width, square = 40_000, Activation("quadratic", normalize=False)
    (k,) = stream_kernels(square, np.ones((1, 1)), [width], weights=weights)
    assert abs(float(k.ck) - fourth) <= 4 * ((eighth - fourth**2) / width) ** 0.5


def test_the_seed_fixes_the_result():
    first, again, other = (next(stream_kernels("relu", X, [64], seed)).ck for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other, atol=1e-2)


def test_a_kernel_is_the_callers_to_change():
    for k in stream_kernels("relu", X, [10, 20], ntk=True):
        assert_close(k.ntk, plain_kernels("relu", X, k.width)[1])
        for kernel in (k.ck, k.ntk, k.psi):
            kernel.zero_()


def test_memory_does_not_grow_with_the_width():
    def largest_allocation(width):
        with torch.profiler.profile(profile_memory=True) as profile:
            list(stream_kernels("relu", X, [width], ntk=True, block=256))
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert 0 < largest_allocation(8192) == largest_allocation(2048)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_kernels_have_the_dtype_of_x(dtype):
    x = X.to(dtype)
    (k,) = stream_kernels("tanh", x, [100], ntk=True, x2=X2)
    assert k.ck.dtype == k.ntk.dtype == k.psi.dtype == k.cross.ntk.dtype == dtype
    tolerance = torch.finfo(dtype).eps if dtype == torch.bfloat16 else TOLERANCES[str(dtype)[6:]]
    assert_close(k.ntk, plain_kernels("tanh", x, 100)[1], tolerance)


def test_numpy_input_and_widths_written_as_floats():
    array = X.numpy()[::-1]
    (k,) = stream_kernels("relu", array, np.array([1e2, 100]))
    assert k.width == 100
    assert_close(k.ck, plain_kernels("relu", X.flip(0), 100)[0])


@pytest.mark.parametrize("precision", ["auto", *PRECISIONS])
def test_global_state_and_x_are_untouched(precision):
    def state():
        return (
            torch.get_rng_state().tolist(),
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch.get_float32_matmul_precision(),
            torch.is_grad_enabled(),
        )

    before, x = state(), X.clone().requires_grad_()
    for _ in stream_kernels("relu", x, [10, 50], ntk=True, precision=precision):
        assert state() == before
    assert state() == before and torch.equal(x, X) and x.grad is None


@pytest.mark.parametrize("name", ["tanh", "cos"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.autocast])
def test_the_callers_mode_changes_nothing(mode, name):
    with mode("cpu") if mode is torch.autocast else mode():
        (k,) = stream_kernels(name, X.float(), [100], ntk=True)
    assert_close(k.ntk, plain_kernels(name, X.float(), 100)[1], TOLERANCES["float32"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"widths": [0]}, "widths=0"),
        ({"widths": [2.5]}, "widths=2.5"),
        ({"widths": []}, r"widths=\[\]"),
        ({"seed": -1}, "seed=-1"),
        ({"block": 0}, "block=0"),
        ({"ntk": "no"}, "ntk=no"),
        ({"activation": "rleu"}, "rleu.*relu"),
        ({"activation": torch.sign, "ntk": True}, "no NTK"),
        ({"precision": "double"}, "double.*float64"),
        ({"backend": "mkl"}, "mkl.*onednn"),
        ({"weights": "cauchy"}, "cauchy.*rademacher"),
        ({"x": torch.ones(3)}, "shape"),
        ({"x": torch.tensor([[1.0, torch.nan]])}, r"x\[0, 1\] is nan"),
        ({"x2": torch.ones(3, 5)}, "x2 has 5 columns"),
        ({"x": torch.ones(3_000_000, 1)}, "n=3000000 samples needs.*ck_operator"),
    ],
)
def test_bad_input_is_refused_before_the_first_kernel_is_asked_for(arguments, message):
    with pytest.raises(InputError, match=message):
        stream_kernels(**{"activation": "relu", "x": X, "widths": [4]} | arguments)


@pytest.mark.parametrize("backend", available_backends())
@pytest.mark.parametrize("precision", ["float32", "half"])
def test_an_overflow_is_an_error(precision, backend):
    with pytest.raises(InputError, match=f"overflows at precision={precision}"):
        list(stream_kernels("quadratic", 1e12 * X, [10], precision=precision, backend=backend))
