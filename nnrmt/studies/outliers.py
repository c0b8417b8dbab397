"""The spectrum of M = YYᵀ/n at linear width, and the eigenvalues that leave its bulk: [BP]."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nnrmt.activations import Activation
from nnrmt.architectures import NotApplicable
from nnrmt.data.sources import Synthetic
from nnrmt.empirical.precision import plan_precision
from nnrmt.empirical.stream import Stream
from nnrmt.numerics.entries import Entries, Neurons
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.seeds import derive
from nnrmt.numerics.spectra import eigenvalues, rounding_floor
from nnrmt.studies.charts import Figure, Marks, spectrum_panel
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Refusal
from nnrmt.theory.base import Prediction
from nnrmt.theory.laws import ks_distance
from nnrmt.theory.linear_width import (
    PenningtonWorah,
    Thetas,
    linear_equivalent,
    require_equivalence,
    thetas,
)

_TOP = 3


@study(
    Peak(0, rows=0, parameters=3, features=0, other=lambda setup: 6 * setup.width**2),
    labels={"eigenvalue_1": "largest eigenvalue"},
)
def outliers(setup: Setup) -> Findings:
    """Hold the largest eigenvalues of one random layer against the spikes of the theory.

    Each trial has new weights and new data. No n × n matrix is formed, and X is never whole.
    """
    data, n, dim = _checked(setup)
    width, weights = setup.width, setup.architecture.weights
    kurtoses, scale = (weights.kurtosis, data.kurtosis), math.sqrt(weights.variance * data.variance)
    findings = Findings("outliers", ("ks_distance", *(f"eigenvalue_{k + 1}" for k in range(_TOP))))
    sigma = _centred(setup.architecture.activation, scale, findings)
    constants = thetas(sigma)
    law = PenningtonWorah(constants.theta1, constants.theta2, dim / n, dim / width)
    spikes = [constants.spike(kurtosis, dim / width) for kurtosis in kurtoses]
    limits, edge = law.top_eigenvalues(spikes, _TOP), law.support()[1]

    with findings.measuring():
        spectra, error = _measure(setup, sigma, replace(data, variance=1.0), n, dim, findings)
    equivalents = _equivalents(setup, findings, sigma, n, dim, kurtoses, edge)
    spreads = equivalents.std(0, ddof=1) if len(equivalents) > 1 else [math.nan] * _TOP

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


def _checked(setup: Setup) -> tuple[Entries, int, int]:
    setup.architecture.require_one_layer("outliers")
    setup.require_trials("outliers")
    if "ck" not in setup.compute.kernels:
        raise NotApplicable("study=outliers is about the CK: use kernels=[ck], or study=kernels.")
    source = setup.data.source
    if type(source) is not Synthetic or setup.data.preprocess or not (setup.n and setup.dim):
        raise NotApplicable(
            "study=outliers needs data with independent entries, n, dim and no preprocessing: "
            "use data=gaussian, rademacher, uniform or gaussian_rademacher, or study=kernels."
        )
    return source.entries, setup.n, setup.dim


def _centred(activation: Activation, scale: float, findings: Findings) -> Activation:
    """z ↦ σ(scale·z) less its mean, which takes the variances over from the weights and data."""
    scaled = activation
    if scale != 1:
        scaled = Activation(lambda z: activation(scale * z), normalize=False)
    mean = float(scaled.hermite(0)[0])
    if abs(mean) < 1e-9:
        return scaled
    findings.note(
        f"The theory needs a centred activation, so its mean on these inputs, {mean:.4g}, is "
        "subtracted from Y. Otherwise the top eigenvalue would be about width·mean²."
    )
    return Activation(lambda z: activation(scale * z) - mean, normalize=False)


def _equivalents(
    setup: Setup,
    findings: Findings,
    sigma: Activation,
    n: int,
    dim: int,
    kurtoses: tuple[float, float],
    edge: float,
) -> np.ndarray:
    """The top eigenvalues of a draw of the linear equivalent for each trial, if it holds."""
    sizes, constants, device = (n, dim, setup.width), thetas(sigma), setup.compute.device
    try:
        require_equivalence(sigma, *sizes, kurtoses, edge)
    except Refusal as objection:
        findings.note(f"No prediction of the top eigenvalues, and `limit` is far: {objection}.")
        return np.full((setup.trials, min(_TOP, setup.width)), math.nan)
    seeds = [derive(setup.seed, "equivalent", trial) for trial in range(setup.trials)]
    draws = (linear_equivalent(constants, *sizes, kurtoses, seed, device=device) for seed in seeds)
    return np.stack([eigenvalues(draw)[::-1][:_TOP] for draw in draws])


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
