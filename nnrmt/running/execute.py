"""Carry out a request: run its cases, merge what their studies found, and add the run's notes."""

import contextlib
import platform
import time
import warnings
from collections.abc import Collection, Iterator
from typing import Any, cast

import pandas as pd
import torch

from nnrmt.architectures import Compute, NotApplicable
from nnrmt.errors import AccuracyWarning, InputError
from nnrmt.reporting.report import Outputs
from nnrmt.reporting.results import as_stored, with_keys
from nnrmt.reporting.style import Style
from nnrmt.running.cases import PanelRun, cases_of
from nnrmt.running.fingerprint import digests, imported
from nnrmt.running.plugins import importing_from
from nnrmt.running.presets import JointFigure
from nnrmt.running.request import Request
from nnrmt.studies.charts import Figure
from nnrmt.studies.findings import Findings, disagreements
from nnrmt.studies.study import STUDIES, Setup


def execute(request: Request, job: int = 0) -> Outputs:
    """Run the request. `job` is the number of the sweep's worker, which picks its GPU."""
    config, overridden = request.config, request.overridden
    if isinstance(data := config.get("data"), dict) and data.get("task", "auto") == "auto":
        config = config | {"data": data | {"task": request.stored_task}}
    outputs = Outputs(record := request.record(), style=Style.of(config, request.cwd))
    with (
        importing_from(request.cwd, record),
        _accuracy_warnings() as cautions,
        torch.inference_mode(False),
    ):
        cases = cases_of(config, overridden, job)
        record["imported"] |= imported(record["config"], request.cwd)
        if digests(record["config"], request.cwd) != record["files"]:
            raise InputError("a data or plug-in file changed while it was read: run again.")
        joint = JointFigure.of(config["figure"], overridden) if config["figure"] else None
        compute = cases[0].setup.compute
        record |= _machine(compute) | {"notes": [], "headlines": {}}
        with torch.cuda.device(compute.device if compute.device.type == "cuda" else -1):
            facts = _run_all(cases, joint, overridden, outputs)
    record["notes"] += cautions
    if config["figure"] is False:
        record["notes"].append("figure=false has no effect: figures=false turns the figures off.")
    record |= {"panels": facts, "timings": {}} if config["panels"] else facts[0]
    return outputs


def _run_all(
    cases: list[PanelRun], joint: JointFigure | None, overridden: Collection[str], outputs: Outputs
) -> list[dict[str, Any]]:
    """Returns each case's facts. Empties `cases`, so that a finished one's matrices are freed."""
    tables, plotted, mains = [], [], []
    facts: list[dict[str, Any]] = []
    while cases:
        case, index = cases.pop(0), len(facts)
        found, left_out, seconds = _run(case)
        precision = {findings.study: findings.precision for findings in found}
        facts.append({"data": _sizes(case.setup), "precision": precision, "timings": seconds})

        notes = [*_setup_notes(case.setup), *left_out, *(n for each in found for n in each.notes)]
        notes += [*_idle_keys(case, overridden), *(n for f in found for n in disagreements(f))]
        keys, panel = ({"panel": index, **case.keys}, f"panel_{index}") if case.keys else ({}, "")
        outputs.record["notes"] += [
            f"Panel {index}: " * bool(keys) + n for n in dict.fromkeys(notes)
        ]
        for findings in found:
            outputs.add(findings, panel)
            tables.append(with_keys(findings.table(), keys))
            if joint is not None:  # whose cases defer no figure
                plotted.append(with_keys(findings.plotted(), keys))
                mains.append((case.keys, cast(Figure, next(iter(findings.figures.values())))))
        if case.setup.has_task:
            outputs.arrays |= {f"data/{k}": v for k, v in case.setup.task.positions.items()}
    outputs.table = as_stored(pd.concat(tables, ignore_index=True))
    if joint is not None:
        outputs.figures = {joint.name: joint.draw(pd.concat(plotted, ignore_index=True), mains)}
    return facts


