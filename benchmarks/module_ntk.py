"""`empirical_ntk` against neural-tangents and the torch.func tutorial, and its peak memory.

Everything is timed in float32. Errors are the largest over the kernel's first rows and columns,
relative to the largest entry there, against the same call in float64.
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import NO_PEER, Arrays, Row, ask_peer, medians, peak_gigabytes, seconds
from benchmarks.kernels import Floor
from nnrmt.empirical.ntk import empirical_ntk

CHECKED = 16  # the rows and columns that are compared with float64


def two_layer() -> nn.Module:
    return nn.Sequential(
        nn.Linear(256, 4096, bias=False), nn.ReLU(), nn.Linear(4096, 1, bias=False)
    )


def mlp() -> nn.Module:
    hidden = [m for size in (256, 512, 512) for m in (nn.Linear(size, 512), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(512, 10))


def cnn() -> nn.Module:
    hidden = [m for size in (3, 32, 32) for m in (nn.Conv2d(size, 32, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*hidden, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.branch = nn.Sequential(
            *_normed(before, after, 3, stride), nn.ReLU(inplace=True), *_normed(after, after, 3, 1)
        )
        self.skip = nn.Sequential(*(_normed(before, after, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.skip(x)).relu_()


def resnet18() -> nn.Module:
    """The architecture of He et al., with ten outputs: 11.2 million parameters."""
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    stem = *_normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


def _normed(before: int, after: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


@dataclass(frozen=True)
class Problem:
    name: str
    build: Callable[[], nn.Module]
    n: int
    shape: tuple[int, ...]
    lead: float | None = None  # over neural-tangents; without one, the target is the floor
    implementations: tuple[int, ...] = ()  # of neural-tangents: those that can be its fastest
    tutorial_rows: int = 0  # how many rows of Jacobians the tutorial's recipe has room for

    def draw(self) -> tuple[nn.Module, Tensor]:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return self.build().eval(), torch.randn(self.n, *self.shape)

    def operations(self) -> int:
        """Those of a dense network's products: a pass forward, one back for each output, and half
        of each layer's AAᵀ and DDᵀ."""
        shapes = [layer.weight.shape for layer in self.draw()[0] if isinstance(layer, nn.Linear)]
        k, sizes = shapes[-1][0], [shape.numel() for shape in shapes]
        grams = sum(before + k * after for after, before in shapes)
        return 2 * self.n * (sum(sizes) + k * sum(sizes[1:])) + self.n**2 * grams

    def error(self, kernel: Tensor | np.ndarray) -> str:
        model, x = self.draw()
        exact = empirical_ntk(model, x[:CHECKED].double())
        gap = torch.as_tensor(kernel)[:CHECKED, :CHECKED] - exact
        return f"{gap.abs().max() / exact.abs().max():.0e}"

    def __str__(self) -> str:
        return f"NTK, {self.name}, n = {self.n}"


# Implementation 1 would hold gigabytes of Jacobians on the dense networks, and 2 takes a pass
# through the network for every pair of samples and every output.
PROBLEMS = (
    Problem("two-layer", two_layer, 256, (256,), 1.3, (3,), tutorial_rows=256),
    Problem("two-layer", two_layer, 2560, (256,), None, (3,)),
    Problem("3 × 512 MLP", mlp, 256, (256,), 1.5, (3,), tutorial_rows=64),
    Problem("3 × 512 MLP", mlp, 2560, (256,), None, (3,)),
    Problem("CNN", cnn, 128, (3, 16, 16), 1.5, (1, 3)),
    Problem("CNN", cnn, 1280, (3, 16, 16), 3, (1, 3)),
)
RESNET = Problem("ResNet-18", resnet18, 500, (3, 32, 32))


