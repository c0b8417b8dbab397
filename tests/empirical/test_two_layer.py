"""`stream_kernels` and its rule for `precision=auto`, against the formulas in NumPy."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn

from nnrmt import (
    Activation,
    Entries,
    InputError,
    TwoLayerNet,
    expected_ck,
    expected_ntk,
    stream_kernels,
)
from nnrmt.empirical.two_layer import PrecisionPlan, Stream, plan_precision
from nnrmt.numerics.products import PRECISIONS, available_backends
from nnrmt.numerics.randomness import ENTRY_LAWS

# σ and σ′, before any normalisation.
FUNCTIONS = {
    "tanh": (np.tanh, lambda z: np.cosh(z) ** -2),
    "relu": (lambda z: np.maximum(z, 0), lambda z: z > 0),
    "cos": (np.cos, lambda z: -np.sin(z)),
    "quadratic": (np.square, lambda z: 2 * z),
}


def data(n, dim, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal((n, dim)) / dim**0.5)


def plain_kernels(name, x, width, seed=0, x2=None, weights="gaussian", normalize=True):
    """K and H of the `TwoLayerNet` with these arguments, in float64 on the CPU."""
    net = TwoLayerNet(x.shape[1], width, name, seed, weights=weights, device=x.device)
    w, a, x, x2 = (t.detach().cpu().double().numpy() for t in (net.W, net.a, x, _or(x2, x)))
    (f, slope), sigma = FUNCTIONS[name], Activation(name)
    mean, std = (sigma.raw_mean, sigma.raw_std) if normalize else (0, 1)
    y, y2 = ((f(rows @ w.T) - mean) / std for rows in (x, x2))
    s, s2 = (slope(rows @ w.T) * a / std for rows in (x, x2))
    ck = y @ y2.T / width
    return torch.from_numpy(ck), torch.from_numpy(ck + (s @ s2.T) * (x @ x2.T) / width)


def norm(matrix):
    return float(np.linalg.norm(matrix.cpu().double().numpy(), 2))


def assert_close(actual, expected, tolerance=1e-12):
    assert actual.shape == expected.shape
    assert (actual.cpu() - expected.cpu()).abs().max() <= tolerance * expected.abs().max()


def _or(value, default):
    return default if value is None else value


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


def test_float64_is_computed_and_returned_on_request():
    x, x2, net = X.float(), X2.float(), TwoLayerNet(12, 50, "tanh")
    ck, ntk = plain_kernels("tanh", x, 50, x2=x2)
    (k,) = stream_kernels("tanh", x, [50], ntk=True, x2=x2, dtype=torch.float64)
    assert_close(k.cross.ntk, ntk)
    assert_close(net.ck(x, x2, dtype=torch.float64), ck)
    assert_close(net.ntk(x, x2, dtype=torch.float64), ntk)
    with pytest.raises(InputError, match="dtype must be"):
        stream_kernels("tanh", x, [50], dtype=torch.float16)


KERNELS = ("ck", "ntk")
WIDTHS = (32, 64, 128, 1000, 20_000)
DATA = {
    "gaussian": data(64, 64),
    "correlated": 0.3 * data(64, 64) + data(1, 64, seed=1),
    "large": 300 * data(64, 16),  # its squares overflow half
}


@cache
def exact_kernels(name, rows, device="cpu"):
    """At each width, of the network with seed 1, which is not the one that the pilot sees."""
    x = DATA[rows].to(device)
    return {w: dict(zip(KERNELS, plain_kernels(name, x, w, seed=1), strict=True)) for w in WIDTHS}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale", [1e-4, 1, 1e3])
def test_half_neither_overflows_nor_underflows(scale, device):
    x, square = scale * data(20, 12).to(device), Activation("quadratic", normalize=False)
    (k,) = stream_kernels(square, x, [2000], ntk=True, precision="half")
    ck, ntk = plain_kernels("quadratic", x, 2000, normalize=False)
    # A fourth power of x takes its rounding four times.
    assert_close(k.ck, ck, 4 * 2**-11)
    assert_close(k.ntk, ntk, 4 * 2**-11)


@pytest.mark.parametrize("device", DEVICES)
def test_the_error_of_half_averages_out_over_the_blocks(device):
    """Rounding x, or the constant half of a centred ReLU, alike in each block would leave 1e-4."""
    x, blocks = data(16, 8).to(device), 400
    (k,) = stream_kernels("relu", x, [256 * blocks], precision="half", block=256)
    exact, _ = plain_kernels("relu", x, 256 * blocks)
    relative = k.ck.cpu().diagonal() / exact.diagonal() - 1
    # A square errs by at most 2⁻¹⁰ in a block, nearly uniformly. This is four standard errors.
    assert relative.abs().max() < 4 * 2**-10 / (3 * blocks) ** 0.5


@pytest.mark.parametrize("device", DEVICES)
def test_the_error_of_float32_does_not_grow_beyond_one_block(device):
    """The pilot relies on it. A centred ReLU has many equal terms, which all round alike."""
    x, block = data(16, 8).to(device), 4096
    passed = stream_kernels("relu", x, [block, 16 * block], precision="float32", block=block)
    one, many = (norm(k.ck.cpu() - plain_kernels("relu", x, k.width)[0]) for k in passed)
    assert many < 2 * one


@pytest.mark.parametrize(
    ("ridge", "device"),
    [
        (None, "cpu"),
        (1e-2, "cpu"),
        (1e-7, "cpu"),
        pytest.param(1e-2, "cuda", marks=pytest.mark.cuda),
    ],
)
@pytest.mark.parametrize(
    ("name", "rows"),
    [("tanh", "gaussian"), ("relu", "gaussian"), ("relu", "correlated"), ("quadratic", "large")],
)
def test_auto_keeps_rounding_below_a_hundredth_of_the_noise_and_the_margin(
    name, rows, ridge, device
):
    x, exact = DATA[rows].to(device), exact_kernels(name, rows, device)
    expected = {"ck": expected_ck(name, x).cpu(), "ntk": expected_ntk(name, x).cpu()}

    def margin(kernel, width):
        smallest = max(np.linalg.eigvalsh(exact[width][kernel].numpy())[0], 0)
        return np.inf if ridge is None else smallest + ridge

    stream = Stream(Activation(name), x, ntk=True, block=512)
    plan = plan_precision(stream, WIDTHS, "auto", KERNELS, margin, emulate_half=True)
    ranks = [PRECISIONS.index(plan.precisions[width]) for width in WIDTHS]
    assert ranks == sorted(ranks)
    assert name == "relu" or ranks[-1] > 0  # at this small n, a flip of ReLU's slope rules that out
    for k in stream.run(plan.precisions, seed=1):
        for kernel, reference in exact[k.width].items():
            error = norm(getattr(k, kernel).cpu() - reference)
            if plan.precisions[k.width] == "float64":
                assert error < 1e-13 * norm(reference)
            else:
                noise = norm(reference - expected[kernel])
                assert error < 0.01 * min(noise, margin(kernel, k.width))


@pytest.mark.parametrize(
    ("margin", "chosen"), [(np.inf, "half"), (1e-2, "float32"), (1e-6, "float64")]
)
def test_auto_takes_the_fastest_that_is_allowed(margin, chosen):
    stream = Stream(Activation("tanh"), DATA["gaussian"])
    plan = plan_precision(stream, [256], "auto", ["ck"], lambda *_: margin, emulate_half=True)
    assert plan.precisions == {256: chosen}


@pytest.mark.parametrize(("activation", "kernel"), [("relu", "ntk"), (torch.sign, "ck")])
def test_auto_allows_for_a_flip_that_the_pilot_cannot_see(activation, kernel):
    sigma, x = Activation(activation), DATA["gaussian"].clone()
    net = TwoLayerNet(64, 128, sigma, seed=1)
    for row, w in zip(x[:4], net.W.detach().double(), strict=False):
        row -= (row @ w - 1e-12) * w / (w @ w)  # float32 cannot tell the sign of wᵀx
    stream, exact = Stream(sigma, x, ntk=kernel == "ntk"), getattr(net, kernel)(x)
    margin = float(torch.linalg.eigvalsh(exact)[0])

    def error(precision):
        plan = plan_precision(stream, [128], precision, [kernel], lambda *_: margin)
        (k,) = stream.run(plan.precisions, seed=1)
        return norm(getattr(k, kernel) - exact), plan.errors[kernel, 128]

    measured, bound = error("float32")
    assert error("auto")[0] < 0.01 * margin < measured < bound
    wide = plan_precision(stream, [10**6], "auto", [kernel], lambda *_: margin)
    assert wide.precisions == {10**6: "float32"}


def test_auto_minds_that_a_bias_outlasts_the_noise():
    stream = Stream(Activation("tanh"), DATA["gaussian"])
    for width, chosen in [(10**5, "half"), (10**16, "float64")]:
        plan = plan_precision(stream, [width], "auto", ["ck"], emulate_half=True)
        assert plan.precisions == {width: chosen}


def test_auto_does_not_emulate_half_unasked():
    stream = Stream(Activation("tanh"), DATA["gaussian"])
    assert plan_precision(stream, [256], "auto", ["ck"]).precisions == {256: "float32"}


def test_auto_avoids_a_precision_that_overflows():
    x = 1e12 * data(20, 12)
    (k,) = stream_kernels("quadratic", x, [100], precision="auto")
    assert_close(k.ck, plain_kernels("quadratic", x, 100)[0])


@pytest.mark.parametrize("precision", ["float32", "half"])
@pytest.mark.parametrize("name", ["tanh", "cos"])
def test_a_named_precision_is_kept_and_its_error_is_bounded(name, precision):
    stream = Stream(Activation(name), DATA["gaussian"], ntk=True, block=512)
    plan = plan_precision(stream, WIDTHS, precision, KERNELS, lambda *_: 0.0)
    assert plan.precisions == dict.fromkeys(WIDTHS, precision)
    for k in stream.run(plan.precisions, seed=1):
        for kernel, exact in exact_kernels(name, "gaussian")[k.width].items():
            error = norm(getattr(k, kernel) - exact)
            assert error < plan.errors[kernel, k.width] < 30 * error


def test_narrow_widths_keep_their_precision_in_a_mixed_pass():
    x, advanced = DATA["gaussian"], []
    precisions = {40: "float64", 100: "float32", 300: "half"}
    passed = Stream(Activation("tanh"), x, block=64).run(precisions, 0, advanced.append)
    errors = [norm(k.ck - plain_kernels("tanh", x, k.width)[0]) for k in passed]
    assert errors[0] < 1e-13 < errors[1] < 1e-5 < errors[2] < 1e-2
    assert sum(advanced) == 300


def test_a_plan_in_words():
    assert str(PrecisionPlan({8: "float32", 16: "float32"}, {})) == "float32"
    mixed = PrecisionPlan({32: "half", 4: "float64", 8: "float64", 16: "float32"}, {})
    assert str(mixed) == "float64 to width 8, then float32 to width 16, then half"


def test_an_unknown_precision_is_refused():
    with pytest.raises(InputError, match=r"bfloat16.*auto, float64, float32, half"):
        plan_precision(Stream(Activation("tanh"), torch.ones(2, 2)), [4], "bfloat16", ["ck"])


@pytest.mark.cuda
def test_auto_passes_over_half_under_fp16_accumulation(request):
    stream = Stream(Activation("tanh"), DATA["gaussian"].cuda())
    assert str(plan_precision(stream, [1000], "auto", ["ck"])) == "half"
    allow = partial(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation")
    request.addfinalizer(partial(allow, False))
    allow(True)
    assert str(plan_precision(stream, [1000], "auto", ["ck"])) == "float32"
    (k,) = stream_kernels("tanh", stream.x, [1000], precision="half")
    assert_close(k.ck, plain_kernels("tanh", stream.x, 1000)[0], 2**-11)
