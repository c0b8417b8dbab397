"""A model layer by layer: what becomes of the signal, and what each layer holds of the labels."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nnrmt.architectures import Network
from nnrmt.empirical.cka import cka
from nnrmt.empirical.features import POOLS, LayerFeatures, Positions
from nnrmt.empirical.shares import ntk_shares
from nnrmt.errors import AccuracyError, InputError, cause_of
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import one_of, several
from nnrmt.numerics.operators import DenseOperator
from nnrmt.numerics.products import gram
from nnrmt.numerics.spectra import eigenvalues, rounding_floor
from nnrmt.numerics.tensors import CPU, as_float64
from nnrmt.ridge import KernelRegression
from nnrmt.studies.charts import Figure, HeatMap, Panel, trend_panel
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory import thresholds
from nnrmt.theory.answers import Answer, NoTheory, Prediction, Question, Refusal, require
from nnrmt.theory.limits.by_layer import LayerLimits
from nnrmt.tracing.blocks import Calls, Layers
from nnrmt.tracing.function import Function, plain_autograd
from nnrmt.tracing.inputs import Inputs

CHEAP = "squared_norm", "cosine", "token_cosine", "effective_rank", "alignment", "cka"
QUANTITIES = *CHEAP, "decay_exponent", "loo_error", "ntk_share"
_OF_KERNELS = {"cosine", "effective_rank", "alignment", "cka", "decay_exponent", "loo_error"}
_REST = "(rest)"  # the layer of the parameters that no other layer has
_LONG_SECONDS = 5, 60  # beyond which the limit's kernels are skipped, at theory=cheap and =full

Numbers = dict[str, dict[str, float]]  # by quantity and layer


class Layout(NamedTuple):
    """For each layer, the axis of its features, their number after pooling, and its parameters."""

    axes: dict[str, int]
    sizes: dict[str, int]
    owners: dict[str, list[str]]
    is_padded: bool


@study(
    Peak(6, per_layer=4),
    labels={
        "squared_norm": "mean square of a feature",
        "cosine": "cosine between samples",
        "token_cosine": "cosine between tokens",
        "loo_error": "linear probe's error",
        "ntk_share": "share of the NTK's trace",
    },
)
def layers(setup: Setup, layers: Layers, pool: str, quantities: str | Sequence[str]) -> Findings:
    """Follow the signal through a model's layers, and see what each holds of the labels.

    `layers` and `pool` are as in `layer_kernels`. `limit` is the value at infinite width.
    """
    headline = "cosine", "token_cosine", "effective_rank", "loo_error"
    findings = Findings("layers", headline, has_width=setup.architecture.has_width)
    findings.precision = str(setup.compute.dtype).removeprefix("torch.")
    wanted, task = _wanted(quantities), setup.task
    wanted -= set() if "ntk" in setup.compute.kernels else {"ntk_share"}
    one_of("study.pool", pool, POOLS)
    if len(task.x) < 4:
        raise InputError("study=layers compares the samples with each other: give n of at least 4.")
    y = task.labels(setup.seed, 0)[0] if wanted & {"alignment", "loo_error"} else None
    y = y if task.is_labelled else None
    if not task.is_labelled:
        findings.note("Without labels there is no alignment and no probe: give data=(x, y).")
    summary = partial(_summary, findings, wanted, y)

    seeds = setup.seeds[: None if setup.architecture.is_random else 1]
    measured, maps = [], []
    with findings.measuring():
        for seed in seeds or [setup.seed]:
            with setup.architecture.build(task, setup.width, seed) as network:
                features, layout = _read(setup, network, layers, pool, "ntk_share" in wanted)
                if not seeds:
                    break
                numbers, kernels = _measure(setup, network, features, wanted)
                if "ntk_share" in wanted:
                    numbers["ntk_share"] = _shares(setup, findings, network, layout.owners, seed)
            error = (30 * torch.finfo(setup.compute.dtype).eps) ** 2
            more, spectra, alike = summary(kernels, layout.sizes, error)
            measured.append((numbers | more, spectra))
            maps += [] if alike is None else [alike]

    limits, kernels = _limits(setup, findings, layout, pool, wanted)
    more, _, alike = summary(kernels, layout.sizes, thresholds.RESOLVED_LIMIT)
    _tabulate(findings, setup.width, [numbers for numbers, _ in measured], limits | more)
    for name in measured[0][1] if measured else ():
        findings.spectra[name, None] = np.stack([spectra[name] for _, spectra in measured])
    findings.arrays |= {"cka": np.mean(maps, 0)} if maps else {}
    findings.arrays |= {} if alike is None else {"cka_limit": alike}
    shown = findings.arrays.get("cka", alike)
    findings.figures["layers"] = _figure(findings.plotted(), list(layout.sizes), shown)
    return findings


def _wanted(quantities: str | Sequence[str]) -> set[str]:
    """The chosen quantities. The squared norm costs nothing, and is always among them."""
    groups = {"all": QUANTITIES, "cheap": CHEAP}
    names = several("study.quantities", quantities, partial(one_of, names=[*groups, *QUANTITIES]))
    return {"squared_norm", *(each for name in names for each in groups.get(name, [name]))}


def _read(
    setup: Setup, network: Network, layers: Layers, pool: str, needs_owners: bool
) -> tuple[LayerFeatures, Layout]:
    """The features of a network's layers, and what a few samples show of them."""
    model, dtype, owners = network.module, setup.compute.dtype, {}
    inputs = Inputs(model, network.x, dtype=dtype)
    named = dict(model.named_parameters()) if needs_owners else {}
    trained = [name for name, p in named.items() if p.requires_grad] or list(named)

    def choose(calls: Calls) -> list[str]:
        names = calls.chosen(layers)
        owners.update(calls.parameters(names))
        return names

    with plain_autograd(inputs.device):
        options = pool, True, network.batch_statistics, setup.compute.memory
        function = Function(model, trained, dtype)
        features = LayerFeatures(function, inputs, choose, *options, False, needs_positions=True)
    names = [name or "output" for name in features.layers]
    owners = dict(zip(names, owners.values(), strict=True))
    if rest := sorted(set(trained).difference(*owners.values())):
        owners[_REST] = rest
    axes = dict(zip(features.layers, features.axes or (), strict=True))
    sizes = dict(zip(names, features.sizes, strict=True))
    return features, Layout(axes, sizes, owners, features.is_padded)


