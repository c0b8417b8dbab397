"""What a study measures from products alone, when no n × n matrix may be formed."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nnrmt.architectures import DrawnOperator
from nnrmt.empirical.measures import measures, ranked
from nnrmt.numerics.operators import Spectrum
from nnrmt.studies.charts import Curve, Figure, Panel
from nnrmt.studies.findings import Findings, describe
from nnrmt.studies.study import Setup

_TOP = 10
_SHARES = np.linspace(0, 1, 201)  # at which an estimated spectrum's quantiles are kept


def measure_spectra(setup: Setup, findings: Findings, ranks: int) -> None:
    found: dict[str, list[tuple[Spectrum, np.ndarray]]] = defaultdict(list)
    for trial, width, name, kernel, _ in operators(setup, findings, [setup.width], test=False):
        spectrum, y = kernel.spectrum(), setup.task.labels(setup.seed, trial)[0]
        by_rank = ranked(kernel, y, min(max(ranks, _TOP), len(y)))
        found[name].append((spectrum, by_rank["eigenvalue"][:_TOP]))
        for quantity, values in by_rank.items():
            for rank, value in enumerate(values[:ranks], start=1):
                if not math.isnan(value):  # as a share is between equal eigenvalues
                    findings.add(name, quantity, value, width=width, trial=trial, rank=rank)
        for quantity, value in measures(kernel, spectrum.eigenvalues, y).items():
            findings.add(name, quantity, value, width=width, trial=trial)

    panels, n = [], len(setup.task.x)
    for name, trials in found.items():
        spectra, tops = [spectrum for spectrum, _ in trials], np.stack([top for _, top in trials])
        findings.arrays[f"{name}/top"] = tops
        findings.arrays[f"{name}/quantiles"] = np.stack([s.quantile(_SHARES) for s in spectra])
        panels.append(_decay_panel(name, spectra, tops.mean(0), n))
        if exact := [s.eigenvalues for s in spectra if s.eigenvalues is not None]:
            findings.spectra[name, setup.width if findings.has_width else None] = np.stack(exact)
        else:
            findings.note(
                f"Products do not give the {describe({'kernel': name})}'s λ_min, so it is empty. "
                f"Its spectrum is estimated to Kolmogorov distance "
                f"{max(s.error for s in spectra):.2g}, and its effective rank to about 1%."
            )
    findings.figures["kernels"] = Figure(panels)


def operators(
    setup: Setup, findings: Findings, widths: list[int], test: bool
) -> Iterator[DrawnOperator]:
    """Each trial's kernels at each width, known only by their products."""
    setup.require_trials(findings.study)
    findings.precision = str(setup.compute.dtype).removeprefix("torch.")
    findings.note(
        "No n × n matrix is formed (the key matrix_free decides), and the theory needs one: "
        "`predicted` and `limit` are empty."
    )
    with findings.measuring():
        yield from setup.architecture.operators(setup.task, widths, setup.seeds, test=test)


def _decay_panel(name: str, spectra: list[Spectrum], top: np.ndarray, n: int) -> Panel:
    """An estimate says nothing of the ranks within its error of the top, so those are left out."""
    first = min(max(len(top) + 1, 2 * n * max(s.error for s in spectra)), n)
    ranks = np.unique(np.geomspace(first, n, 200).round())
    values = np.mean([s.quantile(1 - (ranks - 0.5) / n) for s in spectra], axis=0)
    ranks, values = np.r_[1 : len(top) + 1, ranks], np.r_[top, values]
    curve = Curve(ranks, np.where(values > spectra[0].resolution, values, math.nan), "measured")
    return Panel(describe({"kernel": name}), "rank", "eigenvalue", [curve], log_x=True, log_y=True)
