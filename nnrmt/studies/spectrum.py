"""The spectrum of the centred kernel √(width/n)(K − EK): Wang and Zhu's Theorems 2.1 and 2.2."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nnrmt.architectures import NotApplicable
from nnrmt.numerics.checks import one_of, several
from nnrmt.numerics.spectra import eigenvalues
from nnrmt.studies.charts import Curve, Figure, Marks, Panel, Role, spectrum_panel
from nnrmt.studies.findings import Findings, describe
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Answer, Question, Refusal
from nnrmt.theory.laws import Law, ks_distance

_PREDICTED = ("ks_distance_limit", "left_edge", "right_edge")
_CENTRES = {
    "exact": "its mean",
    "hermite": "the Hermite kernel",
    "hermite_no_mu": "the Hermite kernel without μμᵀ",
    "linear": "the linear kernel",
}


class _Laws(NamedTuple):
    """The laws that a kernel's distances are measured to, and those of them that hold."""

    predicted: Law
    limit: Law
    holding: set[Role]


@study(
    Peak(13, per_layer=5),
    streamed=Peak(27),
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
    setup.require_trials("spectrum")
    theory, width, n = setup.theory, setup.width, len(setup.task.x)
    findings = Findings("spectrum", ("ks_distance", *_PREDICTED))
    laws = {k: _laws(setup, findings, k) for k in setup.compute.kernels if k != "psi"}
    if not laws:
        raise NotApplicable("study=spectrum has no law for kernels=[psi]: use ck or ntk.")
    centres = {
        (kernel, way): theory.two_layer(kernel, width).approximation(way).to(setup.compute.device)
        for kernel in laws
        for way in centrings
    }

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
        questions = [Question(kernel, quantity, centring=way) for quantity in _PREDICTED]
        for question, found in findings.predict(theory, questions, [width]).items():
            findings.expect(kernel, question.quantity, found[width], width=width, **own)
        for trial, each in enumerate(values):
            measured = {
                "ks_distance": ks_distance(each, pair.predicted, resolution),
                "ks_distance_limit": ks_distance(each, pair.limit, resolution),
                "left_edge": each[0],
                "right_edge": each[-1],
            }
            for quantity, value in measured.items():
                findings.add(kernel, quantity, value, width=width, trial=trial, **own)
        panels.append(_panel(kernel, way, values, pair, resolution))

    first = next(iter(laws.values()))
    grid = np.linspace(*first.predicted.support(), 400)
    predicted = first.predicted.pdf(grid) * (1 if "predicted" in first.holding else math.nan)
    findings.arrays = {"grid": grid, "predicted_pdf": predicted, "limit_pdf": first.limit.pdf(grid)}
    findings.figures["spectrum"] = Figure(panels, columns=max(len(centrings), 2))
    findings.precision = draws.precision
    if not all("predicted" in pair.holding for pair in laws.values()):
        findings.note("Where the centred law does not hold, ks_distance is how far it is off.")
    if width < 10 * n:
        findings.note(f"The spectrum's `limit` needs width ≫ n, and width/n is {width / n:.3g}.")
    return findings


def _laws(setup: Setup, findings: Findings, kernel: str) -> _Laws:
    theory, width, name = setup.theory, setup.width, setup.architecture.name
    try:
        limit = theory.two_layer(kernel, width).centred_law
    except Refusal as refusal:
        raise NotApplicable(
            f"study=spectrum has no law for model={name}, since {refusal}: use model=two_layer, "
            "or study=kernels."
        ) from None
    setup.architecture.require_fresh_draws(setup.task, width, "spectrum")
    predicted = theory.answer(Question(kernel, "gaussian_centred_law"), width)
    if not isinstance(predicted, Answer):
        raise NotApplicable(f"study=spectrum has no law here, since {predicted}.")
    question = Question(kernel, "centred_law")
    found = findings.ask(theory, [question, question.of_limit], [width])
    return _Laws(predicted.value, limit, {asked.column for asked in found if found[asked]})


def _panel(kernel: str, way: str, spectra: np.ndarray, laws: _Laws, resolution: float) -> Panel:
    both: dict[Role, Law] = {"predicted": laws.predicted, "limit": laws.limit}
    title = f"{describe({'kernel': kernel})} − {_CENTRES[way]}"
    panel = spectrum_panel(title, "eigenvalue × √(width/n)", spectra, both, resolution)
    items = [
        item for item in panel.items if not isinstance(item, Curve) or item.role in laws.holding
    ]
    panel = replace(panel, items=items)
    # The draw of ‖a‖² shifts the NTK's whole spectrum, which would pass for outliers.
    return (
        _marked(panel, spectra, laws) if kernel == "ck" and "predicted" in laws.holding else panel
    )


def _marked(panel: Panel, spectra: np.ndarray, laws: _Laws) -> Panel:
    ends = [end for law in (laws.predicted, laws.limit) for end in law.extremes()]
    left, right = min(ends), max(ends)
    slack = 0.02 * (right - left)  # an edge itself fluctuates
    outliers = spectra[(spectra < left - slack) | (spectra > right + slack)]
    if not 0 < len(outliers) <= 10 * len(spectra):
        return panel
    return replace(panel, items=[*panel.items, Marks(outliers.tolist(), "measured", "outliers")])