def _measure(
    setup: Setup, network: Network, features: LayerFeatures, wanted: Collection[str]
) -> tuple[Numbers, dict[str, Tensor]]:
    """The numbers of the layers' positions, and their pooled kernels, from one pass."""
    x, names = Inputs(network.module, network.x).x, [name or "output" for name in features.layers]
    size = 8 * len(x) * (3 * len(names) * len(x) + sum(features.sizes) + max(features.sizes))
    remedy = "choose a smaller n, fewer layers, or pool=mean"
    require_memory(size, f"study=layers at n={len(x)} and {len(names)} layers", x.device, remedy)
    seen: dict[tuple[str, str], list[Tensor]] = defaultdict(list)

    def visit(layers: list[Positions]) -> None:
        for name, h in zip(names, layers, strict=True):
            squares, cosines = h.signal()
            seen["squared_norm", name].append(squares)
            if "token_cosine" in wanted and h.values.shape[1] > 1:
                seen["token_cosine", name].append(cosines)

    with plain_autograd(x.device):
        pooled = features(x, setup.compute.progress, visit=visit)
    numbers: Numbers = defaultdict(dict)
    for (quantity, name), values in seen.items():
        numbers[quantity][name] = float(torch.cat(values).nanmean())
    kernels = (gram(as_float64(h)).div_(h.shape[1]).to(CPU) for h in pooled)
    return numbers, dict(zip(names, map(Inputs.finite, kernels), strict=True))


def _shares(
    setup: Setup, findings: Findings, network: Network, owners: dict[str, list[str]], seed: int
) -> dict[str, float]:
    compute, x = setup.compute, Inputs(network.module, network.x).x
    how: dict[str, Any] = {"memory": compute.memory, "progress": compute.progress}
    how |= {"dtype": compute.dtype, "backend": compute.backend, **network.ntk_options}
    try:
        shares = ntk_shares(network.module, x, owners, seed=seed, **how)
    except InputError as error:
        findings.note(f"ntk_share is empty. {error}")
        return {}
    if shares.error and seed == setup.seeds[0]:
        findings.note(
            f"ntk_share is estimated from {shares.samples} samples, with a random mixture of the "
            f"outputs if they are many. Its standard error is at most {shares.error:.1g}."
        )
    return {name: share for name, share in shares.values.items() if share or name != _REST}


