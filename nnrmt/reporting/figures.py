"""Lays out the figures that studies describe, for a file or for a notebook."""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib import figure, rcParams
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties

from nnrmt.reporting.panels import AS_TEXT, Legend, draw
from nnrmt.reporting.style import Style
from nnrmt.studies.charts import Figure

_PANEL_EMS = (29.6, 22.0)  # a panel's size, in units of the font's
_LEGEND_EMS = 2.5
_LETTERS_AN_EM = 1.56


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
            text.set(**AS_TEXT)


def _columns_inside(legend: Legend) -> int:
    return 1 + (len(legend) > 8)