def _run(case: PanelRun) -> tuple[list[Findings], list[str], dict[str, Any]]:
    """Run a case's studies. Of several, one that has no meaning here is left out, with a note."""
    for name in case.studies:
        STUDIES[name].require_room(case.setup)
    found, refusals, seconds = [], [], {}
    for name, study in case.studies.items():
        start = time.perf_counter()
        try:
            if case.setup.is_matrix_free and not STUDIES[name].can_be_matrix_free:
                able = " and ".join(
                    each.name for each in STUDIES.values() if each.can_be_matrix_free
                )
                raise NotApplicable(
                    f"study={name} needs its matrices: choose a smaller size, and leave "
                    f"matrix_free out. Only {able} can do without."
                )
            found.append(findings := study(case.setup))
        except NotApplicable as refusal:
            refusals.append(refusal)
            continue
        total = time.perf_counter() - start
        seconds[name] = {"total": total, "measuring": findings.measuring_seconds}
    if not found:
        raise refusals[-1]
    return found, [f"Left out: {why}" for why in refusals], seconds


def _setup_notes(setup: Setup) -> list[str]:
    """What was done with the data, and what the arithmetic and the theory ask of the reader."""
    if not setup.has_task:
        return []
    notes = [*setup.task.notes]
    if steps := ",".join(setup.data.preprocess):
        proviso = "to keep them as they are"
        if not setup.architecture.is_random:
            proviso = "unless the network was trained on rows prepared in that way"
        notes.append(f"The rows go through data.preprocess=[{steps}]: give [] {proviso}.")
    if _has_tf32_products(setup.compute):
        notes.append(
            "TF32 is turned on for matrix products, so precision=float32 keeps about three digits, "
            'and small eigenvalues are noise: call torch.set_float32_matmul_precision("highest").'
        )
    return [*notes, *setup.notes]


def _has_tf32_products(compute: Compute) -> bool:
    is_on = compute.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return is_on and compute.precision == "float32"


def _idle_keys(case: PanelRun, overridden: Collection[str]) -> list[str]:
    """A note for each key that the user set, and that changes nothing."""
    setup, studies = case.setup, [STUDIES[name] for name in case.studies]
    reasons: dict[str, str] = {}
    if not any(study.takes_test_rows for study in studies):
        reasons |= dict.fromkeys(["n_test", "test_data"], "this study takes no separate test rows")
    if not any(study.fits_ridges for study in studies):
        reasons |= dict.fromkeys(["ridges", "n_test", "test_data"], "this study fits no regression")
    if not any(study.climbs_widths for study in studies):
        reasons["widths"] = f"this study runs at width={setup.width} alone"
    elif setup.widths is not None and all(study.climbs_widths for study in studies):
        reasons["width"] = "this study runs at the given widths"
    if setup.has_task and setup.task.teacher is None:
        reasons |= dict.fromkeys(["data.signal", "data.noise"], "the labels are the data's own")
    if setup.data.target != "single_index":
        reasons["data.link"] = "only data.target=single_index uses it"
    if setup.architecture.fixed_by:
        reasons["widths"] = f"the model has one width, since {setup.architecture.fixed_by}"
    reasons |= dict.fromkeys(setup.architecture.idle_keys, "the model does not take it")
    idle = (key for key in overridden if key in reasons)
    return [f"{key}= has no effect: {reasons[key]}, so leave it out." for key in idle]


def _sizes(setup: Setup) -> dict[str, Any]:
    if not setup.has_task:
        return {"n": setup.n, "dim": setup.dim}
    task = setup.task
    sizes = {"n": len(task.x), "n_test": len(task.x_test), "dim": task.x.shape[1]}
    if setup.is_matrix_free:
        return sizes
    geometry = setup.theory.geometry
    return sizes | {"epsilon": geometry.epsilon, "B": geometry.b, "n_epsilon4": geometry.n_epsilon4}


def _machine(compute: Compute) -> dict[str, Any]:
    device = compute.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    threads = torch.get_num_threads()
    return {
        "device": str(device),
        "device_name": name,
        "backend": compute.backend,
        "threads": threads,
    }


@contextlib.contextmanager
def _accuracy_warnings() -> Iterator[list[str]]:
    """Collect each `AccuracyWarning`, to keep it with the results. Other warnings show as usual."""
    messages: list[str] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def collect(message: Warning | str, category: type[Warning], *where: object) -> None:
            if not issubclass(category, AccuracyWarning):
                show(message, category, *where)  # type: ignore[arg-type]
            elif str(message) not in messages:
                messages.append(str(message))

        warnings.simplefilter("always", AccuracyWarning)
        warnings.showwarning = collect  # type: ignore[assignment]
        yield messages
