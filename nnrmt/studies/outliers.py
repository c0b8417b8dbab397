"""The spectrum of M = YYᵀ/n at linear width, and the eigenvalues that leave its bulk."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nnrmt.activations import Activation
from nnrmt.architectures import NotApplicable
from nnrmt.data.sources import Synthetic
from nnrmt.empirical.two_layer import Stream, plan_precision
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.randomness import Entries, Neurons, derive
from nnrmt.numerics.spectra import eigenvalues, rounding_floor
from nnrmt.numerics.tensors import CPU
from nnrmt.studies.charts import Figure, Marks, spectrum_panel
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Prediction, Question
from nnrmt.theory.benigni_peche import TOP, PenningtonWorah, RandomLayer, RandomRows, Thetas
from nnrmt.theory.laws import ks_distance
from nnrmt.theory.limits import Limit
from nnrmt.theory.predictor import Description, Theory


@study(
    Peak(0, rows=0, parameters=3, features=0, other=lambda setup: 6 * setup.width**2),
    labels={"eigenvalue_1": "largest eigenvalue"},
)
def outliers(setup: Setup) -> Findings:
    """Hold the largest eigenvalues of one random layer against Benigni and Péché's spikes.

    Each trial has new weights and new data. No n × n matrix is formed, and X is never whole.
    """
    rows, width = _rows(setup), setup.width
    chain = setup.architecture.paper_network(rows.dim, width, "outliers")
    layer = RandomLayer(chain.hidden[0], rows)
    constants, spikes, law = layer.thetas, layer.spikes, layer.law
    findings = Findings("outliers", ("ks_distance", *(f"eigenvalue_{k + 1}" for k in range(TOP))))
    if layer.mean:
        findings.note(
            f"The theory needs a centred activation, so its mean here, {layer.mean:.4g}, is "
            "subtracted from Y. Otherwise the top eigenvalue would be about width·mean²."
        )
    with findings.measuring():
        unit = replace(rows.entries, variance=1.0)
        spectra, error = _measure(setup, layer.activation, unit, rows.n, rows.dim, findings)

    none = torch.empty(0, rows.dim, dtype=torch.float64, device=CPU)  # the question has their law
    theory = Theory(Description(lambda _: Limit.of_chain(chain, none)), none, none)
    question = Question("ck", "top_eigenvalues", rows=rows)
    found = findings.ask(theory, [question, question.of_limit], [width])
    equivalents = found[question].get(width, np.full((setup.trials, min(TOP, width)), math.nan))
    spreads = equivalents.std(0, ddof=1) if len(equivalents) > 1 else [math.nan] * TOP
    limits, edge = found[question.of_limit][width], law.support()[1]

    resolution = max(error, rounding_floor(spectra.max(), width))
    for trial, values in enumerate(spectra):
        where: dict[str, Any] = {"width": width, "trial": trial}
        findings.add("ck", "ks_distance", ks_distance(values, law, resolution), **where)
        for k, predicted in enumerate(equivalents.mean(0)):
            prediction = Prediction(predicted, spreads[k], limits[k])
            findings.add("ck", f"eigenvalue_{k + 1}", values[-1 - k], prediction, **where)

    shown = max(sum(limit > edge for limit in limits), 1)
    panel = spectrum_panel("", "eigenvalue of M", spectra, {"limit": law}, resolution)
    marks = [
        Marks(spectra.mean(0)[-shown:].tolist(), "measured", "largest, measured"),
        Marks(
            [each for each in equivalents.mean(0)[:shown] if not math.isnan(each)],
            "predicted",
            "linear equivalent",
        ),
        Marks([limit for limit in limits if limit > edge], "limit", "predicted outlier"),
    ]
    panel = replace(panel, items=[*panel.items, *marks], names={"limit": "Pennington–Worah law"})
    findings.figures["outliers"] = Figure([panel])
    findings.spectra["ck", width] = spectra
    findings.arrays = {
        "thetas": np.array(constants),
        "spikes": np.array(spikes),
        "threshold": np.array(law.threshold),
        "edges": np.array(law.support()),
        "linear_equivalent": equivalents,
    }
    findings.note(*_standing(constants, spikes, law))
    return findings


def _rows(setup: Setup) -> RandomRows:
    setup.require_trials("outliers")
    if "ck" not in setup.compute.kernels:
        raise NotApplicable("study=outliers is about the CK: use kernels=[ck], or study=kernels.")
    source = setup.data.source
    if type(source) is not Synthetic or setup.data.preprocess or not (setup.n and setup.dim):
        raise NotApplicable(
            "study=outliers needs data with independent entries, n, dim and no preprocessing: "
            "use data=gaussian, rademacher, uniform or gaussian_rademacher, or study=kernels."
        )
    seeds = tuple(derive(setup.seed, "equivalent", trial) for trial in range(setup.trials))
    return RandomRows(source.entries, setup.n, setup.dim, seeds, setup.compute.device)


def _measure(
    setup: Setup, sigma: Activation, data: Entries, n: int, dim: int, findings: Findings
) -> tuple[np.ndarray, float]:
    """M is the CK with the roles swapped: W's rows are the inputs, and the samples the neurons."""
    spectra, weights = [], replace(setup.architecture.weights, variance=1.0)
    with progress_bar(setup.trials * n, "outliers", "samples", setup.compute.progress) as bar:
        for trial in range(setup.trials):
            neurons = Neurons(dim, setup.seeds[trial], weights, setup.compute.device)
            w, _ = neurons.draw(0, setup.width)
            stream = Stream(
                sigma, w.double() / math.sqrt(dim), entries=data, backend=setup.compute.backend
            )
            if trial == 0:
                plan = plan_precision(stream, [n], setup.compute.precision, ["ck"])
            (drawn,) = stream.run(plan.precisions, derive(setup.seed, "data", trial), bar.update)
            spectra.append(eigenvalues(drawn.ck))
    findings.precision = str(plan)
    return np.stack(spectra), plan.errors["ck", n]


def _standing(constants: Thetas, spikes: list[float], law: PenningtonWorah) -> list[str]:
    theta1, theta2, theta3 = constants
    if not theta3:
        proof = "that no eigenvalue leaves the bulk when θ3 = 0."
    elif not theta2:
        proof = "the limit of eigenvalue_1 when θ2 = 0, and only propose those of the others."
    else:
        proof = "no outlier's position when θ2 ≠ 0: each `limit` here is only proposed."
    return [
        f"θ1 = {theta1:.4g}, θ2 = {theta2:.4g} and θ3 = {theta3:.4g}. The spikes of the weights "
        f"and the data are {spikes[0]:.4g} and {spikes[1]:.4g}; one above {law.threshold:.4g} "
        f"leaves the bulk, which ends at {law.support()[1]:.4g}.",
        "`predicted` is the mean over draws of the linear equivalent. For analytic activations, "
        "Benigni and Péché prove the bulk's law and that the top eigenvalues agree. "
        f"They prove {proof}",
    ]
