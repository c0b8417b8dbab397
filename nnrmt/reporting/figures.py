"""Draws the figures that studies describe, in the colours and fonts of the matplotlib style."""

import io
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from matplotlib import colormaps, figure, rcParams, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import to_hex
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D

from nnrmt.reporting.style import Style
from nnrmt.studies.charts import Curve, Figure, HeatMap, Histogram, Marks, Panel, Role

Legend = dict[tuple[str, str], Artist]  # by label and colour

_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for a user's "$", and our "λ"
_MARKS: dict[Role, tuple[str, float]] = {"measured": ("v", 0.05), "predicted": ("D", 0.12)}
_MOST_MARKERS, _MOST_NAMED = 40, 16
_PLAIN_TICKS = 1e-4, 1e5  # an axis that goes beyond these has powers of ten throughout
_PANEL_EMS = (29.6, 22.0)  # a panel's size, in units of the font's
_LEGEND_EMS = 2.5
_LETTERS_AN_EM = 1.56
_LETTERS_IN_A_ROW = 32  # of the names along one axis


def render(description: Figure, style: Style) -> dict[str, bytes]:
    """The figure as a PNG and a PDF, by suffix."""
    with style.applied():
        canvas, files = _laid_out(description, figure.Figure, style.size), {}
        for suffix in ("png", "pdf"):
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
        legend = draw(own, panel)
        _add_legend(own, legend, ncols=_columns_inside(legend))
    return axes[0].figure.figure


def _laid_out(
    description: Figure, new: Callable[..., figure.Figure], size: tuple[float, float] | None = None
) -> figure.Figure:
    """Without a size, one panel has the style's own, and several have room for its font."""
    count = len(description.panels)
    columns = min(description.columns, count)
    rows = math.ceil(count / columns)
    if size is None and count > 1:
        em, (breadth, height) = rcParams["font.size"] / 72, _PANEL_EMS
        size = em * columns * breadth, em * (rows * height + _LEGEND_EMS)
    canvas = new(figsize=size, layout="constrained")
    legends = [
        draw(canvas.add_subplot(rows, columns, index), panel)
        for index, panel in enumerate(description.panels, start=1)
    ]
    _add_legends(canvas, legends)
    return canvas


def _add_legends(canvas: figure.Figure, legends: list[Legend]) -> None:
    """One legend above the panels, where it hides nothing, if the longest serves them all."""
    longest = max(legends, key=len)
    if longest and all(legend.keys() <= longest.keys() for legend in legends):
        em = FontProperties(size=rcParams["legend.fontsize"]).get_size_in_points() / 72
        letters = max(len(label) for label, _ in longest) + 7  # with the key and the gap
        room = max(int(_LETTERS_AN_EM * canvas.get_figwidth() / em / letters), 1)
        columns = math.ceil(len(longest) / math.ceil(len(longest) / room))
        _add_legend(canvas, longest, loc="outside upper center", ncols=columns)
        return
    for axes, legend in zip(canvas.axes, legends, strict=True):
        _add_legend(axes, legend, ncols=_columns_inside(legend))


def _add_legend(owner: Axes | figure.Figure, legend: Legend, **layout: Any) -> None:
    if legend:
        labels = [label for label, _ in legend]
        for text in owner.legend(legend.values(), labels, labelspacing=0.3, **layout).get_texts():
            text.set(**_AS_TEXT)


def _columns_inside(legend: Legend) -> int:
    return 1 + (len(legend) > 8)


