"""Draws the figures that studies describe."""

import io
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib import figure, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D

from nnrmt.studies.charts import Curve, Figure, Histogram, Marks, Panel, Role

Legend = dict[tuple[str, str], Artist]  # by label and colour

_PANEL_INCHES, _SINGLE_INCHES = (3.5, 2.6), (4.8, 3.2)
_STYLE: Any = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a user's "$" is text
    "text.usetex": False,
}
# Okabe and Ito's colours, which stay apart under colour blindness.
_SERIES = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_ALONE: dict[Role, str] = {"measured": "#0072B2", "predicted": "#D55E00", "limit": "#222222"}
_BARS = "#A9CCE6"
_LINES: dict[Role, dict[str, Any]] = {
    "measured": {"marker": "o", "markersize": 4, "linestyle": "none"},
    "predicted": {"linewidth": 1.3},
    "limit": {"linewidth": 1.0, "linestyle": (0, (4, 2))},
}
_POINTS: dict[Role, dict[str, Any]] = {
    "predicted": {"marker": "_", "markersize": 12, "linestyle": "none"},
    "limit": {"marker": "x", "markersize": 4, "linestyle": "none"},
}
_ERROR_BARS: dict[str, Any] = {"elinewidth": 0.8, "capsize": 1.5, "zorder": 3}
_MARKS: dict[Role, tuple[str, float]] = {
    "measured": ("v", 0.05),
    "predicted": ("D", 0.12),
    "limit": ("|", 0.0),
}
_MOST_MARKERS, _MOST_NAMED = 40, 16
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def render(description: Figure, formats: Sequence[str] = ("png", "pdf")) -> dict[str, bytes]:
    """The figure's file in each format."""
    with matplotlib.rc_context(_STYLE):
        canvas = _laid_out(description, partial(figure.Figure, dpi=150))
        files = {}
        for suffix in formats:
            canvas.savefig(buffer := io.BytesIO(), format=suffix)
            canvas.set_layout_engine(None)  # the first format has settled the layout
            files[suffix] = buffer.getvalue()
    return files


def show(description: Figure, axes: Sequence[Axes] = ()) -> figure.Figure:
    """In the caller's own style: on a new pyplot figure, or the first panels on their axes."""
    if not axes:
        from matplotlib import pyplot

        return _laid_out(description, pyplot.figure)
    for own, panel in zip(axes, description.panels, strict=False):
        _add_legend(own, _draw(own, panel))
    return cast(figure.Figure, axes[0].figure.figure)


def _laid_out(description: Figure, new: Callable[..., figure.Figure]) -> figure.Figure:
    count = len(description.panels)
    columns = min(description.columns, count)
    rows = math.ceil(count / columns)
    breadth, height = _PANEL_INCHES if count > 1 else _SINGLE_INCHES
    canvas = new(figsize=(columns * breadth, rows * height + 0.3), layout="constrained")
    legends = [
        _draw(canvas.add_subplot(rows, columns, index), panel)
        for index, panel in enumerate(description.panels, start=1)
    ]
    _add_legends(canvas, legends)
    return canvas


def _add_legends(canvas: figure.Figure, legends: list[Legend]) -> None:
    """One legend above the panels, where it hides nothing, if the longest serves them all."""
    longest = max(legends, key=len)
    if all(legend.keys() <= longest.keys() for legend in legends) and longest:
        labels = [label for label, _ in longest]
        room = int(15 * canvas.get_figwidth() / (max(map(len, labels)) + 7))
        columns = math.ceil(len(labels) / math.ceil(len(labels) / max(room, 1)))
        canvas.legend(longest.values(), labels, loc="outside upper center", ncols=columns)
        return
    for axes, legend in zip(canvas.axes, legends, strict=True):
        _add_legend(axes, legend)


def _add_legend(axes: Axes, legend: Legend) -> None:
    if legend:
        labels = [label for label, _ in legend]
        axes.legend(legend.values(), labels, ncols=1 + (len(legend) > 8), labelspacing=0.3)


