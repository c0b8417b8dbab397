"""The two keys that presets use: `panels` repeats a run, and `figure` draws its panels as one."""

from collections.abc import Collection, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

import pandas as pd

from nnrmt.errors import InputError
from nnrmt.numerics.checks import finite, flag, whole
from nnrmt.reporting.folders import FIGURE_NAME
from nnrmt.reporting.record import WITHOUT_EFFECT, leaves
from nnrmt.running.config import CHOICES, Config
from nnrmt.running.groups import refuse_unknown
from nnrmt.studies.charts import Figure, Panel, trend_panel
from nnrmt.studies.findings import describe

_SAME_EXPERIMENT = (
    *("experiment", "scale", "trials", "seed"),
    *("device", "precision", "backend", *WITHOUT_EFFECT),
)


def panel_changes(given: Any, overridden: Collection[str]) -> list[Config]:
    """The values that set each panel apart, by their dotted keys. Without panels there is one."""
    if not isinstance(given, dict | None):
        raise InputError(
            f"panels={given} is not allowed: give a list for each key, as in panels.n=[100,200]."
        )
    panels = leaves(given or {})
    for key in panels:
        if key in CHOICES:
            raise InputError(f"panels.{key} is not allowed: sweep with -m {key}=a,b.")
        if clash := {key, key.split(".")[0]} & set(overridden):
            raise InputError(
                f"{clash.pop()} differs from panel to panel of this preset: use scale= to shrink "
                f"it, and panels.{key}=[…] or panels=null to take over."
            )
    counts = {len(values) if isinstance(values, list) else 0 for values in panels.values()}
    if len(counts) > 1 or 0 in counts:
        raise InputError(f"panels={panels} is not allowed: give lists that are all of one length.")
    rows = zip(*panels.values(), strict=True)
    return [dict(zip(panels, values, strict=True)) for values in rows] or [{}]


@dataclass(frozen=True)
class Trend:
    """A quantity against the column `x`, on one pair of axes for each value of `split`.

    `where` keeps only the rows that have these values, or one of a list, in those columns.
    """

    quantity: str
    x: str = "width"
    series: Sequence[str] = ("kernel", "ridge")
    split: str | None = None
    where: Config | None = None
    x_label: str | None = None
    log_x: bool = True
    log_y: bool = True
    y_range: Sequence[float] | None = None

    @classmethod
    def of(cls, given: Any) -> "Trend":
        """An item of `figure.trends`, checked."""
        trend = cls(**_keys_of(cls, "figure.trends", given, "[{quantity: test_error}]"))
        for key in ("quantity", "x", "split", "x_label"):
            value = getattr(trend, key)
            if not isinstance(value, str) and (value is not None or key in ("quantity", "x")):
                raise InputError(f"figure.trends.{key}={value} is not allowed: give a name.")
        if not isinstance(trend.where, dict | None):
            raise InputError(f"figure.trends.where={trend.where} is not allowed: give {{rank: 1}}.")
        for key in ("log_x", "log_y"):
            flag(f"figure.trends.{key}", getattr(trend, key))
        if (ends := trend.y_range) is not None:
            ends = [
                finite("figure.trends.y_range", y) for y in _list("figure.trends.y_range", ends)
            ]
            if len(ends) != 2:
                raise InputError(f"figure.trends.y_range={ends} is not allowed: give [low,high].")
        return replace(trend, series=list(map(str, _list("figure.trends.series", trend.series))))

    def panels(self, table: pd.DataFrame) -> list[Panel]:
        rows = table[table.quantity == self.quantity]
        for key, values in (self.where or {}).items():
            kept = values if isinstance(values, list) else [values]
            rows = rows[rows[key].isin(kept)] if key in rows else rows[:0]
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
class JointFigure:
    """The `trends` if there are any, or else each panel's own main figure, side by side."""

    name: str
    columns: int = 3
    titles: Sequence[str] = ()
    trends: Sequence[Trend] = ()

    @classmethod
    def of(cls, given: Any, overridden: Collection[str]) -> "JointFigure":
        """The key `figure`, checked.

        Written titles and labels describe the preset as it is, so most overrides void them.
        """
        if given is True:
            raise InputError(
                "figure=true is not allowed: did you mean figures=true? `figure` joins the panels "
                "of a preset, as in figure.name=joined."
            )
        figure = cls(**_keys_of(cls, "figure", given, "{name: joined}"))
        if figure.name is None or not FIGURE_NAME.fullmatch(name := str(figure.name)):
            raise InputError(f"figure.name={figure.name} is a file name: use letters and _.")
        titles = list(map(str, _list("figure.titles", figure.titles)))
        trends = list(map(Trend.of, _list("figure.trends", figure.trends)))
        if not all(key in _SAME_EXPERIMENT or key.startswith("figure.") for key in overridden):
            titles, trends = [], [replace(trend, x_label=None) for trend in trends]
        return cls(name, whole("figure.columns", figure.columns), titles, trends)

    def draw(self, table: pd.DataFrame, mains: list[tuple[Config, Figure]]) -> Figure:
        panels = [panel for trend in self.trends for panel in trend.panels(table)]
        for index, (keys, figure) in enumerate([] if panels else mains):
            title = self.titles[index] if len(self.titles) == len(mains) else describe(keys)
            for panel in figure.panels:
                own = panel.title if len(figure.panels) > 1 or not title else ""
                panels.append(replace(panel, title="\n".join(filter(None, [own, title]))))
        return Figure(panels, self.columns)


def _keys_of(record: type, key: str, given: Any, example: str) -> Config:
    """The value of `key`, if it holds the fields that the dataclass needs and no others."""
    needed = [field.name for field in fields(record) if field.default is MISSING]
    if isinstance(given, dict):
        refuse_unknown(f"{key}.", given, [field.name for field in fields(record)])
    if not isinstance(given, dict) or not given.keys() >= set(needed):
        raise InputError(f"{key}={given} has no {needed[0]}: give one, as in {key}={example}.")
    return given


def _list(key: str, given: Any) -> Sequence[Any]:
    if not isinstance(given, list | tuple | None):
        raise InputError(f"{key}={given} is not allowed: give a list, in [ ].")
    return given or []