def draw(axes: Axes, panel: Panel) -> Legend:
    curves = [item for item in panel.items if isinstance(item, Curve)]
    histograms = [item for item in panel.items if isinstance(item, Histogram)]
    looks = _looks(list(dict.fromkeys(curve.series for curve in curves if curve.series)))
    axes.set_title(panel.title, **_AS_TEXT)
    axes.set_xlabel(panel.x_label + f"\n({panel.remark})" * bool(panel.remark), **_AS_TEXT)
    axes.set_ylabel(panel.y_label, **_AS_TEXT)
    if panel.log_x and any(_positive(curve.x).any() for curve in curves):
        axes.set_xscale("log")
        _label_ticks(axes.xaxis)
    if panel.log_y and any(_positive(curve.y).any() for curve in curves):
        axes.set_yscale("log")
        _label_ticks(axes.yaxis)

    legend: Legend = {}
    for item in panel.items:
        if isinstance(item, Histogram):
            fill: dict[str, Any] = {"fill": True, "color": _colour("measured"), "alpha": 0.35}
            legend["measured", "bars"] = axes.stairs(item.density, item.edges, **fill)
        elif isinstance(item, HeatMap):
            _heat_map(axes, item)
        elif isinstance(item, Marks):
            if item.x:
                legend[item.label, item.role] = _marks(axes, item)
        elif style := _curve(axes, item, *looks.get(item.series, (_colour(item.role), "o"))):
            colour = _colour("limit" if looks else item.role)
            key = Line2D([], [], color=colour, **style)
            legend[panel.names.get(item.role, item.role), colour] = key
    for name, (colour, marker) in looks.items() if len(looks) <= _MOST_NAMED else ():
        legend[name, colour] = Line2D([], [], color=colour, marker=marker)

    if panel.x_names:
        _name_ticks(axes.xaxis, [name.replace("$", r"\$") for name in panel.x_names])
        for curve in (curve for curve in curves if curve.role == "measured"):
            y = np.where(_positive(curve.y), curve.y, np.nan) if panel.log_y else curve.y
            axes.plot(curve.x, y, color=_colour("measured"), linewidth=0.6)
    if any(curve.x.dtype == object for curve in curves):
        _name_ticks(axes.xaxis, [label.get_text() for label in axes.get_xticklabels()])
    if panel.y_range:
        axes.set_ylim(*panel.y_range)
    elif histograms:  # a density may be unbounded
        axes.set_ylim(0, 1.2 * max(each.density.max() for each in histograms))
    elif axes.get_yscale() == "log":
        _frame_the_measurements(axes, curves)
    return legend


def _curve(axes: Axes, curve: Curve, colour: str, marker: str) -> dict[str, Any] | None:
    """Returns the style of its role for the legend, if there was anything to draw."""
    is_shown = _positive(curve.y) if axes.get_yscale() == "log" else np.isfinite(curve.y)
    x, y, are_names = curve.x, np.where(is_shown, curve.y, np.nan), curve.x.dtype == object
    if are_names:
        x = np.array([str(name).replace("$", r"\$") for name in x])
    style = _style(curve, are_points=are_names or is_shown.sum() == 1)
    if curve.role == "measured" and curve.error is not None:
        face = colour if marker == "o" else "none"  # open markers let other series show through
        own: dict[str, Any] = style | {"marker": marker, "markerfacecolor": face, "color": colour}
        some = slice(None, None, math.ceil(len(y) / _MOST_MARKERS))
        error = np.nan_to_num(curve.error[some], posinf=0)
        thin = 0.6 * rcParams["lines.linewidth"]
        axes.errorbar(x[some], y[some], error, elinewidth=thin, capsize=1.5, zorder=3, **own)
    else:
        axes.plot(x, y, color=colour, **style)
        if curve.error is not None and not are_names:
            band = y - curve.error, y + curve.error
            axes.fill_between(x, *band, color=colour, alpha=0.18, linewidth=0)
    return style if is_shown.any() else None


def _style(curve: Curve, are_points: bool) -> dict[str, Any]:
    """Measurements are markers. The theory is a line, unless nothing lies between its points."""
    size = rcParams["lines.markersize"]
    if curve.role == "measured":
        is_dense = curve.error is None
        return {"marker": "o", "markersize": size / 2 if is_dense else size, "linestyle": "none"}
    if are_points:
        marker, size = ("_", 3 * size) if curve.role == "predicted" else ("x", size)
        return {"marker": marker, "markersize": size, "markeredgewidth": 1, "linestyle": "none"}
    if curve.role == "predicted":
        return {"linestyle": "-"}
    return {"linestyle": (0, (4, 2)), "linewidth": 0.75 * rcParams["lines.linewidth"]}