def _summary(
    findings: Findings,
    wanted: Collection[str],
    y: Tensor | None,
    kernels: Mapping[str, Tensor],
    sizes: Mapping[str, int],
    error: float,
) -> tuple[Numbers, dict[str, np.ndarray], np.ndarray | None]:
    """The numbers and the centred spectrum of each layer's kernel, and the CKA between them.

    `error` is the share of a kernel's diagonal below which its eigenvalues are rounding.
    """
    numbers: Numbers = defaultdict(dict)
    spectra, resolved = {}, {}
    for name, given in kernels.items():
        n, scale = len(given), float(given.diagonal().mean())
        kernel = given.to(CPU) / (scale or 1)
        centred = kernel - kernel.mean(0) - kernel.mean(1, keepdim=True) + kernel.mean()
        floor = max(error, rounding_floor(n, n))
        is_resolved = float(centred.diagonal().mean()) > 10 * floor
        resolved[name] = kernel * is_resolved
        if not is_resolved:
            findings.note(
                "Where a layer's samples are equal to within rounding, what rests on their "
                "differences is empty: the centred numbers, the decay, the probe and the CKA."
            )
        found = {"cosine": _mean_cosine(kernel)} if "cosine" in wanted else {}
        for prefix, matrix in ("", kernel), ("centred_", centred * is_resolved):
            if "effective_rank" in wanted:
                found[f"{prefix}effective_rank"] = DenseOperator(matrix).effective_rank()
            if "alignment" in wanted and y is not None:
                found[f"{prefix}alignment"] = DenseOperator(matrix).alignment(y, bool(prefix))
        if "decay_exponent" in wanted:
            values = eigenvalues(centred)
            spectra[name], top = scale * values, values[::-1][: min(n - 1, sizes[name]) // 2]
            found["decay_exponent"] = _decay_exponent(top[top > floor] if is_resolved else top[:0])
        if "loo_error" in wanted and y is not None:
            found["loo_error"] = _probe(kernel, y) if is_resolved else math.nan
            if is_resolved and math.isnan(found["loo_error"]):
                findings.note("A probe is empty where the kernel's rounding would decide it.")
        for quantity, value in found.items():
            numbers[quantity][name] = value
    has_map = "cka" in wanted and kernels
    return numbers, spectra, cka(resolved, unbiased=True).to_numpy() if has_map else None


def _mean_cosine(kernel: Tensor) -> float:
    """The mean over the pairs of different samples, of which neither has only zeros."""
    scales = kernel.diagonal().rsqrt().nan_to_num(0, 0)
    count = int((scales > 0).sum())
    return (float(scales @ kernel @ scales) - count) / (count * (count - 1) or math.nan)


def _decay_exponent(values: np.ndarray) -> float:
    """α in λ_k ∝ k^−α, from the second of these descending values on. Each decade counts alike."""
    if len(values) < 4:
        return math.nan
    ranks = np.arange(2, len(values) + 1)
    return -float(np.polyfit(np.log(ranks), np.log(values[1:]), 1, w=ranks**-0.5)[0])


def _probe(kernel: Tensor, y: Tensor) -> float:
    """The least leave-one-out error of ridge regression with an intercept, if it is resolved."""
    try:
        return KernelRegression(kernel, y, "loo", intercept=True, task="regression").loo_error
    except (AccuracyError, InputError):
        return math.nan


def _limits(
    setup: Setup, findings: Findings, layout: Layout, pool: str, wanted: Collection[str]
) -> tuple[Numbers, dict[str, Tensor]]:
    """The limits of the layers' own numbers and of their kernels, with a note on any refusal."""
    width, compute, n = setup.width, setup.compute, len(setup.task.x)

    def answer(quantity: str, function: Any, kernel: str = "ck") -> Any:
        try:
            found = function()
            outcome: Answer | Refusal = Answer(found, "infinite-width kernel")
        except (Refusal, InputError) as error:
            found = {}
            outcome = Refusal(_cause(error))
        findings.record(Question(kernel, quantity, "limit"), width, outcome)
        return found

    def read(kernel: str) -> LayerLimits:
        """Each kernel is read by itself, since a model may have a CK's limit and no NTK's."""
        architecture = replace(setup.architecture, compute=replace(compute, kernels=(kernel,)))
        description = architecture.description(setup.task, setup.seed)
        limit = description.limit(description.common_width or width, layout.axes)
        findings.note(*limit.caveats)
        return limit.by_layer(compute.memory)

    try:
        require(not layout.is_padded, "there is no rule for sequences of unequal lengths")
        require("" not in layout.axes, "the model has no hidden layers")
        limits = read("ck")
    except (Refusal, InputError) as error:
        findings.record(Question("ck", "squared_norm", "limit"), width, NoTheory(_cause(error)))
        return {}, {}

    def kernels() -> dict[str, Tensor]:
        evaluation = limits.kernels(pool)
        require(
            evaluation.seconds(n) < _LONG_SECONDS[compute.is_thorough],
            "they would take long, so choose a smaller n, or pool=flatten",
            f"about {evaluation.seconds(n):,.0f} s",
        )
        return evaluation.kernels(n, compute.progress)

    numbers = {"squared_norm": answer("squared_norm", limits.squared_norms)}
    if "token_cosine" in wanted:
        numbers["token_cosine"] = answer("token_cosine", limits.token_cosines)
    if "ntk_share" in wanted:
        numbers["ntk_share"] = answer(
            "ntk_share", lambda: read("ntk").ntk_shares(layout.owners), "ntk"
        )
    return numbers, answer("pooled kernels", kernels) if _OF_KERNELS & set(wanted) else {}


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, Refusal) else cause_of(error).rstrip(".")


