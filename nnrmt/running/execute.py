"""Carry out a request: run its cases, and merge what their studies found."""

import contextlib
import platform
import time
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import pandas as pd
import torch

from nnrmt.architectures import Compute, NotApplicable
from nnrmt.errors import AccuracyWarning, InputError
from nnrmt.reporting.outputs import Outputs
from nnrmt.reporting.style import Style
from nnrmt.reporting.table import as_stored, with_keys
from nnrmt.running.cases import Case, cases_of
from nnrmt.running.fingerprint import digests, imported
from nnrmt.running.layout import Layout
from nnrmt.running.notes import idle_keys, setup_notes
from nnrmt.running.plugins import importing_from
from nnrmt.running.request import Request
from nnrmt.studies import MATRIX_FREE
from nnrmt.studies.agreement import disagreements
from nnrmt.studies.findings import Findings
from nnrmt.studies.memory import require_room
from nnrmt.studies.setup import Setup


def execute(request: Request, job: int = 0) -> Outputs:
    """`job` is the number of the sweep's worker, which picks its GPU."""
    config, overridden = request.config, request.overridden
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
        layout = Layout.of(config["figure"], overridden) if config["figure"] else None
        compute = cases[0].setup.compute
        record |= _machine(compute) | {"notes": [], "headlines": {}}
        with torch.cuda.device(compute.device if compute.device.type == "cuda" else -1):
            facts = _run_all(cases, layout, overridden, outputs)
    record["notes"] += cautions
    record |= {"panels": facts, "timings": {}} if config["panels"] else facts[0]
    return outputs


def _run_all(
    cases: list[Case], layout: Layout | None, overridden: Collection[str], outputs: Outputs
) -> list[dict[str, Any]]:
    """Returns each case's facts. Empties `cases`, so that a finished one's matrices are freed."""
    tables, plotted, mains = [], [], []
    facts: list[dict[str, Any]] = []
    while cases:
        case, index = cases.pop(0), len(facts)
        found, left_out, seconds = _run(case)
        precision = {findings.study: findings.precision for findings in found}
        facts.append({"data": _sizes(case.setup), "precision": precision, "timings": seconds})

        notes = [*setup_notes(case.setup), *left_out, *(n for each in found for n in each.notes)]
        notes += [*idle_keys(case, overridden), *(n for f in found for n in disagreements(f))]
        keys, panel = ({"panel": index, **case.keys}, f"panel_{index}") if case.keys else ({}, "")
        outputs.record["notes"] += [
            f"Panel {index}: " * bool(keys) + n for n in dict.fromkeys(notes)
        ]
        for findings in found:
            outputs.add(findings, panel)
            tables.append(with_keys(findings.table(), keys))
            plotted.append(with_keys(findings.plotted(), keys))
            mains.append((case.keys, next(iter(findings.figures.values()))))
        if case.setup.has_task:
            outputs.arrays |= {f"data/{k}": v for k, v in case.setup.task.positions.items()}
    outputs.table = as_stored(pd.concat(tables, ignore_index=True))
    if layout is not None:
        outputs.figures = {layout.name: layout.draw(pd.concat(plotted, ignore_index=True), mains)}
    return facts


def _run(case: Case) -> tuple[list[Findings], list[str], dict[str, Any]]:
    """Of several studies, those that have no meaning here are left out, with a note."""
    for name in case.studies:
        require_room(name, case.setup)
    found, refusals, seconds = [], [], {}
    for name, study in case.studies.items():
        start = time.perf_counter()
        try:
            if case.setup.is_matrix_free and name not in MATRIX_FREE:
                raise NotApplicable(
                    f"study={name} needs its matrices: choose a smaller size, and leave "
                    "matrix_free out. Only kernels and ridge can do without."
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
    """Collects them, so that they stay with the results. Other warnings show as usual."""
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
