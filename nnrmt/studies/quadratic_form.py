"""Quadratic forms of one neuron's row y = σ(Xw), against Wang and Zhu's Corollary 3.5."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nnrmt.architectures import NotApplicable
from nnrmt.numerics.checks import one_of, positive, several
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.randomness import Neurons, gaussian
from nnrmt.studies.charts import Figure, trend_panel
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Prediction
from nnrmt.theory.wang_zhu import TailBound

MATRICES = ("identity", "projection", "resolvent")
_BLOCK = 2048
_COPIES = 24  # of the sampled forms, for all the matrices and sizes


@study(Peak(10, parameters=0, features=0, other=lambda setup: _COPIES * setup.trials * setup.width))
def quadratic_form(setup: Setup, *, matrices: Sequence[str], shift: float) -> Findings:
    """Sample yᵀAy over `width` neurons, beside its mean and the scale of its tails.

    It uses the first n/8, n/4, n/2 and n rows (the column `size`).
    A is the identity, the projection on a random half of the space, or (Φ + shift·I)⁻¹.
    """
    names = several("study.matrices", matrices, partial(one_of, names=MATRICES))
    shift = positive("study.shift", shift)
    setup.architecture.paper_network(1, setup.width, "quadratic_form")
    setup.require_trials("quadratic_form")
    theory, activation = setup.theory, setup.architecture.activation
    if "ck" not in setup.compute.kernels or setup.width < 2:
        raise NotApplicable(
            "study=quadratic_form samples the CK's neurons: use kernels=[ck] and a width above 1."
        )
    phi, x = theory.mean("ck", setup.width), theory.x * theory.two_layer("ck", setup.width).stretch
    sizes = sorted({max(len(phi) // part, 1) for part in (8, 4, 2, 1)})
    forms = {
        (name, size): _matrix(name, phi[:size, :size], shift, setup.seed)
        for name, size in itertools.product(names, sizes)
    }
    findings = Findings("quadratic_form", ("mean", "spread", "constant"))
    with findings.measuring():
        samples = _sample(setup, list(forms.values()))

    for ((name, size), matrix), trials in zip(forms.items(), samples, strict=True):
        trace = float((matrix * phi[:size, :size]).sum())
        bound = TailBound.of(activation, x[:size], matrix)
        scale = bound.scale if math.isfinite(bound.scale) else math.nan
        for trial, values in enumerate(trials):
            add = partial(
                findings.add, "ck", width=setup.width, trial=trial, matrix=name, size=size
            )
            add("mean", values.mean(), Prediction(trace))
            add("spread", values.std(ddof=1), Prediction(limit=scale))
            add("constant", bound.smallest_constant(values - trace))
        findings.arrays[f"{name}/{size}"] = trials

    table = findings.table()
    panels = [trend_panel(table, quantity, "size", ["matrix"]) for quantity in findings.headline]
    mean, spread, constant = (replace(panel, x_label="n") for panel in panels)
    findings.figures["quadratic_form"] = Figure([
        replace(mean, y_label="mean of yᵀAy", names={"predicted": "Tr AΦ"}),
        replace(spread, y_label="standard deviation", names={"limit": "scale of the bound"}),
        replace(constant, y_label="smallest constant C", log_y=False),
    ])  # fmt: skip
    if math.isinf(activation.lipschitz):
        findings.note(f"{activation.name} is not Lipschitz, so the bound does not apply to it.")
    return findings


def _matrix(name: str, phi: Tensor, shift: float, seed: int) -> Tensor:
    size = len(phi)
    if name == "projection":
        basis = torch.linalg.qr(gaussian((size, (size + 1) // 2), seed, "projection", size)).Q
        return basis @ basis.T
    identity = torch.eye(size, dtype=torch.float64, device=phi.device)
    return identity if name == "identity" else torch.linalg.inv(phi + shift * identity)


def _sample(setup: Setup, matrices: list[Tensor]) -> np.ndarray:
    """yᵀAy in float64, of shape (matrices, trials, width)."""
    layer, device = setup.architecture, setup.compute.device
    x, matrices = setup.task.x.to(device), [matrix.to(device) for matrix in matrices]
    samples = x.new_empty(len(matrices), setup.trials, setup.width)
    with progress_bar(
        setup.trials * setup.width, "forms", "neurons", setup.compute.progress
    ) as bar:
        for trial, start in itertools.product(range(setup.trials), range(0, setup.width, _BLOCK)):
            neurons = Neurons(x.shape[1], setup.seeds[trial], layer.weights, device)
            stop = min(start + _BLOCK, setup.width)
            y = layer.activation(neurons.draw(start, stop)[0].double() @ x.T)
            for index, matrix in enumerate(matrices):
                part = y[:, : len(matrix)]
                samples[index, trial, start:stop] = ((part @ matrix) * part).sum(1)
            bar.update(stop - start)
    return samples.cpu().numpy()