def _draw(axes: Axes, panel: Panel) -> Legend:
    curves = [item for item in panel.items if isinstance(item, Curve)]
    looks = _looks(list(dict.fromkeys(curve.series for curve in curves if curve.series)))
    remark = f"\n({panel.remark})" if panel.remark else ""
    axes.set(title=panel.title, xlabel=panel.x_label + remark, ylabel=panel.y_label)
    for name, is_log in [("x", panel.log_x), ("y", panel.log_y)]:
        if is_log and any(np.any(_positive(getattr(curve, name))) for curve in curves):
            _log_axis(axes, name)

    legend: Legend = {}
    for item in panel.items:
        if isinstance(item, Histogram):
            bars = axes.stairs(item.density, item.edges, fill=True, color=_BARS)
            legend["measured", _BARS] = bars
        elif isinstance(item, Marks):
            if item.x:
                legend[item.label, item.role] = _marks(axes, item)
        elif style := _curve(axes, item, *looks.get(item.series, (_ALONE[item.role], "o"))):
            colour = "#555555" if looks else _ALONE[item.role]
            key = Line2D([], [], color=colour, **style)
            legend[panel.names.get(item.role, item.role), colour] = key
    for name, (colour, marker) in looks.items() if len(looks) <= _MOST_NAMED else ():
        legend[name, colour] = Line2D([], [], color=colour, marker=marker, markersize=4)

    heights = [item.density.max() for item in panel.items if isinstance(item, Histogram)]
    if panel.y_range:
        axes.set_ylim(*panel.y_range)
    elif heights:  # a density may be unbounded
        axes.set_ylim(0, 1.2 * max(heights))
    elif axes.get_yscale() == "log":
        _frame_the_measurements(axes, curves)
    return legend


def _curve(axes: Axes, curve: Curve, colour: str, marker: str) -> dict[str, Any] | None:
    """Returns the style of its role for the legend, if there was anything to draw."""
    is_shown = _positive(curve.y) if axes.get_yscale() == "log" else np.isfinite(curve.y)
    y, style = np.where(is_shown, curve.y, np.nan), _LINES[curve.role]
    if curve.role != "measured" and (is_shown.sum() == 1 or curve.x.dtype == object):
        style = _POINTS[curve.role]  # nothing lies in between
    elif curve.role == "measured" and curve.error is None:
        style = style | {"markersize": 2}
    if curve.error is None or curve.role != "measured":
        axes.plot(curve.x, y, color=colour, **style)
        if curve.error is not None and curve.x.dtype != object:
            band = y - curve.error, y + curve.error
            axes.fill_between(curve.x, *band, color=colour, alpha=0.18, linewidth=0)
    else:
        # Open markers let one series show through another.
        own = style | _ERROR_BARS
        own.update(marker=marker, markerfacecolor=colour if marker == "o" else "none")
        some = slice(None, None, math.ceil(len(y) / _MOST_MARKERS))
        error = np.nan_to_num(curve.error[some], posinf=0)
        axes.errorbar(curve.x[some], y[some], error, color=colour, **own)
    return style if is_shown.any() else None


def _marks(axes: Axes, marks: Marks) -> Line2D:
    colour, (marker, height) = _ALONE[marks.role], _MARKS[marks.role]
    if marks.role == "limit":
        lines = [axes.axvline(x, ymax=0.3, color=colour, linewidth=0.8) for x in marks.x]
        return lines[0]
    style: dict[str, Any] = {
        "marker": marker,
        "markersize": 4,
        "linestyle": "none",
        "color": colour,
    }
    return axes.plot(
        marks.x, [height] * len(marks.x), transform=axes.get_xaxis_transform(), **style
    )[0]


def _frame_the_measurements(axes: Axes, curves: list[Curve]) -> None:
    """Theory that lies decades away from every measurement is cut off, lest it flatten them."""
    values = [curve.y[_positive(curve.y)] for curve in curves if curve.role == "measured"]
    if values and (measured := np.concatenate(values)).size:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, measured.min() / 300), min(high, measured.max() * 300))


def _positive(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values > 0)


def _looks(series: list[str]) -> dict[str, tuple[str, str]]:
    """The colour and the marker of each series."""
    colours = list(_SERIES)
    if len(series) > len(colours):
        shades = matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, len(series)))
        colours = [to_hex(shade) for shade in shades]
    return dict(zip(series, zip(colours, itertools.cycle("os^Dv"), strict=False), strict=False))


def _log_axis(axes: Axes, name: str) -> None:
    """Tick labels as plain text, which is also several times quicker than matplotlib's own."""
    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")

    def minor(value: float, _: int) -> str:
        low, high = axis.get_view_interval()
        decades, digit = math.log10(high / low), int(f"{value:e}"[0])
        return _tick(value) if decades < 0.5 or (decades < 1.8 and digit in (2, 5)) else ""

    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _tick(value)))
    axis.set_minor_formatter(ticker.FuncFormatter(minor))


def _tick(value: float) -> str:
    if 1e-3 <= value < 1e5:
        return f"{value:g}"
    mantissa, exponent = f"{value:e}".split("e")
    power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
    return power if float(mantissa) == 1 else f"{float(mantissa):g}×{power}"