def _marks(axes: Axes, marks: Marks) -> Line2D:
    colour = _colour(marks.role)
    if marks.role == "limit":
        lines = [axes.axvline(x, ymax=0.3, color=colour, linewidth=0.8) for x in marks.x]
        return lines[0]
    marker, height = _MARKS[marks.role]
    heights, place = [height] * len(marks.x), axes.get_xaxis_transform()
    return axes.plot(marks.x, heights, marker, color=colour, transform=place)[0]


def _heat_map(axes: Axes, heat: HeatMap) -> None:
    image = axes.imshow(heat.values, vmin=heat.ends[0], vmax=heat.ends[1], aspect="auto")
    axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)), label=heat.label)
    axes.grid(False)
    for axis in (axes.xaxis, axes.yaxis):
        _name_ticks(axis, [name.replace("$", r"\$") for name in heat.names])


def _name_ticks(axis: Axis, names: Sequence[str]) -> None:
    """Names at 0, 1, 2 and so on: only some if they are many, and slanted if they are long."""
    some = slice(None, None, math.ceil(len(names) / _MOST_NAMED) or 1)
    letters = len(names[some]) * max(map(len, names[some]), default=0)
    is_crowded = isinstance(axis, XAxis) and letters > _LETTERS_IN_A_ROW
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(range(len(names))[some], names[some], **slant if is_crowded else {})


def _frame_the_measurements(axes: Axes, curves: list[Curve]) -> None:
    """Theory that lies decades away from every measurement is cut off, lest it flatten them."""
    values = [curve.y[_positive(curve.y)] for curve in curves if curve.role == "measured"]
    if values and (measured := np.concatenate(values)).size:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, measured.min() / 300), min(high, measured.max() * 300))


def _positive(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values > 0)


def _cycle() -> list[str]:
    colours = rcParams["axes.prop_cycle"].by_key().get("color", [rcParams["text.color"]])
    return [to_hex(colour) for colour in colours]


def _colour(role: Role) -> str:
    """The colour of a curve that belongs to no series."""
    if role == "limit":
        return to_hex(rcParams["text.color"])
    return (2 * _cycle())[role == "predicted"]


def _looks(series: list[str]) -> dict[str, tuple[str, str]]:
    """The colour and the marker of each series."""
    colours = _cycle()
    if len(series) > len(colours):
        colours = [to_hex(c) for c in colormaps["turbo"](np.linspace(0.05, 0.95, len(series)))]
    return dict(zip(series, zip(colours, itertools.cycle("os^Dv"), strict=False), strict=False))


def _label_ticks(axis: Axis) -> None:
    """All the labels of a logarithmic axis have one form, so that they line up."""

    def label(value: float, _: int | None = None) -> str:
        low, high = sorted(axis.get_view_interval())
        if _PLAIN_TICKS[0] < low and high < _PLAIN_TICKS[1]:
            return f"{value:g}"
        mantissa, exponent = f"{value:e}".split("e")
        factor = "" if float(mantissa) == 1 else rf"{float(mantissa):g}{{\times}}"
        return rf"$\mathdefault{{{factor}10^{{{int(exponent)}}}}}$"

    def minor(value: float, _: int | None) -> str:
        low, high = sorted(axis.get_view_interval())
        decades, digit = math.log10(high / low), int(f"{value:e}"[0])
        is_bare = decades < 1.8 or math.floor(math.log10(high)) <= math.ceil(math.log10(low))
        return label(value) if decades < 0.5 or (is_bare and digit in (2, 5)) else ""

    axis.set_major_formatter(ticker.FuncFormatter(label))
    axis.set_minor_formatter(ticker.FuncFormatter(minor))
    # A minor tick is shorter, so its label needs more padding to stand in the same row.
    large, small = cast(Any, (axis.majorTicks[0], axis.minorTicks[0]))
    gap = large.get_tick_padding() - small.get_tick_padding()
    axis.set_tick_params("minor", pad=large.get_pad() + gap)
