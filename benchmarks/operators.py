"""`ntk_operator` on 100,000 samples and a 784 → 256 → 256 → 1 network, in float32.

The variances of the samples' coordinates fall as 1/rank, much as those of images do. Errors are
the largest in a product, relative to its largest entry, against the same call in float64.
"""

import json
import tempfile
import warnings
from functools import partial
from operator import matmul
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import Row, medians, peak_gigabytes, seconds
from nnrmt import AccuracyWarning, KernelRegression, empirical_ntk, ntk_operator

N, DENSE = 100_000, 2000
RIDGE = 0.1  # about a fortieth of the kernel's diagonal
SMALL_BUDGET = 2e8  # for a fifth of the gradients' factors
TINY_BUDGET = 2e7  # for hardly any, even of a tenth of the samples


def draw(n: int = N) -> tuple[nn.Module, Tensor, Tensor]:
    """The network, the samples and their labels."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        hidden = [m for size in (784, 256) for m in (nn.Linear(size, 256), nn.ReLU())]
        x = torch.randn(n, 784).mul_(3 / torch.arange(1, 785).sqrt())
        return nn.Sequential(*hidden, nn.Linear(256, 1)), x, x[:, :10].sum(1).sin()


def run() -> list[Row]:
    baseline = _in_a_fresh_process("warm_up()")
    return [*_products(), _budget(baseline), _analysis(baseline), _spectrum()]


def _products() -> list[Row]:
    model, x, y = draw()
    weights = dict(model.state_dict())

    def network(weights: dict[str, Tensor]) -> Tensor:
        return torch.func.functional_call(model, weights, (x,))[:, 0]

    def by_torch_func() -> Tensor:
        return torch.func.jvp(network, (weights,), torch.func.vjp(network, weights)[1](y))[1]

    def product(n: int, **options: Any) -> partial[Tensor]:
        return partial(matmul, ntk_operator(model, x[:n], progress=False, **options), y[:n])

    kept = medians(3, whole=(ours := product(N)), tenth=product(N // 10), peer=by_torch_func)
    tiny = {"memory": TINY_BUDGET}
    again = medians(1, whole=product(N, **tiny), tenth=product(N // 10, **tiny))
    exact = product(N, dtype=torch.float64)()
    error = f"{(ours() - exact).abs().max() / exact.abs().max():.0e}"
    lead = kept["peer"] / kept["whole"]
    measured = f"{lead:.1f}×: {kept['whole']:.3g} s against {kept['peer']:.3g} s"
    rows = [Row(f"NTK product, n = {N:,}", measured, "3× vjp then jvp", lead >= 3, error)]
    for how, times in ("kept", kept), ("made again", again):
        growth = times["whole"] / times["tenth"]
        measured = f"{growth:.1f}×: {times['whole']:.3g} s against {times['tenth']:.3g} s"
        what = f"NTK product, ten times the rows, factors {how}"
        rows.append(Row(what, measured, "at most 11×", growth <= 11))
    return rows


def _budget(baseline: float) -> Row:
    peak, budget = _in_a_fresh_process("multiply()") - baseline, SMALL_BUDGET / 1e9
    what = f"NTK product, n = {N:,}, memory={SMALL_BUDGET:.0e}"
    return Row(what, f"{peak:.2f} GB beyond the data", f"under {budget} GB", peak < budget)


def _analysis(baseline: float) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "times.json")
        peak = _in_a_fresh_process(f"analyse({str(path)!r})") - baseline
        times = json.loads(path.read_text())
    total, parts = sum(times.values()), ", ".join(f"{k} {t:.0f} s" for k, t in times.items())
    return Row(
        f"top 10, spectrum and ridge fit, n = {N:,}",
        f"{total / 60:.1f} minutes ({parts}), {peak:.2f} GB beyond the data",
        "under 10 minutes and 2 GB",
        total < 600 and peak < 2,
    )


def _spectrum() -> Row:
    model, x, _ = draw(DENSE)
    exact = torch.linalg.eigvalsh(empirical_ntk(model, x.double())).numpy()
    spectrum = ntk_operator(model, x).spectrum()
    middles = (np.arange(DENSE) + 0.5) / DENSE
    distance = float(np.abs(spectrum.cdf(exact) - middles).max()) + 0.5 / DENSE
    measured = f"{distance:.3f} (its own estimate: {spectrum.error:.3f})"
    what = f"spectrum's Kolmogorov distance from the dense one, n = {DENSE}"
    return Row(what, measured, "at most 0.02", distance <= 0.02)


def _in_a_fresh_process(call: str) -> float:
    """The peak gigabytes of a process that calls one of the functions below."""
    return peak_gigabytes(f"from benchmarks import operators; operators.{call}")


def warm_up() -> None:
    """Holds the data, and loads the libraries that a product needs."""
    model, x, y = draw()
    matmul(ntk_operator(model, x[:100]), y[:100])


def multiply() -> None:
    model, x, y = draw()
    matmul(ntk_operator(model, x, memory=SMALL_BUDGET), y)


def analyse(path: str) -> None:
    """Saves the seconds of each step. A step that does not converge is an error."""
    warnings.simplefilter("error", AccuracyWarning)
    model, x, y = draw()
    made = []
    times = {"making it": seconds(lambda: made.append(ntk_operator(model, x)))}
    times["top"] = seconds(lambda: made[0].top(10))
    times["spectrum"] = seconds(made[0].spectrum)
    times["ridge"] = seconds(lambda: KernelRegression(made[0], y, RIDGE))
    Path(path).write_text(json.dumps(times))
