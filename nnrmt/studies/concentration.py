"""How fast the kernels approach their means, and their smallest eigenvalues: [WZ] §2.2."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from nnrmt.numerics.spectra import eigenvalues, spectral_norm
from nnrmt.studies.charts import Figure, describe, trend_panel
from nnrmt.studies.models import TwoLayer
from nnrmt.studies.models.base import Reference
from nnrmt.studies.report import Report
from nnrmt.studies.rounding import rounding_notes
from nnrmt.studies.setup import Setup
from nnrmt.theory.approximations import eigenvalue_floor
from nnrmt.theory.two_layer import TwoLayerTheory

# (predicted, limit) by kernel, quantity and width.
Expectations = dict[tuple[str, str, int], tuple[float, float]]
_UNKNOWN = (math.nan, math.nan)


def concentration(setup: Setup) -> Report:
    setup.require_any_width("concentration")
    widths, n = setup.ladder, len(setup.task.x)
    references = setup.model.references(setup)
    expected: Expectations = {}
    hermite: dict[str, Tensor] = {}
    margin = None
    if isinstance(setup.model, TwoLayer):
        hermite = {k: setup.theory.centre(k, "hermite").to(setup.device) for k in setup.kernels}
        expected, margin = _two_layer(setup.theory, hermite, widths), setup.theory.margin
    elif setup.model.is_dense:
        for kernel in setup.kernels:
            least = eigenvalues(getattr(references(setup.width).kernels, kernel))[0]
            expected |= {(kernel, "lambda_min", width): (math.nan, least) for width in widths}

    report = Report("concentration", ("spectral_error", "hermite_error", "lambda_min", "rate"))
    spectra = defaultdict(list)
    with report.measuring():
        draws = setup.model.draws(setup, widths, margin=margin)
        for trial, drawn in draws.kernels:
            width, reference = drawn.width, references(drawn.width)
            for kernel in setup.kernels:
                matrix = getattr(drawn, kernel)
                spectra[kernel, width].append(eigenvalues(matrix))
                found = _errors("", matrix - getattr(reference.kernels, kernel))
                if hermite:
                    found |= _errors("hermite_", matrix - hermite[kernel])
                found["lambda_min"] = spectra[kernel, width][-1][0]
                for quantity, value in found.items():
                    theory = expected.get((kernel, quantity, width), _UNKNOWN)
                    report.add(kernel, quantity, value, *theory, width=width, trial=trial)
                if reference.parts and trial == 0:
                    error = _standard_error(reference, kernel)
                    report.add(kernel, "reference_standard_error", error, width=width)

    report.spectra = {key: np.stack(trials) for key, trials in spectra.items()}
    wide = [width for width in widths if width >= n]
    _add_rates(report, wide if setup.model.is_dense and len(wide) > 1 else widths)
    report.figures["concentration"] = _figure(report)
    report.precision = draws.precision
    report.note(*setup.model.notes(setup, widths), *rounding_notes(draws, report.spectra))
    return report


def _errors(prefix: str, difference: Tensor) -> dict[str, float]:
    return {
        f"{prefix or 'spectral_'}error": spectral_norm(difference),
        f"{prefix}frobenius_error": float(difference.norm()),
    }


def _two_layer(
    theory: TwoLayerTheory, hermite: dict[str, Tensor], widths: Sequence[int]
) -> Expectations:
    """K − Φ is √γ times a matrix that follows the centred law, and H − EH is close to it."""
    n, distances = len(theory.x), {}
    for width in widths:
        root, laws = math.sqrt(n / width), (theory.centred_law(width), theory.limit_law)
        predicted, limit = (root * max(map(abs, law.extremes())) for law in laws)
        distances["spectral_error", width] = predicted, limit
        means = theory.population.mean(), theory.limit_population.mean()
        predicted, limit = (root * math.sqrt(n) * mean for mean in means)  # [WZ] Remark 2.4
        distances["frobenius_error", width] = predicted, limit

    expected: Expectations = {}
    for kernel, approximation in hermite.items():
        floor = eigenvalue_floor(theory.activation, kernel)
        bias = _errors("hermite_", theory.centre(kernel, "exact") - approximation.cpu())
        for width, least in theory.smallest(kernel, widths).items():
            expected[kernel, "lambda_min", width] = least, floor
            expected |= {(kernel, name, width): (math.nan, size) for name, size in bias.items()}
            if kernel != "psi":
                # The noise and the bias are orthogonal, so their squares add.
                noise, size = (
                    distances["frobenius_error", width][0],
                    bias["hermite_frobenius_error"],
                )
                expected[kernel, "hermite_frobenius_error", width] = math.hypot(noise, size), size
        if kernel != "psi":
            expected |= {(kernel, *key): pair for key, pair in distances.items()}
    return expected


def _standard_error(reference: Reference, kernel: str) -> float:
    """That of the sampled mean, in spectral norm."""
    mean, count = getattr(reference.kernels, kernel), len(reference.parts)
    squares = sum(spectral_norm(getattr(part, kernel) - mean) ** 2 for part in reference.parts)
    return math.sqrt(squares / (count * (count - 1)))


def _add_rates(report: Report, fitted: list[int]) -> None:
    """The slope of log ‖K − EK‖ in log width, over the `fitted` widths."""
    table = report.table()
    rows = table[(table.quantity == "spectral_error") & table.width.isin(fitted)]
    for (kernel, trial), group in rows.groupby(["kernel", "trial"]) if len(fitted) > 1 else ():
        x = np.log(group.width) - np.log(group.width).mean()
        errors = group[["measured", "predicted", "limit"]]
        slopes = x @ np.log(errors.where(errors > 0)) / (x @ x)
        report.add(kernel, "rate", *slopes, trial=trial)


def _figure(report: Report) -> Figure:
    table = report.table()
    panels = [
        trend_panel(table, quantity, log_y=quantity != "lambda_min")
        for quantity in ("spectral_error", "frobenius_error", "lambda_min", "hermite_error")
        if (table.quantity == quantity).any()
    ]
    rates = table[table.quantity == "rate"].groupby("kernel").measured.mean()
    if fitted := [f"{describe({'kernel': kernel})} {rate:.2f}" for kernel, rate in rates.items()]:
        panels[0] = replace(panels[0], remark=f"fitted rate: {', '.join(fitted)}")
    return Figure(panels, columns=2 if len(panels) == 4 else 3)
