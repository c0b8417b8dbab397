"""The spectrum of the centred kernel √(width/n)(K − EK): [WZ] Theorems 2.1 and 2.2."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nnrmt.architectures import NotApplicable
from nnrmt.numerics.checks import one_of, several
from nnrmt.numerics.spectra import eigenvalues
from nnrmt.studies.charts import Figure, Marks, Panel, Role, describe, spectrum_panel
from nnrmt.studies.findings import Findings
from nnrmt.studies.setup import Setup
from nnrmt.theory.base import CentredLaws, Prediction
from nnrmt.theory.laws import Law, ks_distance

_CENTRES = {
    "exact": "its mean",
    "hermite": "the Hermite kernel",
    "hermite_no_mu": "the Hermite kernel without μμᵀ",
    "linear": "the linear kernel",
}


def spectrum(setup: Setup, *, centring: str | Sequence[str]) -> Findings:
    """Hold the eigenvalues of a kernel's fluctuation against the deformed semicircle law.

    Several centrings share one pass over the neurons, and add the column `centring`.
    """
    centrings = several("study.centring", centring, partial(one_of, names=_CENTRES))
    setup.architecture.require_one_layer("spectrum")
    setup.require_trials("spectrum")
    theory, width, n = setup.theory, setup.width, len(setup.task.x)
    laws = {k: pair for k in setup.compute.kernels if (pair := theory.centred_laws(k, width))}
    if not laws:
        raise NotApplicable("study=spectrum has no law for kernels=[psi]: use ck or ntk.")
    centres = {
        (kernel, way): centre.to(setup.compute.device)
        for kernel in laws
        for way in centrings
        if (centre := theory.approximation(kernel, way)) is not None
    }

    findings = Findings("spectrum", ("ks_distance", "ks_distance_limit", "left_edge", "right_edge"))
    findings.doubt_limit(theory.objections())
    stretch, spectra = math.sqrt(width / n), defaultdict(list)
    with findings.measuring():
        draws = setup.architecture.draws(setup.task, [width], setup.seeds)
        for draw in draws:
            for (kernel, way), centre in centres.items():
                spectra[kernel, way].append(stretch * eigenvalues(draw.square[kernel] - centre))

    panels = []
    for (kernel, way), trials in spectra.items():
        resolution = stretch * draws.resolution(
            kernel, width, float(centres[kernel, way].norm()), n
        )
        own: dict[str, Any] = {"centring": way} if len(centrings) > 1 else {}
        values = findings.spectra["/".join([kernel, *own.values()]), width] = np.stack(trials)
        _compare(findings, kernel, values, laws[kernel], resolution, width=width, **own)
        drawn: dict[Role, Law] = {"predicted": laws[kernel].predicted}
        if findings.limit_applies:
            drawn["limit"] = laws[kernel].limit
        title = f"{describe({'kernel': kernel})} − {_CENTRES[way]}"
        panel = spectrum_panel(title, "eigenvalue × √(width/n)", values, drawn, resolution)
        # The draw of ‖a‖² shifts the NTK's whole spectrum, which would pass for outliers.
        panels.append(_marked(panel, values, laws[kernel]) if kernel == "ck" else panel)

    first = next(iter(laws.values()))
    grid = np.linspace(*first.predicted.support(), 400)
    densities = {f"{role}_pdf": law.pdf(grid) for role, law in first._asdict().items()}
    findings.arrays = {"grid": grid, **densities}
    findings.figures["spectrum"] = Figure(panels, columns=max(len(centrings), 2))
    findings.precision = draws.precision
    if centrings != ("exact",):
        findings.note(
            "`predicted` is the law for the exact centring. Any other adds its own error."
        )
    if width < 10 * n:
        findings.note(f"The spectrum's `limit` needs width ≫ n, and width/n is {width / n:.3g}.")
    return findings


def _compare(
    findings: Findings,
    kernel: str,
    spectra: np.ndarray,
    laws: CentredLaws,
    resolution: float,
    **where: Any,
) -> None:
    apart = Prediction(_distance(*laws), limit=0)
    for trial, values in enumerate(spectra):
        add = partial(findings.add, kernel, trial=trial, **where)
        add("ks_distance", ks_distance(values, laws.predicted, resolution))
        # No set of n points comes much closer to a law than this.
        distance, grain = ks_distance(values, laws.limit, resolution), 3 / len(values)
        add("ks_distance_limit", distance, apart, resolution=grain)
        for quantity, end in [("left_edge", 0), ("right_edge", -1)]:
            edge, limit = (law.extremes()[end] for law in laws)
            add(quantity, values[end], Prediction(edge, limit=limit))


def _distance(law: Law, other: Law) -> float:
    """The Kolmogorov distance between two laws, on a grid that is fine where either has mass."""
    t = np.concatenate([np.linspace(*each.extremes(), 201) for each in (law, other)])
    t = np.r_[t, t / 16, t / 256]
    return float(np.abs(law.cdf(t) - other.cdf(t)).max())


def _marked(panel: Panel, spectra: np.ndarray, laws: CentredLaws) -> Panel:
    ends = [end for law in laws for end in law.extremes()]
    left, right = min(ends), max(ends)
    slack = 0.02 * (right - left)  # an edge itself fluctuates
    outliers = spectra[(spectra < left - slack) | (spectra > right + slack)]
    if not 0 < len(outliers) <= 10 * len(spectra):
        return panel
    return replace(panel, items=[*panel.items, Marks(outliers.tolist(), "measured", "outliers")])
