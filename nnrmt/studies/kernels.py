"""The raw spectra of any model's kernels, beside whatever theory there is for that model."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
from torch import Tensor

from nnrmt.empirical.measures import measures
from nnrmt.numerics.spectra import eigenvalues, rounding_floor
from nnrmt.studies.charts import ROLES, Curve, Figure, Panel, spectrum_panel
from nnrmt.studies.findings import Findings, describe, rounding_notes
from nnrmt.studies.matrix_free import measure_spectra
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Question, Refusal
from nnrmt.theory.laws import ks_distance

_OF_THE_SPECTRUM = ("lambda_min", "lambda_max", "effective_rank")


@study(
    Peak(8, per_layer=5),
    streamed=Peak(25),
    can_be_matrix_free=True,
    labels={"lambda_max": "largest eigenvalue"},
)
def kernels(setup: Setup) -> Findings:
    """Sum up each kernel of a model at one width: its spectrum, and its alignment with the labels.

    `limit` is the expected kernel's own value. An MLP's earlier layers are ck_1, ck_2, …
    """
    headline = ("ks_distance", *_OF_THE_SPECTRUM, "alignment")
    findings = Findings("kernels", headline, has_width=setup.architecture.has_width)
    if setup.is_matrix_free:
        measure_spectra(setup, findings)
        return findings
    task, theory, width = setup.task, setup.theory, setup.width
    labels = [task.labels(setup.seed, trial)[0] for trial in range(max(setup.trials, 1))]
    limits = {name: _expect(setup, findings, name, labels) for name in setup.compute.kernels}
    if not setup.trials:
        findings.figures["kernels"] = Figure(
            [_decay_panel(name, None, values, 0.0) for name, values in limits.items()]
        )
        return findings

    spectra, found = defaultdict(list), []
    with findings.measuring():
        draws = setup.architecture.draws(
            task, [width], setup.seeds, hidden=True, margin=theory.margin
        )
        for draw in draws:
            for name, matrix in draw.square.items():
                spectra[name].append(values := eigenvalues(matrix))
                found.append((name, draw.trial, measures(matrix, values, labels[draw.trial])))
    shown = width if findings.has_width else None
    findings.spectra = {(name, shown): np.stack(trials) for name, trials in spectra.items()}
    limits |= {
        name: _expect(setup, findings, name, labels) for name in spectra if name not in limits
    }
    asked = findings.ask(theory, [Question(name, "law") for name in spectra], [width])
    laws = {question.kernel: law[width] for question, law in asked.items() if law}
    resolutions = {
        name: draws.resolution(name, width, values.max(), len(task.x))
        for (name, _), values in findings.spectra.items()
    }
    for name, trial, numbers in found:
        if name in laws:
            distance = ks_distance(spectra[name][trial], laws[name], resolutions[name])
            findings.add(name, "ks_distance", distance, width=width, trial=trial)
        for quantity, value in numbers.items():
            resolution = resolutions[name] * (quantity == "lambda_min")
            findings.add(name, quantity, value, resolution=resolution, width=width, trial=trial)

    decays, histograms = [], []
    for (name, _), values in findings.spectra.items():
        decays.append(_decay_panel(name, values, limits[name], resolutions[name]))
        if name in laws:
            title, law = describe({"kernel": name}), laws[name]
            histograms.append(
                spectrum_panel(title, "eigenvalue", values, {"predicted": law}, resolutions[name])
            )
    panels = histograms + decays
    findings.figures["kernels"] = Figure(panels, columns=2 if len(panels) == 4 else 3)
    findings.precision = draws.precision
    findings.note(*rounding_notes(draws, findings.spectra))
    return findings


def _expect(setup: Setup, findings: Findings, name: str, labels: list[Tensor]) -> np.ndarray | None:
    """Add what the theory says of a kernel, and return the spectrum of its limit."""
    theory, width = setup.theory, setup.width
    questions = [Question(name, quantity) for quantity in _OF_THE_SPECTRUM]
    for trial, y in enumerate(labels):
        asked = [*questions, Question(name, "alignment", labels=y)]
        for question, found in findings.predict(theory, asked, [width]).items():
            findings.expect(name, question.quantity, found[width], width=width, trial=trial)
    try:
        return theory.spectrum(name, width)
    except Refusal:
        return None


def _decay_panel(
    name: str, spectra: np.ndarray | None, limit: np.ndarray | None, resolution: float
) -> Panel:
    """Each eigenvalue against its rank, which shows the outliers and the bulk together."""
    panel = Panel(describe({"kernel": name}), "rank", "eigenvalue", [], log_x=True, log_y=True)
    measured = None if spectra is None else spectra.mean(0)
    for role, values in zip(ROLES, (measured, None, limit), strict=True):
        if values is not None:
            floor = max(resolution, rounding_floor(values[-1], len(values)))
            ranks = np.arange(len(values), 0, -1)
            panel.items.append(Curve(ranks, np.where(values > floor, values, math.nan), role))
    return replace(panel, names={"limit": "infinite width"})
