"""The raw spectra of any model's kernels, beside whatever theory there is for that model."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from nnrmt.empirical.measures import measures, ranked
from nnrmt.numerics.checks import whole
from nnrmt.numerics.spectra import eigenpairs, rounding_floor
from nnrmt.numerics.tensors import as_float64
from nnrmt.studies.charts import ROLES, Curve, Figure, Panel, spectrum_panel, trend_panel
from nnrmt.studies.findings import Findings, describe, rounding_notes
from nnrmt.studies.matrix_free import measure_spectra
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Question, Refusal
from nnrmt.theory.laws import ks_distance

_OF_THE_SPECTRUM = ("lambda_min", "lambda_max", "effective_rank")
_RESOLVED_SHARE = 0.05  # of the labels; a smaller gap from the prediction is worth no note


@study(
    Peak(15, per_layer=9, features=5),
    streamed=Peak(36),
    can_be_matrix_free=True,
    labels={"lambda_max": "largest eigenvalue", "label_share": "labels' share up to the rank"},
)
def kernels(setup: Setup, *, ranks: int) -> Findings:
    """Sum up each kernel of a model at one width: its spectrum, and its alignment with the labels.

    The top `ranks` eigenvalues are listed, each with the labels' share in the eigenvectors so far.
    `limit` is the expected kernel's own value. A dense network's earlier layers are ck_1, ck_2, …
    """
    ranks = whole("study.ranks", ranks)
    headline = ("ks_distance", *_OF_THE_SPECTRUM, "alignment")
    findings = Findings("kernels", headline, has_width=setup.architecture.has_width)
    if setup.is_matrix_free:
        measure_spectra(setup, findings, ranks)
        return findings
    task, theory, width = setup.task, setup.theory, setup.width
    labels = [task.labels(setup.seed, trial)[0] for trial in range(max(setup.trials, 1))]
    ranks = min(ranks, len(task.x))
    names = [*_inner_layers(setup), *setup.compute.kernels]
    limits = {name: _expect(setup, findings, name, labels, ranks) for name in names}
    if not setup.trials:
        table = findings.table()
        decays = [_decay_panel(table, name, None, values, 0.0) for name, values in limits.items()]
        findings.figures["kernels"] = _figure(table, decays)
        return findings

    spectra, found, by_rank = defaultdict(list), [], []
    with findings.measuring():
        draws = setup.architecture.draws(
            task, [width], setup.seeds, hidden=True, margin=theory.margin
        )
        for draw in draws:
            for name, matrix in draw.square.items():
                y, pairs = labels[draw.trial], eigenpairs(as_float64(matrix))
                spectra[name].append(values := pairs[0].cpu().numpy())
                found.append((name, draw.trial, measures(matrix, values, y)))
                by_rank.append((name, draw.trial, ranked(pairs, y, ranks)))
                del pairs
    shown = width if findings.has_width else None
    findings.spectra = {(name, shown): np.stack(trials) for name, trials in spectra.items()}
    limits |= {
        name: _expect(setup, findings, name, labels, ranks)
        for name in spectra
        if name not in limits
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
    for name, trial, columns in by_rank:
        _add_ranks(findings, name, columns, resolutions[name], width=width, trial=trial)

    table, decays, histograms = findings.table(), [], []
    for (name, _), values in findings.spectra.items():
        decays.append(_decay_panel(table, name, values, limits[name], resolutions[name]))
        if name in laws:
            title, law = describe({"kernel": name}), laws[name]
            histograms.append(
                spectrum_panel(title, "eigenvalue", values, {"predicted": law}, resolutions[name])
            )
    findings.figures["kernels"] = _figure(table, histograms + decays)
    findings.precision = draws.precision
    findings.note(*rounding_notes(draws, findings.spectra))
    return findings


def _add_ranks(
    findings: Findings, name: str, columns: dict[str, np.ndarray], resolution: float, **where: Any
) -> None:
    """A row for each rank, but none for a share in eigenvectors that only rounding decides."""
    pairs = zip(columns["eigenvalue"], columns["label_share"], strict=True)
    for rank, (value, share) in enumerate(pairs, start=1):
        findings.add(name, "eigenvalue", value, resolution=resolution, rank=rank, **where)
        if value > resolution and not math.isnan(share):
            findings.add(name, "label_share", share, resolution=_RESOLVED_SHARE, rank=rank, **where)


def _inner_layers(setup: Setup) -> list[str]:
    """The names of the earlier layers' CKs, if the theory knows of any."""
    try:
        depth = len(setup.theory.chain(setup.width).hidden) if "ck" in setup.compute.kernels else 1
    except Refusal:
        return []
    return [f"ck_{layer}" for layer in range(1, depth)]


def _expect(
    setup: Setup, findings: Findings, name: str, labels: list[Tensor], ranks: int
) -> np.ndarray | None:
    """Add what the theory says of a kernel, and return the spectrum of its limit."""
    theory, width, each = setup.theory, setup.width, range(1, ranks + 1)
    questions = [Question(name, quantity) for quantity in _OF_THE_SPECTRUM]
    questions += [Question(name, "eigenvalue", rank=rank) for rank in each]
    for trial, y in enumerate(labels):
        asked = [*questions, Question(name, "alignment", labels=y)]
        asked += [Question(name, "label_share", labels=y, rank=rank) for rank in each]
        for question, found in findings.predict(theory, asked, [width]).items():
            where = {"width": width, "trial": trial, "rank": question.rank}
            where = {key: value for key, value in where.items() if value is not None}
            findings.expect(name, question.quantity, found[width], **where)
    try:
        return theory.of_expected(width, lambda each: each.spectrum(name, width))
    except Refusal:
        return None


def _figure(table: pd.DataFrame, panels: list[Panel]) -> Figure:
    panels = [*panels, trend_panel(table, "label_share", "rank", log_y=False)]
    return Figure(panels, columns=2 if len(panels) == 4 else 3)


def _decay_panel(
    table: pd.DataFrame,
    name: str,
    spectra: np.ndarray | None,
    limit: np.ndarray | None,
    resolution: float,
) -> Panel:
    """Each eigenvalue against its rank, which shows the outliers and the bulk together."""
    panel = Panel(describe({"kernel": name}), "rank", "eigenvalue", [], log_x=True, log_y=True)
    measured = None if spectra is None else spectra.mean(0)
    rows = table[(table.kernel == name) & (table.quantity == "eigenvalue")]
    predicted = rows.groupby("rank").predicted.mean().to_numpy()[::-1]
    for role, values in zip(ROLES, (measured, predicted, limit), strict=True):
        if values is not None and not np.isnan(values).all():
            floor = max(resolution, rounding_floor(np.nanmax(values), len(values)))
            ranks = np.arange(len(values), 0, -1)
            panel.items.append(Curve(ranks, np.where(values > floor, values, math.nan), role))
    return replace(panel, names={"limit": "infinite width"})
