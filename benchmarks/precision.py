"""The rule of `precision=auto`, shown by measurement from width n/2 up.

Rounding is ‖K − K₆₄‖ in the spectral norm, at the worse of the CK and the NTK. The network is not
the one that the pilot saw. Without a GPU half is emulated, and offered to `auto` all the same.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from benchmarks.harness import NO_GPU, Row, gaussian_data
from nnrmt.activations import Activation
from nnrmt.empirical.two_layer import SHARE, Stream, plan_precision
from nnrmt.numerics.spectra import eigenvalues, spectral_norm
from nnrmt.theory.kernels import expected_ck, expected_ntk

KERNELS = ("ck", "ntk")
RIDGE = 1e-3

Case = tuple[str, int]  # a kernel and a width


def run(n: int = 1000, width: int = 200_000) -> Iterator[Row]:
    widths = sorted({n // 2, n, 2 * n, width // 20, width // 4, width})
    x = gaussian_data(n, "cuda" if torch.cuda.is_available() else "cpu")
    # The cube passes 65504, the largest half, at z = 4.
    overflowing = Activation(lambda z: 1000 * z**3, normalize=False)
    activations = {"tanh": Activation("tanh"), "ReLU": Activation("relu"), "1000 z³": overflowing}
    for name, activation in activations.items():
        yield from _rows(f"{name}, n = {n}", Stream(activation, x, ntk=True), widths)
    if not x.is_cuda:
        yield Row("half on tensor cores", NO_GPU, f"under {SHARE:.0%}", None)


def _rows(what: str, stream: Stream, widths: list[int]) -> Iterator[Row]:
    exact = _kernels(stream, dict.fromkeys(widths, "float64"))
    sigma, x = stream.activation, stream.x
    expected = {"ck": expected_ck(sigma, x), "ntk": expected_ntk(sigma, x)}
    noise = {case: spectral_norm(k - expected[case[0]]) for case, k in exact.items()}
    margin = {case: max(eigenvalues(k)[0], 0) + RIDGE for case, k in exact.items()}

    def rounding(precisions: Mapping[int, str]) -> dict[Case, float]:
        return {c: spectral_norm(k - exact[c]) for c, k in _kernels(stream, precisions).items()}

    for precision in ("float32", "half"):
        errors = rounding(dict.fromkeys(widths, precision))
        narrow, wide = (
            f"{max(errors[k, width] / noise[k, width] for k in KERNELS):.0e} at width {width:,}"
            for width in (widths[0], widths[-1])
        )
        label = "emulated half" if precision == "half" and not x.is_cuda else precision
        yield Row(f"{what}, {label}", "", "", None, f"of the noise: {narrow}, {wide}")

    plan = plan_precision(stream, widths, "auto", KERNELS, lambda *c: margin[c], emulate_half=True)
    errors = rounding(plan.precisions)
    of_noise, of_margin = (max(errors[c] / size[c] for c in errors) for size in (noise, margin))
    yield Row(
        f"{what}, auto, λ = {RIDGE}",
        str(plan),
        f"under {SHARE:.0%} of both",
        bool(max(of_noise, of_margin) < SHARE),
        f"at most {of_noise:.0e} of the noise, {of_margin:.0e} of λ_min + λ",
    )


def _kernels(stream: Stream, precisions: Mapping[int, str]) -> dict[Case, Tensor]:
    passed = stream.run(precisions, seed=1)
    return {(name, k.width): getattr(k, name) for k in passed for name in KERNELS}
