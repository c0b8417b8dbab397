"""Figures as plain descriptions, which `reporting` draws."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from nnrmt.studies.findings import VALUES, describe
from nnrmt.studies.study import label_of
from nnrmt.theory.laws import Law

Role = Literal["measured", "predicted", "limit"]
ROLES: tuple[Role, ...] = ("measured", "predicted", "limit")
_WIDE_SPECTRUM = 50  # the ratio of the bulk's ends from which a linear axis shows one spike
_REACH = 12  # of a linear axis, in interquartile ranges


@dataclass(frozen=True)
class Curve:
    """The role sets the line's style, and the series, if it has one, its colour.

    error: a measurement's standard error, or the deviation of one trial from a prediction.
    """

    x: np.ndarray
    y: np.ndarray
    role: Role
    series: str = ""
    error: np.ndarray | None = None


@dataclass(frozen=True)
class Histogram:
    edges: np.ndarray
    density: np.ndarray


@dataclass(frozen=True)
class Marks:
    """Places along the x axis."""

    x: Sequence[float]
    role: Role
    label: str


@dataclass(frozen=True)
class HeatMap:
    """A square matrix with a name for each row, coloured from `ends[0]` to `ends[1]`."""

    values: np.ndarray
    names: Sequence[str]
    label: str
    ends: tuple[float, float] = (0.0, 1.0)


Item = Curve | Histogram | Marks | HeatMap


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    items: list[Item]
    log_x: bool = False
    log_y: bool = False
    names: dict[Role, str] = field(default_factory=dict)  # for the legend, in place of the roles
    remark: str = ""
    y_range: Sequence[float] | None = None
    x_names: Sequence[str] = ()  # of the places 0, 1, 2, …, along which the measurements are joined


@dataclass(frozen=True)
class Figure:
    panels: list[Panel]
    columns: int = 3


def spectrum_panel(
    title: str, x_label: str, spectra: np.ndarray, laws: dict[Role, Law], resolution: float = 0.0
) -> Panel:
    """The histogram of all the trials' eigenvalues, under the densities of the laws.

    A positive spectrum that spans decades, as that of real data does, gets a logarithmic axis.
    The first law's atoms, and eigenvalues so far out that they would hide the bulk, are left to
    the remark.
    """
    values, remarks = spectra.ravel(), []
    for location, mass in next(iter(laws.values())).atoms:
        values = values[np.abs(values - location) > resolution]
        remarks.append(f"atom of mass {mass:.2g} at {location:.3g}")
    values = values if len(values) else spectra.ravel()
    low, first, third, high = np.quantile(values, [0.02, 0.25, 0.75, 0.98])
    is_positive = values.min() > -resolution
    is_log = bool(is_positive and 0 < _WIDE_SPECTRUM * low < high)
    if is_log:
        shown = np.log10(values[values > max(resolution, low / _WIDE_SPECTRUM)])
    else:
        shown = values[np.abs(values - (low + high) / 2) <= 2 * (high - low)]
        if third - first > resolution:  # heavy tails would squeeze the bulk into one bar
            shown = shown[np.abs(shown - (first + third) / 2) <= _REACH * (third - first)]
    if len(shown) < len(values):
        remarks.append(f"{1 - len(shown) / len(values):.1%} lie further out")
    counts, edges = np.histogram(shown, bins=int(np.clip(1.5 * len(shown) ** 0.5, 5, 80)))
    density, margin = counts / np.diff(edges) / spectra.size, 0.05 * np.ptp(edges)
    grid = np.linspace(edges[0] - margin, edges[-1] + margin, 600)
    items: list[Item] = [Histogram(10**edges if is_log else edges, density)]
    for role, law in laws.items():
        if is_log:  # averaged as the bars are, or each lone eigenvalue would have its own spike
            step = edges[1] - edges[0]
            mass = law.cdf(10 ** (grid + step / 2)) - law.cdf(10 ** (grid - step / 2))
            items.append(Curve(10**grid, mass / step, role))
        else:
            x = grid[grid > 0] if is_positive else grid
            items.append(Curve(x, law.pdf(x), role))
    y_label = "density per decade" if is_log else "density"
    return Panel(title, x_label, y_label, items, log_x=is_log, remark="; ".join(remarks))


def trend_panel(
    table: pd.DataFrame,
    quantity: str,
    x: str = "width",
    series: Sequence[str] = ("kernel",),
    *,
    title: str = "",
    log_x: bool = True,
    log_y: bool = True,
) -> Panel:
    """A quantity against one column: the mean and its standard error, with the theory on top."""
    rows = table[table.quantity == quantity].dropna(subset=x)
    series = [key for key in series if rows[key].nunique(dropna=False) > 1]
    items: list[Item] = []
    for values, group in rows.groupby(series, sort=False, dropna=False) if series else [((), rows)]:
        at_x = group.groupby(x, sort=pd.api.types.is_numeric_dtype(rows[x]))
        mean = at_x[list(VALUES)].mean()
        errors = {"measured": at_x.measured.sem(), "predicted": mean.predicted_std}
        name = describe(dict(zip(series, values, strict=True)))
        for role in (role for role in ROLES if mean[role].notna().any()):
            # Where a prediction is withheld its line breaks. The others pass over such places.
            y = mean[role] if role == "predicted" else mean[role].dropna()
            error = errors[role][y.index].to_numpy() if role in errors else None
            items.append(Curve(y.index.to_numpy(), y.to_numpy(), role, name, error))
    return Panel(title, x, label_of(quantity), items, log_x, log_y)
