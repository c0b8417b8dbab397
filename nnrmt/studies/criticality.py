"""The phase diagram of a deep dense network: where real ones turn chaotic, beside the theory."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from nnrmt.activations import calculus_of
from nnrmt.architectures import NotApplicable
from nnrmt.models import MLP
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import non_negative, several, whole
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.randomness import Entries, gaussian
from nnrmt.studies.charts import Curve, Figure, trend_panel
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Answer, Prediction, Question, Refusal
from nnrmt.theory.criticality import WideLayer

_EDGE = "critical_weight_std"
_POINTS_OF_THE_CURVE = 13
_MOST_DOUBLINGS = 12


@study(
    Peak(0, parameters=0, features=0),
    labels={_EDGE: "weight std"},
    limits={"hidden_layers": 1e4},
)
def criticality(setup: Setup, *, bias_stds: Sequence[float], hidden_layers: int) -> Findings:
    """Find the weight scale at which a deep network turns chaotic, for each scale of its biases.

    That is where a small change of the input neither grows nor shrinks over the last two thirds of
    an `MLP`'s layers. `limit` is where χ = 1.
    """
    biases = sorted(several("study.bias_stds", bias_stds, non_negative))
    depth, width = whole("study.hidden_layers", hidden_layers, least=3), setup.width
    architecture, device = setup.architecture, setup.compute.device
    if not architecture.is_streamed or architecture.weights != Entries():
        raise NotApplicable(
            "study=criticality draws deep Gaussian networks of its own: leave model and weights "
            "out, and set study.hidden_layers. For your own model, use study=layers."
        )
    require_memory(16 * depth * width**2, f"{depth} layers of width={width}", device)

    def edge(bias_std: float) -> float:
        return WideLayer(architecture.activation, bias_std**2).critical_weight_std()

    findings, limits = Findings("criticality", (_EDGE,)), {bias: edge(bias) for bias in biases}
    for bias, limit in limits.items():
        findings.expect("ck", _EDGE, Prediction(limit=limit), width=width, bias_std=bias)
        refusal = Refusal("χ jumps over 1 as the signal starts to explode")
        answer = refusal if math.isnan(limit) else Answer(limit, "Schoenholz et al. (2017)")
        findings.record(Question("ck", _EDGE, "limit"), width, answer)

    x, total = setup.task.x.to(device), setup.trials * len(biases)
    with findings.measuring(), progress_bar(total, "edge", "points", setup.compute.progress) as bar:
        for trial, seed in enumerate(setup.seeds):
            widths, sigma = [width] * depth, architecture.activation
            network = MLP(x.shape[1], widths, sigma, seed, bias_std=1, device=device).double()
            change = gaussian((len(x), x.shape[1]), seed, "change").to(device)
            for bias in biases:
                found = _measured_edge(network, x, change, bias)
                findings.add("ck", _EDGE, found, width=width, trial=trial, bias_std=bias)
                bar.update()

    panel = trend_panel(findings.plotted(), _EDGE, "bias_std", log_x=False, log_y=False)
    grid = np.unique([*biases, *biases[-1] * np.linspace(0, 1, _POINTS_OF_THE_CURVE) ** 2])
    curve = Curve(grid, np.array([limits.get(bias) or edge(bias) for bias in grid]), "limit")
    items = [item for item in panel.items if getattr(item, "role", "") == "measured"]
    panel = replace(panel, items=[*items, curve], title="chaos above the edge, and order below it")
    findings.figures["criticality"] = Figure(
        [replace(panel, x_label="bias std", names={"limit": "χ = 1, at infinite width"})]
    )
    return findings


@torch.no_grad()
def _measured_edge(network: MLP, x: Tensor, change: Tensor, bias_std: float) -> float:
    """The weight scale at which `change` keeps its size, or NaN if none is found."""
    sigma, depth = calculus_of(network.activation), len(network.W)

    def growth(weight_std: float) -> float:
        """The logarithm of the factor by which a layer stretches the change, within ±1."""
        h, tangent, total = x, change, 0.0
        for layer, (w, b) in enumerate(zip(network.W, network.b, strict=False)):
            scale = weight_std / math.sqrt(w.shape[1] if layer else 1)
            z, dz = (scale * torch.cat([h, tangent]) @ w.T).chunk(2)
            h, tangent = sigma.value_and_slope(z + bias_std * b, dz)
            size = float(tangent.norm())
            if not 0 < size < math.inf:
                return -1.0 if size == 0 else 1.0
            tangent, total = tangent / size, total + math.log(size) * (layer >= depth // 3)
        return float(np.clip(total / (depth - depth // 3), -1, 1))

    near = 1.0
    is_chaotic = growth(near) > 0
    for _ in range(_MOST_DOUBLINGS):
        far = near / 2 if is_chaotic else 2 * near
        if (growth(far) > 0) != is_chaotic:
            return brentq(growth, near, far, rtol=1e-3)
        near = far
    return math.nan
