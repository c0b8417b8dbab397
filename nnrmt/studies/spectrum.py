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
from nnrmt.studies.charts import Curve, Figure, Marks, Panel, Role, describe, spectrum_panel
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.base import CentredLaws, Prediction
from nnrmt.theory.laws import Law, ks_distance

_PREDICTED = ("ks_distance_limit", "left_edge", "right_edge")
_CENTRES = {
    "exact": "its mean",
    "hermite": "the Hermite kernel",
    "hermite_no_mu": "the Hermite kernel without μμᵀ",
    "linear": "the linear kernel",
}


@study(
    Peak(13, per_layer=5),
    streamed=Peak(21),
    labels={
        "ks_distance": "KS distance to the predicted law",
        "ks_distance_limit": "KS distance to the limit",
    },
)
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

    findings = Findings("spectrum", ("ks_distance", *_PREDICTED))
    findings.doubt_limit(theory.objections())
    stretch, spectra = math.sqrt(width / n), defaultdict(list)
    with findings.measuring():
        draws = setup.architecture.draws(setup.task, [width], setup.seeds)
        for draw in draws:
            for (kernel, way), centre in centres.items():
                spectra[kernel, way].append(stretch * eigenvalues(draw.square[kernel] - centre))

    panels = []
    for (kernel, way), trials in spectra.items():
        centre, pair = centres[kernel, way], laws[kernel]
        resolution = stretch * draws.resolution(kernel, width, float(centre.norm()), n)
        own: dict[str, Any] = {"centring": way} if len(centrings) > 1 else {}
        values = findings.spectra["/".join([kernel, *own.values()]), width] = np.stack(trials)
        _expect(setup, findings, kernel, way, pair.predicted, width=width, **own)
        for trial, each in enumerate(values):
            measured = {
                "ks_distance": ks_distance(each, pair.predicted, resolution),
                "ks_distance_limit": ks_distance(each, pair.limit, resolution),
                "left_edge": each[0],
                "right_edge": each[-1],
            }
            for quantity, value in measured.items():
                findings.add(kernel, quantity, value, width=width, trial=trial, **own)
        panels.append(_panel(findings, kernel, way, values, pair, resolution))

    first = next(iter(laws.values()))
    grid = np.linspace(*first.predicted.support(), 400)
    predicted = first.predicted.pdf(grid) if first.holds else np.full_like(grid, math.nan)
    findings.arrays = {"grid": grid, "predicted_pdf": predicted, "limit_pdf": first.limit.pdf(grid)}
    findings.figures["spectrum"] = Figure(panels, columns=max(len(centrings), 2))
    findings.precision = draws.precision
    if not all(pair.holds for pair in laws.values()):
        findings.note("Where the centred law does not hold, ks_distance is how far it is off.")
    if width < 10 * n:
        findings.note(f"The spectrum's `limit` needs width ≫ n, and width/n is {width / n:.3g}.")
    return findings


def _expect(
    setup: Setup, findings: Findings, kernel: str, way: str, law: Law, **where: Any
) -> None:
    """The theory is for the exact centring. It serves another whose error stays in the bulk."""
    theory, width, is_near = setup.theory, setup.width, True
    mean, centre = (theory.approximation(kernel, each) for each in ("exact", way))
    if way != "exact" and mean is not None and centre is not None:
        errors = eigenvalues(mean - centre) * math.sqrt(width / len(mean)) / np.ptp(law.support())
        # An error leaves the semicircle at a quarter of its breadth, and their mean moves it.
        is_near = np.abs(errors).max() < 0.25 and np.sqrt(np.mean(errors**2)) < 0.05
    if not is_near:
        findings.note(
            f"No prediction for the {describe({'kernel': kernel})} less {_CENTRES[way]}, which is "
            "too far from the kernel's mean: the law is that of centring=exact."
        )
    for quantity in _PREDICTED:
        prediction = theory.predict(kernel, quantity, [width])[width]
        shown = prediction if is_near else Prediction(limit=prediction.limit)
        findings.expect(kernel, quantity, shown, **where)


def _panel(
    findings: Findings,
    kernel: str,
    way: str,
    spectra: np.ndarray,
    laws: CentredLaws,
    resolution: float,
) -> Panel:
    both: dict[Role, Law] = {"predicted": laws.predicted, "limit": laws.limit}
    title = f"{describe({'kernel': kernel})} − {_CENTRES[way]}"
    panel = spectrum_panel(title, "eigenvalue × √(width/n)", spectra, both, resolution)
    applies = {"predicted": laws.holds, "limit": findings.limit_applies}
    items = [item for item in panel.items if not isinstance(item, Curve) or applies[item.role]]
    panel = replace(panel, items=items)
    # The draw of ‖a‖² shifts the NTK's whole spectrum, which would pass for outliers.
    return _marked(panel, spectra, laws) if kernel == "ck" and laws.holds else panel


def _marked(panel: Panel, spectra: np.ndarray, laws: CentredLaws) -> Panel:
    ends = [end for law in (laws.predicted, laws.limit) for end in law.extremes()]
    left, right = min(ends), max(ends)
    slack = 0.02 * (right - left)  # an edge itself fluctuates
    outliers = spectra[(spectra < left - slack) | (spectra > right + slack)]
    if not 0 < len(outliers) <= 10 * len(spectra):
        return panel
    return replace(panel, items=[*panel.items, Marks(outliers.tolist(), "measured", "outliers")])
