"""Each call that takes `group=`, on two gloo processes of one thread against one such process.

The error is the largest gap between the two results, relative to the largest entry.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import nnrmt
from benchmarks.harness import Row, gaussian_data, warm_medians
from benchmarks.limits import POOLED, samples
from benchmarks.module_ntk import cnn, mlp
from benchmarks.twins import in_torch
from nnrmt.numerics.ranks import Group

GAIN = 1.7
Job = Callable[[Group], Tensor]


def run(scale: float = 1.0) -> list[Row]:
    """`scale` multiplies the sizes."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder, scale), nprocs=2)
        return torch.load(Path(folder, "rows.pt"), weights_only=False)


def _rank(rank: int, folder: str, scale: float) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    rows = [_row(what, job, dist.group.WORLD) for what, job in _jobs(scale)]
    if rank == 0:
        torch.save(rows, Path(folder, "rows.pt"))
    dist.destroy_process_group()


def _row(what: str, job: Job, group: dist.ProcessGroup) -> Row | None:
    """The row, on rank 0. Two ranks that each do the whole job show what the machine allows."""
    results: dict[str, Tensor] = {}

    def call(how: str) -> None:
        if how != "alone" or group.rank() == 0:
            results[how] = job(group if how == "shared" else None)
        dist.barrier(group)

    jobs = {how: partial(call, how) for how in ("alone", "shared", "side by side")}
    one, two, both = warm_medians(3, **jobs).values()
    if group.rank():
        return None
    error = (results["shared"] - results["alone"]).abs().max() / results["alone"].abs().max()
    measured = f"{one / two:.2f}×: {two:.3g} s against {one:.3g} s"
    measured += f"; two independent jobs gain {2 * one / both:.2f}×"
    return Row(what, measured, f"at least {GAIN}×", one >= GAIN * two, f"{error:.0e}")


def _jobs(scale: float) -> Iterator[tuple[str, Job]]:
    """Each job is used up before the next is made."""
    torch.manual_seed(0)
    quiet = {"progress": False}

    model, x = cnn(), torch.randn(int(640 * scale), 3, 16, 16)
    yield f"NTK, CNN, n = {len(x)}", lambda g: nnrmt.empirical_ntk(model, x, group=g, **quiet)

    model, x = mlp(), torch.randn(int(6000 * scale), 256)
    yield f"NTK, MLP, n = {len(x)}", lambda g: nnrmt.empirical_ntk(model, x, group=g, **quiet)

    def products(group: Group) -> Tensor:
        operator = nnrmt.ntk_operator(model, x, group=group, **quiet)
        return sum(operator @ x[:, column] for column in range(3))

    yield "its operator, with three products", products

    x, width = gaussian_data(int(1000 * scale)).float(), int(80_000 * scale)
    stream = partial(nnrmt.stream_kernels, "tanh", x, [width], ntk=True)
    yield f"`stream_kernels`, n = {len(x)}, width {width:,}", lambda g: next(stream(group=g)).ntk

    x = samples(int(200 * scale), 1, 8, 8)
    limit = partial(nnrmt.limit_kernels, in_torch(POOLED, x), x)
    yield f"`limit_kernels`, pooled, {len(x)} images of 8 × 8", lambda g: limit(group=g).ntk

    x, draws = torch.randn(int(256 * scale), 256), max(int(32 * scale), 2)
    mean = partial(nnrmt.mean_kernels, mlp, x, tolerance=0, max_draws=draws, **quiet)
    yield f"`mean_kernels`, MLP, n = {len(x)}, {draws} draws", lambda g: mean(group=g).ntk