def run(peer_python: str | None) -> list[Row]:
    """`peer_python` is the interpreter of an environment with neural-tangents, if there is one."""
    rows, floor = [], Floor()
    for problem in PROBLEMS:  # each peer just before our own call, as a machine's speed drifts
        peer = _neural_tangents(peer_python, problem) if peer_python else None
        job = partial(empirical_ntk, *problem.draw(), progress=False)
        kernel, beside = job(), {} if problem.lead else {"gemm": floor.gemm}
        times = medians(15 if problem.n < 1000 else 7 if beside else 3, job=job, **beside)
        rows.append(_against_peer(problem, times["job"], kernel, peer))
        if beside:
            rows.append(floor.row(str(problem), times["job"], problem.operations(), times["gemm"]))
        if problem.tutorial_rows:
            rows.append(_against_tutorial(problem, times["job"], kernel))
    return [*rows, _memory(RESNET)]


def _against_peer(problem: Problem, ours: float, kernel: Tensor, peer: Arrays | None) -> Row:
    target = f"{problem.lead}× neural-tangents" if problem.lead else ""
    error = problem.error(kernel)
    if peer is None:
        return Row(str(problem), f"{ours:.3g} s; {NO_PEER}", target, None, error)
    theirs = float(peer["seconds"])
    measured = f"{theirs / ours:.2f}×: {ours:.3g} s against {theirs:.3g} s"
    measured += f" (implementation {peer['implementation']})"
    error += f" (peer {problem.error(peer['kernel'])})"
    return Row(
        str(problem),
        measured,
        target,
        theirs >= problem.lead * ours if problem.lead else None,
        error,
    )


def _neural_tangents(python: str, problem: Problem) -> Arrays:
    model, x = problem.draw()
    layers = [m for m in model.children() if isinstance(m, nn.Linear | nn.Conv2d)]
    weights = {
        f"{name}{index}": tensor.numpy()
        for index, layer in enumerate(layers)
        for name, tensor in layer.state_dict().items()
    }
    arrays = {"x": x.numpy(), "implementations": problem.implementations, **weights}
    return ask_peer(python, "neural_tangents_ntk.py", [arrays])[0]


def _against_tutorial(problem: Problem, ours: float, kernel: Tensor) -> Row:
    """The recipe is vmap(jacrev) for each argument of the kernel, then an einsum per parameter."""
    model, x = problem.draw()
    x, weights = x[: problem.tutorial_rows], dict(model.state_dict())

    def single(weights: dict[str, Tensor], sample: Tensor) -> Tensor:
        return torch.func.functional_call(model, weights, (sample[None],))[0]

    def jacobians() -> list[Tensor]:
        blocks = torch.vmap(torch.func.jacrev(single), (None, 0))(weights, x)
        return [block.flatten(2) for block in blocks.values()]

    each = medians(1, job=jacobians)["job"]
    pairs = list(zip(jacobians(), jacobians(), strict=True))
    products = seconds(lambda: sum(torch.einsum("icp,jcp->ij", a, b) for a, b in pairs))
    scale = problem.n / len(x)
    theirs = 2 * each * scale + products * scale**2
    measured = f"{theirs / ours:.0f}×: {ours:.3g} s against {theirs:.3g} s"
    measured += f" (scaled from n = {len(x)})" if scale > 1 else ""
    target = "100× the torch.func tutorial"
    return Row(str(problem), measured, target, theirs >= 100 * ours, problem.error(kernel))


def _memory(problem: Problem) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.pt")
        peak = peak_gigabytes(
            f"from benchmarks.module_ntk import save_resnet; save_resnet({str(path)!r})"
        )
        kernel, elapsed = torch.load(path)
    measured = f"{peak:.2f} GB at peak, {elapsed:.0f} s"
    return Row(str(problem), measured, "under 4 GB", peak < 4, problem.error(kernel))


def save_resnet(path: str) -> None:
    """What the fresh process of the memory measurement does."""
    model, x = RESNET.draw()
    start = time.perf_counter()
    kernel = empirical_ntk(model, x)
    torch.save((kernel, time.perf_counter() - start), path)
