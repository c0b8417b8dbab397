"""`limit_kernels` against the compiled `kernel_fn` of neural-tangents, both in float64.

Our time includes reading the model, and the CK besides the peer's two kernels. The error is the
largest gap to the peer's NTK off the diagonal, relative to its largest entry.
"""

import math
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.harness import (
    NO_PEER,
    Row,
    gaussian_data,
    medians,
    peak_gigabytes,
    seconds,
    warm_medians,
)
from benchmarks.twins import Layers, in_neural_tangents, in_torch
from nnrmt import expected_ntk, limit_kernels
from nnrmt.numerics.randomness import gaussian, seeded_globals

CONVOLUTIONS = [["conv", 32, 3, 1, "SAME"], ["relu"]] * 3
DENSE = [*[["dense", 512], ["relu"]] * 5, ["dense", 1]]
FLATTENED = [*CONVOLUTIONS, ["flatten"], ["dense", 1]]
POOLED = [*CONVOLUTIONS, ["global_pool"], ["dense", 1]]
RACES = {  # the layers, the shape of the samples, and how many times as fast we aim to be
    "five dense ReLU layers, n = 2000": (DENSE, (2000, 784), 4),
    "three convolutions and a flatten, 200 images of 28 × 28": (FLATTENED, (200, 1, 28, 28), 3),
    "three convolutions and global pooling, 24 images of 14 × 14": (POOLED, (24, 1, 14, 14), 3),
}


def run(neural_tangents: str | None) -> Iterator[Row]:
    """The argument is the interpreter of the peer's environment, if there is one."""
    for what, (layers, shape, ratio) in RACES.items():
        yield race(neural_tangents, what, layers, samples(*shape), ratio)
    yield from depths()
    yield from gradients()
    yield from pooled_images()
    yield first_layer()
    yield graph()


def samples(*shape: int) -> Tensor:
    return gaussian(shape, 0, "benchmark data")


def race(python: str | None, what: str, layers: Layers, x: Tensor, ratio: float) -> Row:
    job = partial(limit_kernels, in_torch(layers, x), x)
    repeats = min(math.ceil(5 / seconds(job)), 15)  # as many calls as the peer's median takes
    ours = warm_medians(repeats, job=job)["job"]
    what, target = f"`limit_kernels`, {what}", f"{ratio}× neural-tangents"
    if python is None:
        return Row(what, f"{ours:.3g} s; {NO_PEER}", target, None)
    (peer,) = in_neural_tangents(python, [(layers, x, None)])
    theirs, ntk = float(peer["seconds"]), torch.from_numpy(peer["ntk"])
    error = (job().ntk - ntk).tril(-1).abs().max() / ntk.max()
    measured = f"{theirs / ours:.2g}×: {ours:.3g} s against {theirs:.3g} s"
    return Row(what, measured, target, theirs >= ratio * ours, f"{error:.0e}")


def depths(n: int = 1000) -> Iterator[Row]:
    x = gaussian_data(n)
    for name in ("relu", "tanh", "gelu"):
        jobs = {str(depth): partial(expected_ntk, name, x, depth=depth) for depth in (10, 20, 40)}
        short, middle, long = medians(3, **jobs).values()
        yield Row(
            f"`expected_ntk`, {name}, n = {n}, at depths 10, 20 and 40",
            f"{short:.2g}, {middle:.2g} and {long:.2g} s",
            "linear: at most 4.4× for 4× the depth",
            long <= 4.4 * short,
        )


def gradients() -> Iterator[Row]:
    for what, layers, x in [
        ("five dense ReLU layers, n = 1000", DENSE, samples(1000, 784)),
        ("global pooling, 40 images of 8 × 8", POOLED, samples(40, 1, 8, 8)),
    ]:
        model = in_torch(layers, x)
        plain, both = medians(
            3, plain=partial(limit_kernels, model, x), both=partial(with_gradient, model, x)
        ).values()
        measured = f"{both / plain:.2g}× the kernels alone: {both:.3g} s against {plain:.3g} s"
        yield Row(f"`limit_kernels` and its gradient, {what}", measured, "", None)


def with_gradient(model: nn.Module, x: Tensor) -> None:
    limit_kernels(model, x.clone().requires_grad_(), differentiable=True).ntk.sum().backward()


def pooled_images(n: int = 1000, few: int = 200) -> Iterator[Row]:
    """A kernel that is compiled, in fresh processes: with torch's cache empty, and then full."""
    x = samples(few, 1, 8, 8)
    plain = seconds(partial(limit_kernels, in_torch(POOLED, x), x)) * (n / few) ** 2
    what = f"`limit_kernels`, global pooling, {n} images of 8 × 8"
    with tempfile.TemporaryDirectory() as cache:
        for when in ("the first time", "once the compiled code is on disk"):
            start = time.perf_counter()
            peak = peak_gigabytes(
                f"import os; os.environ['TORCHINDUCTOR_CACHE_DIR'] = {cache!r}\n"
                "from benchmarks.limits import *\n"
                f"x = samples({n}, 1, 8, 8)\n"
                "limit_kernels(in_torch(POOLED, x), x)"
            )
            took = time.perf_counter() - start
            measured = (
                f"{took:.3g} s and {peak:.2g} GB in all; {plain:.3g} s uncompiled, from n = {few}"
            )
            target = "faster than uncompiled, and under 2 GB"
            yield Row(f"{what}, {when}", measured, target, took < plain and peak < 2)


def first_layer(n: int = 1000) -> Row:
    with seeded_globals(0):
        model = nn.Sequential(nn.Linear(10, 512), nn.ReLU(), nn.Linear(512, 1))
    uniform = seconds(partial(limit_kernels, model, samples(n, 10)))
    for parameter in model[0].parameters():
        parameter.data = samples(*parameter.shape).float() / 5
    normal = seconds(partial(limit_kernels, model, samples(n, 10)))
    what = f"`limit_kernels`, uniform weights on 10 inputs, n = {n}"
    return Row(what, f"{uniform:.2g} s, against {normal:.2g} s for Gaussian ones", "none", None)


class GraphNetwork(nn.Module):
    def __init__(self, nodes: int, features: int) -> None:
        super().__init__()
        self.graph = nn.Buffer((torch.rand(nodes, nodes) < 5 / nodes).float().to_sparse() / 5)
        self.features = nn.Buffer(torch.randn(nodes, features))
        self.first, self.second = nn.Linear(features, 64), nn.Linear(64, 64)
        self.head = nn.Linear(64, 1)

    def forward(self, nodes: Tensor) -> Tensor:
        h = (self.graph @ self.first(self.features)).relu()
        return self.head((self.graph @ self.second(h)).relu()[nodes])


def graph(nodes: int = 2708, features: int = 1433) -> Row:
    with seeded_globals(0):
        job = partial(limit_kernels, GraphNetwork(nodes, features), torch.arange(nodes))
    what = f"`limit_kernels`, two graph layers on {nodes} nodes of {features} features"
    return Row(what, f"{seconds(job):.2g} s", "none", None)
