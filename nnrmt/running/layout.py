"""The `figure` key: one figure for all the panels of a preset."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace

import pandas as pd

from nnrmt.errors import InputError
from nnrmt.numerics.checks import whole
from nnrmt.reporting.record import WITHOUT_EFFECT
from nnrmt.running.arguments import refuse_unknown
from nnrmt.running.options import Config
from nnrmt.studies.charts import Figure, Panel, describe, trend_panel

_SAME_EXPERIMENT = (
    *("experiment", "scale", "trials", "seed"),
    *("device", "precision", "backend", *WITHOUT_EFFECT),
)


@dataclass(frozen=True)
class Trend:
    """A quantity against the column `x`, on one pair of axes for each value of `split`."""

    quantity: str
    x: str = "width"
    series: Sequence[str] = ("kernel", "ridge")
    split: str | None = None
    x_label: str | None = None
    log_x: bool = True
    log_y: bool = True
    y_range: Sequence[float] | None = None

    def panels(self, table: pd.DataFrame) -> list[Panel]:
        rows = table[table.quantity == self.quantity]
        if rows.empty or not {self.x, *self.series, self.split or "study"} <= set(rows):
            return []  # an override has taken away what it shows
        parts = rows.groupby(self.split, sort=False) if self.split else [(None, rows)]
        return [
            replace(
                trend_panel(
                    part, self.quantity, self.x, self.series, log_x=self.log_x, log_y=self.log_y
                ),
                title=describe({self.split: value}) if self.split else "",
                x_label=self.x_label or self.x,
                y_range=self.y_range,
            )
            for value, part in parts
        ]


@dataclass(frozen=True)
class Layout:
    """The `trends` if there are any, or else each case's own main figure, side by side."""

    name: str
    columns: int = 3
    titles: Sequence[str] = ()
    trends: Sequence[Trend] = ()

    @classmethod
    def of(cls, config: Config, overridden: Collection[str]) -> "Layout":
        """Written titles and labels describe the preset as it is, so most overrides void them."""
        refuse_unknown("figure.", config, [field.name for field in fields(cls)])
        if not re.fullmatch(r"\w[\w.-]{0,99}", str(config.get("name", ""))):
            raise InputError(f"figure.name={config.get('name')} is a file name: use letters and _.")
        for trend in config.get("trends", ()):
            refuse_unknown("figure.trends.", trend, [field.name for field in fields(Trend)])
        trends = [Trend(**trend) for trend in config.get("trends", ())]
        columns = whole("figure.columns", config.get("columns", 3))
        if all(key in _SAME_EXPERIMENT or key.startswith("figure.") for key in overridden):
            return cls(str(config["name"]), columns, config.get("titles", ()), trends)
        return cls(str(config["name"]), columns, (), [replace(t, x_label=None) for t in trends])

    def draw(self, table: pd.DataFrame, mains: list[tuple[Config, Figure]]) -> Figure:
        panels = [panel for trend in self.trends for panel in trend.panels(table)]
        for index, (keys, figure) in enumerate([] if panels else mains):
            title = self.titles[index] if len(self.titles) == len(mains) else describe(keys)
            for panel in figure.panels:
                own = panel.title if len(figure.panels) > 1 or not title else ""
                panels.append(replace(panel, title="\n".join(filter(None, [own, title]))))
        return Figure(panels, self.columns)
