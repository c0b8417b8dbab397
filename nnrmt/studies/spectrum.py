"""The spectrum of the centred kernel √(width/n)(K − EK): [WZ] Theorems 2.1 and 2.2."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nnrmt.numerics.checks import one_of, several
from nnrmt.numerics.spectra import eigenvalues
from nnrmt.studies.charts import Figure, Marks, Panel, Role, describe, spectrum_panel
from nnrmt.studies.models import TwoLayer
from nnrmt.studies.report import Report
from nnrmt.studies.setup import NotApplicable, Setup
from nnrmt.theory.laws import Law, ks_distance
from nnrmt.theory.two_layer import CENTRINGS

_CENTRES = {
    "exact": "its mean",
    "hermite": "the Hermite kernel",
    "hermite_no_mu": "the Hermite kernel without μμᵀ",
    "linear": "the linear kernel",
}


def spectrum(setup: Setup, *, centring: str | Sequence[str] = "exact") -> Report:
    """Several centrings share one pass over the neurons, and add the column `centring`."""
    centrings = several("study.centring", centring, partial(one_of, names=CENTRINGS))
    kernels = [kernel for kernel in setup.kernels if kernel != "psi"]
    if not isinstance(setup.model, TwoLayer):
        raise NotApplicable(
            f"study=spectrum tests a law of two-layer networks, which model={setup.model.name} "
            "does not follow: use study=kernels."
        )
    if not kernels:
        raise NotApplicable("study=spectrum has no law for kernels=[psi]: use ck or ntk.")
    theory, width, n = setup.theory, setup.width, len(setup.task.x)
    stretch = math.sqrt(width / n)
    laws: dict[Role, Law] = {"predicted": theory.centred_law(width), "limit": theory.limit_law}
    centres = {(k, c): theory.centre(k, c).to(setup.device) for k in kernels for c in centrings}

    report = Report("spectrum", ("ks_distance", "ks_distance_limit", "left_edge", "right_edge"))
    spectra = defaultdict(list)
    with report.measuring():
        draws = setup.model.draws(setup, [width])
        for _, drawn in draws.kernels:
            for (kernel, way), centre in centres.items():
                spectra[kernel, way].append(stretch * eigenvalues(getattr(drawn, kernel) - centre))

    panels, apart = [], _distance(laws["predicted"], laws["limit"])
    for (kernel, way), trials in spectra.items():
        norm = float(centres[kernel, way].norm())
        resolution = stretch * draws.resolution(kernel, width, norm, n)
        own: dict[str, Any] = {"centring": way} if len(centrings) > 1 else {}
        for trial, values in enumerate(trials):
            add: Callable[..., None] = partial(report.add, kernel, width=width, trial=trial, **own)
            add("ks_distance", ks_distance(values, laws["predicted"], resolution))
            add("ks_distance_limit", ks_distance(values, laws["limit"], resolution), apart, 0)
            for quantity, end in [("left_edge", 0), ("right_edge", -1)]:
                add(quantity, values[end], *(law.extremes()[end] for law in laws.values()))
        report.spectra["/".join([kernel, *own.values()]), width] = np.stack(trials)
        title = f"{describe({'kernel': kernel})} − {_CENTRES[way]}"
        panel = spectrum_panel(title, "eigenvalue × √(width/n)", np.stack(trials), laws, resolution)
        # The draw of ‖a‖² shifts the NTK's whole spectrum, which would pass for outliers.
        panels.append(_marked(panel, np.stack(trials), laws) if kernel == "ck" else panel)

    grid = np.linspace(*laws["predicted"].support(), 400)
    report.arrays = {"grid": grid, **{f"{role}_pdf": law.pdf(grid) for role, law in laws.items()}}
    report.figures["spectrum"] = Figure(panels, columns=max(len(centrings), 2))
    report.precision = draws.precision
    report.note(*setup.model.notes(setup, [width]))
    if centrings != ("exact",):
        report.note("`predicted` is the law for the exact centring. Any other adds its own error.")
    if width < 10 * n:
        report.note(f"The spectrum's `limit` needs width ≫ n, and width/n is {width / n:.3g}.")
    return report


def _distance(law: Law, other: Law) -> float:
    """The Kolmogorov distance between two laws, on a grid that is fine where either has mass."""
    t = np.concatenate([np.linspace(*each.extremes(), 201) for each in (law, other)])
    t = np.r_[t, t / 16, t / 256]
    return float(np.abs(law.cdf(t) - other.cdf(t)).max())


def _marked(panel: Panel, spectra: np.ndarray, laws: dict[Role, Law]) -> Panel:
    ends = [end for law in laws.values() for end in law.extremes()]
    left, right = min(ends), max(ends)
    slack = 0.02 * (right - left)  # an edge itself fluctuates
    outliers = spectra[(spectra < left - slack) | (spectra > right + slack)]
    if not 0 < len(outliers) <= 10 * len(spectra):
        return panel
    return replace(panel, items=[*panel.items, Marks(outliers.tolist(), "measured", "outliers")])
