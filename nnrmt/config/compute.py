"""Run the cases of a config, and merge their reports."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from nnrmt.config.cases import Case
from nnrmt.config.layout import Layout
from nnrmt.config.notes import data_notes, idle_keys
from nnrmt.reporting.outputs import Outputs
from nnrmt.reporting.table import with_keys
from nnrmt.studies.report import Report
from nnrmt.studies.setup import NotApplicable


@dataclass
class Findings:
    """`facts` holds each case's data, precisions and seconds, for run.json."""

    outputs: Outputs = field(default_factory=Outputs)
    headlines: dict[str, tuple[str, ...]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    facts: list[dict[str, Any]] = field(default_factory=list)


def compute(cases: list[Case], layout: Layout | None, overridden: Collection[str]) -> Findings:
    """Empties `cases`, so that each one's matrices are freed when it is done."""
    findings, tables, mains = Findings(), [], []
    outputs = findings.outputs
    while cases:
        case, index = cases.pop(0), len(findings.facts)
        reports, facts, notes = _run(case)
        notes = list(dict.fromkeys([*data_notes(case.setup), *notes, *idle_keys(case, overridden)]))
        findings.facts.append(facts)
        findings.notes += [f"Panel {index}: {note}" if case.keys else note for note in notes]
        for report in reports:
            keys = {"panel": index, **case.keys} if case.keys else {}
            panel = f"panel_{index}" if case.keys else ""
            tag = "/".join(filter(None, [report.study, panel]))
            tables.append(with_keys(report.table(), keys))
            outputs.arrays |= {f"{tag}/{name}": array for name, array in report.arrays.items()}
            outputs.spectra |= {(f"{tag}/{k}", w): v for (k, w), v in report.spectra.items()}
            outputs.figures |= {f"{n}_{panel}".rstrip("_"): f for n, f in report.figures.items()}
            mains.append((case.keys, next(iter(report.figures.values()))))
            findings.headlines[report.study] = report.headline
        if case.setup.has_task:
            outputs.arrays |= {f"data/{k}": v for k, v in case.setup.task.positions.items()}
    outputs.table = pd.concat(tables, ignore_index=True)
    if layout is not None:
        outputs.figures = {layout.name: layout.draw(outputs.table, mains)}
    return findings


def _run(case: Case) -> tuple[list[Report], dict[str, Any], list[str]]:
    """Of several studies, those that have no meaning here are left out, with a note."""
    setup, reports, refusals, seconds = case.setup, [], [], {}
    for name, study in case.studies.items():
        start = time.perf_counter()
        try:
            reports.append(report := study(setup))
        except NotApplicable as refusal:
            refusals.append(refusal)
            continue
        total = time.perf_counter() - start
        seconds[name] = {"total": total, "measuring": report.measuring_seconds}
    if not reports:
        raise refusals[-1]

    notes = [*(f"Left out: {why}" for why in refusals), *(n for r in reports for n in r.notes)]
    data: dict[str, Any] = {"n": setup.n, "dim": setup.dim}
    if setup.has_task:
        task, geometry = setup.task, setup.theory.geometry
        data = {"n": len(task.x), "n_test": len(task.x_test), "dim": task.x.shape[1]}
        data |= {"epsilon": geometry.epsilon, "B": geometry.b, "n_epsilon4": geometry.n_epsilon4}
    precision = {report.study: report.precision for report in reports}
    facts = {"data": data, "precision": precision, "timings": seconds}
    return reports, facts, notes
