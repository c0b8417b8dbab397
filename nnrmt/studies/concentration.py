"""How fast the kernels approach their means, and their smallest eigenvalues (Wang and Zhu, §2)."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from nnrmt.numerics.spectra import eigenvalues, spectral_norm
from nnrmt.studies.charts import Figure, trend_panel
from nnrmt.studies.findings import Findings, Row, describe, rounding_notes
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Prediction, Question, Refusal
from nnrmt.theory.sampled import Expected

_OF_ANY_KERNEL = ("spectral_error", "relative_error", "frobenius_error", "lambda_min")
_OF_A_HERMITE_KERNEL = ("hermite_error", "hermite_frobenius_error")

Sizes = dict[tuple[str, int | None], float]  # ‖EK‖, by kernel and by the width that it holds for


@study(
    Peak(8, per_layer=5),
    streamed=Peak(42),
    climbs_widths=True,
    labels={
        "spectral_error": "spectral distance to the mean",
        "relative_error": "relative distance to the mean",
        "frobenius_error": "Frobenius distance to the mean",
        "hermite_error": "distance to the Hermite kernel",
        "lambda_min": "smallest eigenvalue",
    },
)
def concentration(setup: Setup) -> Findings:
    """Measure ‖K − EK‖ and λ_min up a ladder of widths, and the rate at which the first falls."""
    widths, n = setup.ladder, len(setup.task.x)
    setup.architecture.require_fresh_draws(setup.task, widths[0], "concentration")
    headline = ("spectral_error", "relative_error", "hermite_error", "lambda_min", "rate")
    findings = Findings("concentration", headline, setup.between)
    two_layer = _with_hermite_kernels(setup, widths[-1])
    questions = [
        Question(kernel, quantity, is_asymptotic=True)
        for kernel in setup.compute.kernels
        for quantity in _OF_ANY_KERNEL + _OF_A_HERMITE_KERNEL * (kernel in two_layer)
    ]

    def expect(between: Sequence[int] = ()) -> None:
        for question, found in findings.predict(setup.theory, questions, widths, between).items():
            findings.expect_by_width(question.kernel, question.quantity, found)

    expect()
    wide = [width for width in widths if width >= n]
    fitted = wide if len(wide) > 1 else widths
    if setup.trials:
        _measure(setup, findings, two_layer)
        _add_rates(findings, fitted)
    figure = functools.partial(_figure, findings, widths, fitted)
    findings.figures["concentration"] = setup.smoothed(expect, figure)
    return findings


def _with_hermite_kernels(setup: Setup, width: int) -> list[str]:
    """The kernels that Wang and Zhu's Φ0 and Ψ0 approximate."""
    found = []
    for kernel in setup.compute.kernels:
        with contextlib.suppress(Refusal):
            setup.theory.two_layer(kernel, width)
            found.append(kernel)
    return found


def _measure(setup: Setup, findings: Findings, two_layer: list[str]) -> None:
    theory, device = setup.theory, setup.compute.device

    @functools.lru_cache(len(two_layer))
    def hermite(kernel: str, width: int) -> Tensor | None:
        with contextlib.suppress(Refusal):  # a user's model may be of that kind only when wide
            return theory.two_layer(kernel, width).approximation("hermite").to(device)
        return None

    spectra, sizes = defaultdict(list), Sizes()
    with findings.measuring():
        draws = setup.architecture.draws(
            setup.task, setup.ladder, setup.seeds, margin=theory.margin
        )
        for trial, width, kernels, _ in draws:
            reference = setup.reference(width)
            assert reference is not None, "a random architecture has at least a sampled one"
            reference, where = reference.to(device), Row(width=width, trial=trial)
            for kernel, matrix in kernels.items():
                mean = reference.square[kernel]
                if (kernel, reference.width) not in sizes:
                    sizes[kernel, reference.width] = spectral_norm(mean)
                found = _errors("", matrix - mean)
                size = sizes[kernel, reference.width] or math.nan
                found["relative_error"] = found["spectral_error"] / size
                at = reference.width or setup.ladder[-1]
                if kernel in two_layer and (approximation := hermite(kernel, at)) is not None:
                    found |= _errors("hermite_", matrix - approximation)
                for quantity, value in found.items():
                    findings.add(kernel, quantity, value, **where)

                spectra[kernel, width].append(values := eigenvalues(matrix))
                resolution = draws.resolution(kernel, width, values[-1], len(values))
                findings.add(kernel, "lambda_min", values[0], resolution=resolution, **where)
                if reference.parts and trial == 0:
                    error = _standard_error(reference, kernel)
                    findings.add(kernel, "reference_standard_error", error, width=width)

    findings.spectra = {key: np.stack(trials) for key, trials in spectra.items()}
    findings.precision = draws.precision
    findings.note(*_growth_notes(sizes), *rounding_notes(draws, findings.spectra))


def _errors(prefix: str, difference: Tensor) -> dict[str, float]:
    return {
        f"{prefix or 'spectral_'}error": spectral_norm(difference),
        f"{prefix}frobenius_error": float(difference.norm()),
    }


def _standard_error(reference: Expected, kernel: str) -> float:
    """The standard error of a sampled mean, in spectral norm."""
    mean, count = reference.square[kernel], len(reference.parts)
    squares = sum(spectral_norm(part.square[kernel] - mean) ** 2 for part in reference.parts)
    return math.sqrt(squares / (count * (count - 1)))


def _growth_notes(sizes: Sizes) -> list[str]:
    by_kernel = defaultdict(list)
    for (kernel, _), size in sizes.items():
        by_kernel[kernel].append(size)
    return [
        f"The expected {describe({'kernel': kernel})} grows with the width, by a factor of "
        f"{norms[-1] / norms[0]:.3g} over the ladder, as it does under PyTorch's default "
        "initialisation. So read relative_error, to which `rate` is fitted."
        for kernel, norms in by_kernel.items()
        if norms[-1] > 1.5 * norms[0] > 0
    ]


def _add_rates(findings: Findings, fitted: list[int]) -> None:
    """The slope of log ‖K − EK‖/‖EK‖ in log width, over the `fitted` widths."""
    table = findings.table()
    rows = table[(table.quantity == "relative_error") & table.width.isin(fitted)]
    for (kernel, trial), group in rows.groupby(["kernel", "trial"]) if len(fitted) > 1 else ():
        x = np.log(group.width) - np.log(group.width).mean()
        errors = group[["measured", "predicted", "limit"]]
        measured, predicted, limit = x @ np.log(errors.where(errors > 0)) / (x @ x)
        findings.add(kernel, "rate", measured, Prediction(predicted, limit=limit), trial=trial)


def _figure(findings: Findings, widths: list[int], fitted: list[int]) -> Figure:
    table = findings.plotted()
    present = set(table.quantity)
    distance = "spectral_error" if "hermite_error" in present else "relative_error"
    second = "frobenius_error" if "hermite_error" in present else "spectral_error"
    panels = [
        trend_panel(table, quantity, log_y=quantity != "lambda_min")
        for quantity in (distance, second, "lambda_min", "hermite_error")
        if quantity in present
    ]
    rates = [
        f"{describe({'kernel': kernel})} {rate.mean():.2f}"
        + f" ± {rate.sem():.1g}" * (len(rate) > 1)
        for kernel, rate in table[table.quantity == "rate"].groupby("kernel").measured
    ]
    if rates:
        left_out = f";\nwidths under {fitted[0]} left out" * (fitted != widths)
        panels[0] = replace(panels[0], remark=f"fitted rate: {', '.join(rates)}{left_out}")
    return Figure(panels, columns=2 if len(panels) == 4 else 3)
