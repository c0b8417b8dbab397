"""The raw spectra of any model's kernels, beside whatever theory there is for that model."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from nnrmt.empirical.measures import measures
from nnrmt.empirical.stream import Kernels
from nnrmt.models import MLP
from nnrmt.numerics.spectra import eigenvalues
from nnrmt.studies.charts import Curve, Figure, Panel, describe, spectrum_panel
from nnrmt.studies.models import Mlp, TwoLayer
from nnrmt.studies.report import Report
from nnrmt.studies.rounding import rounding_notes
from nnrmt.studies.setup import Setup
from nnrmt.theory.assumptions import activation_objections, is_normalised
from nnrmt.theory.depth import deep_ck_laws
from nnrmt.theory.extremes import largest_of_ck
from nnrmt.theory.laws import DeformedMarchenkoPastur, Law, ks_distance
from nnrmt.theory.linear_width import thetas

Numbers = dict[str, float]  # by quantity


@dataclass
class _Theory:
    """By kernel. `limit` holds the numbers of each trial, whose labels may differ."""

    laws: dict[str, Law] = field(default_factory=dict)
    spectra: dict[str, np.ndarray] = field(default_factory=dict)
    predicted: dict[str, Numbers] = field(default_factory=dict)
    limit: dict[str, list[Numbers]] = field(default_factory=dict)
    dilution: dict[str, float] = field(default_factory=dict)  # ‖EK‖_F/‖K‖_F


def kernels(setup: Setup) -> Report:
    """`limit` is the expected kernel's own value. An MLP's earlier layers are ck_1, ck_2, …"""
    report = Report(
        "kernels", ("ks_distance", "lambda_min", "lambda_max", "effective_rank", "alignment")
    )
    labels = [setup.task.labels(setup.seed, trial)[0] for trial in range(setup.trials)]
    theory, n = _theory(setup, labels, report), len(setup.task.x)
    width = setup.width if setup.model.takes_width else None

    spectra, found = defaultdict(list), []
    with report.measuring():
        margin = setup.theory.margin if isinstance(setup.model, TwoLayer) else None
        draws = setup.model.draws(setup, [setup.width], margin=margin)
        for trial, drawn in draws.kernels:
            for name, matrix in _matrices(setup, drawn, trial).items():
                spectra[name].append(eigenvalues(matrix))
                found.append((name, trial, measures(matrix, spectra[name][-1], labels[trial])))
    report.spectra = {(name, width): np.stack(trials) for name, trials in spectra.items()}
    resolutions = {
        name: draws.resolution(name, setup.width, values.max(), n)
        for (name, _), values in report.spectra.items()
    }

    for name, trial, numbers in found:
        limit = theory.limit[name][trial] if name in theory.limit else {}
        predicted = dict(theory.predicted.get(name, {}))
        if name in theory.dilution:
            predicted["alignment"] = limit["alignment"] * theory.dilution[name]
        if name in theory.laws:
            distance = ks_distance(spectra[name][trial], theory.laws[name], resolutions[name])
            numbers = {"ks_distance": distance, **numbers}
        for quantity, value in numbers.items():
            beside = (each.get(quantity, math.nan) for each in (predicted, limit))
            report.add(name, quantity, value, *beside, width=width, trial=trial)

    decays, histograms = [], []
    for (name, _), values in report.spectra.items():
        title, resolution = describe({"kernel": name}), resolutions[name]
        decays.append(_decay_panel(title, values, theory.spectra.get(name), resolution))
        if law := theory.laws.get(name):
            histograms.append(
                spectrum_panel(title, "eigenvalue", values, {"predicted": law}, resolution)
            )
    report.figures["kernels"] = Figure(histograms + decays)
    report.precision = draws.precision
    report.note(*rounding_notes(draws, report.spectra))
    return report


def _matrices(setup: Setup, drawn: Kernels, trial: int) -> dict[str, Tensor]:
    earlier = {}
    if isinstance(setup.model, Mlp) and "ck" in setup.kernels:
        net = setup.model.build(setup, setup.width, setup.weight_seed(trial))
        assert isinstance(net, MLP)
        x = setup.model.inputs(setup, net, setup.task.x)
        earlier = {f"ck_{k}": net.ck(x, layer=k).double() for k in range(1, setup.model.depth)}
    return earlier | {name: getattr(drawn, name) for name in setup.kernels}


def _theory(setup: Setup, labels: list[Tensor], report: Report) -> _Theory:
    theory, model = _Theory(), setup.model
    if not model.is_dense or model.fixed_by:
        trained = " with trained weights" if model.is_dense else ""
        report.note(
            f"There is no theory for model={model.name}{trained}, so only measurements stand."
        )
        return theory
    expected = model.references(setup)(setup.width).kernels
    for name in setup.kernels:
        matrix = getattr(expected, name)
        theory.spectra[name] = eigenvalues(matrix)
        theory.limit[name] = [measures(matrix, theory.spectra[name], y) for y in labels]
    if isinstance(model, TwoLayer):
        _add_two_layer(theory, setup)
        report.note(*model.weight_notes(setup))
    elif isinstance(model, Mlp):
        report.note(*model.notes(setup, [setup.width]))
        if "ck" in setup.kernels:
            _add_depth(theory, setup, model.depth, report)
    return theory


def _add_two_layer(theory: _Theory, setup: Setup) -> None:
    """The draw of the neurons adds (Tr Φ)²/width to ‖K‖_F², and nothing to Tr K."""
    population, width = setup.theory.population, setup.width
    for name, spectrum in theory.spectra.items():
        squares = float(spectrum @ spectrum)
        noisy = squares + (name != "psi") * population.sum() ** 2 / width
        theory.dilution[name] = math.sqrt(squares / noisy)
        theory.predicted[name] = {
            "lambda_min": setup.theory.smallest(name, [width])[width],
            "effective_rank": spectrum.sum() ** 2 / noisy,
        }
    if "ck" in setup.kernels:
        theory.laws["ck"] = DeformedMarchenkoPastur(population, len(population) / width)
        theory.predicted["ck"]["lambda_max"] = largest_of_ck(population, width)


def _add_depth(theory: _Theory, setup: Setup, depth: int, report: Report) -> None:
    """The laws give the bulk alone: a quadratic part of σ adds outliers above it."""
    objections = setup.theory.geometry.objections()
    if not is_normalised(setup.activation):
        objections += activation_objections(setup.activation)
    if objections:
        report.note(f"The CK's law at depth does not apply: {', and '.join(objections)}.")
        return
    laws = deep_ck_laws(setup.activation, setup.task.x, [setup.width] * depth)
    theory.laws = dict(zip([*(f"ck_{k}" for k in range(1, depth)), "ck"], laws, strict=True))
    has_outliers = thetas(setup.activation).theta3 > 0
    for name, law in theory.laws.items():
        theory.predicted[name] = {
            "lambda_min": law.extremes()[0],
            "lambda_max": math.nan if has_outliers else law.support()[1],
            "effective_rank": len(setup.task.x) * law.moment(1) ** 2 / law.moment(2),
        }


def _decay_panel(
    title: str, spectra: np.ndarray, expected: np.ndarray | None, resolution: float
) -> Panel:
    """Each eigenvalue against its rank, which shows the outliers and the bulk together."""
    ranks = np.arange(spectra.shape[1], 0, -1)
    measured = spectra.mean(0)
    curves = [Curve(ranks, np.where(measured > resolution, measured, np.nan), "measured")]
    if expected is not None:
        curves.append(Curve(ranks, np.where(expected > resolution, expected, np.nan), "limit"))
    panel = Panel(title, "rank", "eigenvalue", list(curves), log_x=True, log_y=True)
    return replace(panel, names={"limit": "infinite width"})
