"""`stream_kernels` against the floor and the plain script, and how it scales with the width.

Errors are ‖K − K₆₄‖/‖K₆₄‖ in the spectral norm, with K₆₄ from the same weights in float64.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import (
    NO_GPU,
    Row,
    gaussian_data,
    medians,
    peak_gigabytes,
    seconds,
    warm_medians,
)
from nnrmt.activations import Activation
from nnrmt.empirical.two_layer import Kernels, Stream, stream_kernels
from nnrmt.numerics.products import available_backends, products_for, resolve_backend
from nnrmt.numerics.spectra import spectral_norm

KERNELS = ("ck", "ntk")
TO_THE_FLOOR = 1.25
Job = Callable[[], object]


class Floor:
    """The time that some float32 operations take in a bare product, on the fastest back end.

    A shared machine's speed drifts, so time `gemm` in turns with the job. That product is on
    nnrmt's own back end, since the idle threads of another would spin in the job's way.
    """

    def __init__(self, n: int = 2000) -> None:
        x, own = torch.empty(n, 0), resolve_backend("auto")
        gemms, operations = _gemms(x, "float32", count=8)
        self.rates = {name: operations / time for name, time in medians(3, **gemms).items()}
        singles, operations = _gemms(x, "float32", count=1)
        self.gemm = singles[own]
        self._operations = operations * max(self.rates.values()) / self.rates[own]

    def __str__(self) -> str:
        return ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in self.rates.items())

    def row(self, what: str, time: float, operations: int, gemm: float, error: str = "") -> Row:
        """A job of so many operations against its floor, if `self.gemm` took `gemm` seconds."""
        floor = gemm * operations / self._operations
        return _at_most(TO_THE_FLOOR, f"{what}, to the floor", time, floor, error)


@dataclass(frozen=True)
class Work:
    """n = dim Gaussian rows through `width` tanh neurons, with the drawing of the weights."""

    x: Tensor
    width: int

    def stream(self, kernel: str, precision: str, widths: Sequence[int] = ()) -> Kernels:
        """The widest kernels. The narrower ones are made and dropped, as a study would."""
        x = self.x.double() if precision == "float64" else self.x
        widths, ntk = widths or [self.width], kernel == "ntk"
        return deque(stream_kernels("tanh", x, widths, ntk=ntk, precision=precision), 1).pop()

    def beside(self, kernel: str, gemm: Job) -> tuple[float, float]:
        """The seconds of a float32 pass, and the mean of a GEMM that is run after each block.

        A shared machine's speed drifts by a third within one pass, and this way it hits both.
        """
        stream, spent = Stream(Activation("tanh"), self.x, ntk=kernel == "ntk"), list[float]()
        passed = stream.run({self.width: "float32"}, 0, lambda _: spent.append(seconds(gemm)))
        return seconds(partial(next, passed)) - sum(spent), sum(spent) / len(spent)

    def plain(self, kernel: str) -> Tensor:
        x, width = self.x, self.width
        y = torch.tanh(x @ torch.randn(width, x.shape[1], device=x.device).T)
        if kernel == "ck":
            return y @ y.T / width
        s = (1 - y**2) * torch.randn(width, device=x.device)
        return (y @ y.T + (s @ s.T) * (x @ x.T)) / width

    def operations(self, kernel: str) -> int:
        n, dim = self.x.shape
        return (2 * n * dim + (2 if kernel == "ntk" else 1) * n * n) * self.width


def run(n: int = 2000, width: int = 200_000) -> Iterator[Row]:
    yield from _cpu(Work(gaussian_data(n).float(), width))
    yield from _cpu_memory(n, width)
    if torch.cuda.is_available():
        x = gaussian_data(n, "cuda").float()
        yield from tensor_cores(Work(x, width))
        yield _widest(Work(x, 500 * width))
    else:
        yield Row("CK and NTK, CUDA", NO_GPU, "10× the plain script, within 2× of the floor", None)
        yield Row("width 10⁸, CUDA", NO_GPU, "under 10 s and 4 GB on an H100", None)


def _cpu(work: Work) -> Iterator[Row]:
    tenth, ladder = work.width // 10, [max(work.width >> k, 1) for k in range(10)]
    results: dict[str, Kernels] = {}

    def keep(name: str, kernel: str, widths: Sequence[int]) -> None:
        results[name] = work.stream(kernel, "float32", widths)

    passes = {kernel: (kernel, [work.width]) for kernel in KERNELS}
    passes |= {f"{kernel} ladder": (kernel, ladder) for kernel in KERNELS}
    passes["tenth"] = "ntk", [tenth]
    jobs = {name: partial(keep, name, *arguments) for name, arguments in passes.items()}
    jobs["tenth"]()
    times = warm_medians(3, **jobs)
    exact = work.stream("ntk", "float64")

    floor = Floor(len(work.x))
    yield Row("GEMM, float32", f"{floor} GFLOP/s", "", None)
    errors = {kernel: _error(kernel, results[kernel], exact) for kernel in KERNELS}
    for kernel, error in errors.items():
        what, ladder_time = f"{kernel.upper()}, CPU", times[f"{kernel} ladder"]
        ours, gemm = work.beside(kernel, floor.gemm)
        yield floor.row(what, ours, work.operations(kernel), gemm, error)
        error = _error(kernel, results[f"{kernel} ladder"], exact)
        yield _at_most(1.15, f"{what}, 10 widths to one", ladder_time, times[kernel], error)
    yield _at_most(11, "NTK, CPU, ten times the width", times["ntk"], times["tenth"], errors["ntk"])
    for kernel, error in errors.items():
        # The plain script is slow and has no target on a CPU, so it runs once.
        measured = _ratio(seconds(partial(work.plain, kernel)), times[kernel])
        yield Row(f"{kernel.upper()}, CPU, plain script to ours", measured, "", None, error)


def _cpu_memory(n: int, width: int) -> Iterator[Row]:
    narrow, wide = (
        peak_gigabytes(
            "from benchmarks.kernels import Work, gaussian_data\n"
            f"Work(gaussian_data({n}).float(), {neurons}).stream('ntk', 'auto')"
        )
        for neurons in (width // 10, width)
    )
    yield Row("NTK, CPU, peak memory of the process", f"{wide:.2f} GB", "under 1.5 GB", wide < 1.5)
    measured = f"{wide / narrow:.2f}×: {wide:.2f} GB against {narrow:.2f} GB"
    what = "NTK, CPU, memory at ten times the width"
    yield Row(what, measured, "the same, to 10%", wide < 1.1 * narrow)


def tensor_cores(work: Work) -> Iterator[Row]:
    gemms, gemm_operations = _gemms(work.x, "half")
    jobs: dict[str, Job] = {k: partial(work.stream, k, "half") for k in KERNELS}
    jobs |= gemms | {f"{k} plain": partial(work.plain, k) for k in KERNELS}
    warm_medians(1, **jobs)
    times = warm_medians(7, **jobs)
    rate = gemm_operations / min(times[name] for name in gemms)
    yield Row("GEMM, CUDA, half", f"{rate / 1e12:.0f} TFLOP/s", "", None)
    rounded, exact = work.stream("ntk", "half"), work.stream("ntk", "float64")
    for kernel in KERNELS:
        what, error = f"{kernel.upper()}, CUDA, half", _error(kernel, rounded, exact)
        ours, plain = times[kernel], times[f"{kernel} plain"]
        yield _at_most(2, f"{what}, to the floor", ours, work.operations(kernel) / rate, error)
        measured, met = _ratio(plain, ours), plain >= 10 * ours
        yield Row(f"{what}, plain script to ours", measured, "at least 10×", met, error)


def _widest(work: Work) -> Row:
    results: list[Kernels] = []
    torch.cuda.reset_peak_memory_stats()
    elapsed = seconds(lambda: results.append(work.stream("ck", "auto")))
    peak = torch.cuda.max_memory_allocated() / 1e9
    return Row(
        f"CK, CUDA, width {work.width:,}, precision=auto",
        f"{elapsed:.1f} s, {peak:.2f} GB",
        "under 10 s and 4 GB on an H100",
        elapsed < 10 and peak < 4,
        _error("ck", results[0], work.stream("ck", "float64")),
    )


def _gemms(x: Tensor, precision: str, count: int = 24) -> tuple[dict[str, Job], int]:
    """A bare, square GEMM on each back end, repeated `count` times, and the operations in that."""
    size = len(x) * 128 // 125 * (4 if x.is_cuda else 1)  # 2048 for n = 2000
    a, b = torch.randn(2, size, size, device=x.device)
    calls: dict[str, Job] = {}
    if precision == "half":
        calls["torch"] = partial(torch.mm, a.half(), b.half().T)
    else:
        calls["NumPy"] = partial(np.matmul, a.numpy(), b.numpy().T)
        for backend in available_backends():
            products = products_for(precision, x.device, backend)
            calls[backend] = partial(products.multiply, products.operand(a), products.operand(b))

    def repeat(call: Job) -> None:
        for _ in range(count):
            call()

    return {name: partial(repeat, call) for name, call in calls.items()}, 2 * size**3 * count


def _at_most(limit: float, what: str, time: float, base: float, error: str) -> Row:
    return Row(what, _ratio(time, base), f"at most {limit}×", time <= limit * base, error)


def _ratio(time: float, base: float) -> str:
    return f"{time / base:.2f}×: {time:.3g} s against {base:.3g} s"


def _error(kernel: str, rounded: Kernels, exact: Kernels) -> str:
    reference = getattr(exact, kernel)
    return f"{spectral_norm(getattr(rounded, kernel) - reference) / spectral_norm(reference):.0e}"