def _tabulate(findings: Findings, width: int, trials: list[Numbers], limits: Numbers) -> None:
    for quantity, values in limits.items():
        kernel = "ntk" if quantity == "ntk_share" else "ck"
        for layer, value in values.items():
            findings.expect(kernel, quantity, Prediction(limit=value), width=width, layer=layer)
    if not trials and not any(limits.values()):
        raise InputError(f"study=layers has nothing to say at trials=0. {' '.join(findings.notes)}")
    for trial, numbers in enumerate(trials):
        for quantity, values in numbers.items():
            kernel = "ntk" if quantity == "ntk_share" else "ck"
            for layer, value in values.items():
                findings.add(kernel, quantity, value, width=width, layer=layer, trial=trial)


def _figure(table: pd.DataFrame, names: list[str], alike: np.ndarray | None) -> Figure:
    """A curve by depth for each quantity, in its centred form if it has one, and the CKA map."""
    shown = [
        *("squared_norm", "cosine", "token_cosine", "centred_effective_rank", "decay_exponent"),
        *("centred_alignment", "loo_error", "ntk_share"),
    ]
    short, x_label = _shortened(names)
    table = table.assign(depth=table.layer.map({name: k for k, name in enumerate([*names, _REST])}))
    panels = []
    for quantity in shown:
        rows = table[table.quantity == quantity]
        if len(values := rows[["measured", "limit"]].stack().dropna()):
            is_wide = quantity in ("squared_norm", "ntk_share") and values.max() > 20 * values.min()
            panel = trend_panel(rows, quantity, "depth", log_x=False, log_y=is_wide)
            ticks = short + [_REST] * bool((rows.layer == _REST).any())
            panel = replace(panel, x_label=x_label, x_names=ticks, y_range=_range(values))
            panels.append(replace(panel, names={"limit": "infinite width"}))
    if alike is not None:
        panels.append(Panel("", x_label, "layer", [HeatMap(alike, short, "unbiased CKA")]))
    return Figure(panels)


def _range(values: pd.Series) -> tuple[float, float] | None:
    """The ends of an axis for a quantity that hardly changes, lest rounding look like a trend."""
    middle = float(values.mean())
    is_flat = middle and values.max() - values.min() < 0.02 * abs(middle)
    return (middle - 0.02 * abs(middle), middle + 0.02 * abs(middle)) if is_flat else None


def _shortened(names: list[str]) -> tuple[list[str], str]:
    """The names without a path that all but the first share, and the axis label that gives it."""
    paths = {re.sub(r"[^.#]*$", "", name) for name in names[1:]}
    path = paths.pop() if len(paths) == 1 and len(names) > 2 else ""
    return [name.removeprefix(path) for name in names], f"layer ({path}*)" if path else "layer"
