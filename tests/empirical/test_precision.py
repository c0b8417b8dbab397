"""Half precision, and the rule of `precision=auto`, against the formulas in float64."""

from functools import cache, partial

import numpy as np
import pytest
import torch

from nnrmt import Activation, InputError, TwoLayerNet, expected_ck, expected_ntk, stream_kernels
from nnrmt.empirical.two_layer import PrecisionPlan, Stream, plan_precision
from nnrmt.numerics.products import PRECISIONS
from tests.empirical.two_layer_oracle import assert_close, data, norm, plain_kernels

KERNELS = ("ck", "ntk")
WIDTHS = (32, 64, 128, 1000, 20_000)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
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
