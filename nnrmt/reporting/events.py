"""TensorBoard events, built in memory so that they can be written as whole files."""

import io
import re
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary as summaries

from nnrmt.reporting.results import cell_of
from nnrmt.studies.charts import ROLES
from nnrmt.studies.findings import own_keys

_WITHOUT_WIDTH = "size", "layer"  # axes of studies that run at one width


class Events:
    """Tags read study/kernel/quantity[/key=value…]/role, and hold the mean over the trials.

    TensorBoard gives a colour to a run and not to a tag. So the custom charts take the theory from
    two further runs, predicted/ and limit/, where it has the tag …/theory.
    """

    def __init__(self, runs: Iterable[str]) -> None:
        """`runs` get a file even if nothing is added to them, which clears what they showed."""
        self._buffers: dict[str, io.BytesIO] = {}
        for run in runs:
            self._start(run)

    def by_run(self) -> dict[str, bytes]:
        """Each file's content, by the folder that it goes in: "" is the run's own."""
        return {run: buffer.getvalue() for run, buffer in self._buffers.items()}

    def add_table(self, table: pd.DataFrame, headlines: Mapping[str, Sequence[str]]) -> None:
        """Add each quantity's three roles, and a custom chart that shows them together.

        TensorBoard opens on the first tags in the alphabet, and makes them the HParams columns.
        So the measurements of each study's headline quantities appear once more, under brief/.
        """
        layout: dict[str, dict[str, list[object]]] = defaultdict(dict)
        curves_first = sorted(_series(table), key=lambda series: len(series[1]) == 1)
        for (study, kernel, *rest), means in curves_first:
            name = "/".join([study, kernel, *rest])
            roles = [role for role in ROLES if np.isfinite(means[role]).any()]
            for role in roles:
                self._add_curve(f"{name}/{role}", means[role])
                if role != "measured":
                    self._add_curve(f"{name}/theory", means[role], run=role)
            if rest[0] in headlines[study]:
                self._add_curve(f"brief/{name}", means.measured)
            patterns = [f"^{re.escape(name)}/{end}$" for end in ("measured", "theory")]
            layout[f"{study}/{kernel}"][", ".join(rest)] = ["Multiline", patterns]
        self._add(summaries.custom_scalars(layout))

    def add_histogram(self, tag: str, values: np.ndarray, step: int) -> None:
        self._add(summaries.histogram(tag, values.ravel(), bins=60), step)

    def add_png(self, tag: str, png: bytes) -> None:
        width, height = struct.unpack(">II", png[16:24])
        image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=png)
        self._add(Summary(value=[Summary.Value(tag=tag, image=image)]))

    def add_card(self, tag: str, sections: Mapping[str, str]) -> None:
        """Each section is an indented block, in which neither Markdown nor HTML is read."""
        blocks = (
            f"### {title}\n\n" + "\n".join(f"    {line}" for line in text.splitlines())
            for title, text in sections.items()
        )
        self._add(summaries.text(tag, "\n\n".join(blocks)))

    def add_hparams(self, values: Mapping[str, object]) -> None:
        """Only the session's start and end. TensorBoard then finds every run's metrics itself."""
        _, start, end = summaries.hparams({key: cell_of(v) for key, v in values.items()}, {})
        self._add(start)
        self._add(end)

    def _add_curve(self, tag: str, values: pd.Series, run: str = "") -> None:
        for step, value in values[np.isfinite(values)].items():
            self._add(Summary(value=[Summary.Value(tag=tag, simple_value=value)]), int(step), run)

    def _add(self, summary: Summary, step: int = 0, run: str = "") -> None:
        if run not in self._buffers:
            self._start(run)
        self._write(Event(step=step, summary=summary), run)

    def _start(self, run: str) -> None:
        self._buffers[run] = io.BytesIO()
        self._write(Event(file_version="brain.Event:2"), run)
        for _ in range(2):  # at any start but the first, TensorBoard forgets what came before
            self._write(Event(session_log=SessionLog(status=SessionLog.START)), run)

    def _write(self, event: Event, run: str) -> None:
        event.wall_time = time.time()
        RecordWriter(self._buffers[run]).write(event.SerializeToString())


def _series(table: pd.DataFrame) -> Iterator[tuple[list[str], pd.DataFrame]]:
    """The parts of each tag, with its means by step: the step, size, rank, depth or width."""
    own = own_keys(table)
    layers = table.layer.dropna().unique() if "layer" in table else ()
    depths = {name: depth for depth, name in enumerate(layers, 1)}
    for name, rows in table.groupby(["study", "kernel", "quantity"], sort=False):
        filled = [key for key in ["width", "ridge", "step", *own] if rows[key].notna().any()]
        axis = next(
            (key for key in ("step", "size", "rank", "layer", "width") if key in filled), None
        )
        apart = [
            key for key in filled if key != axis and (key != "width" or axis not in _WITHOUT_WIDTH)
        ]
        groups = rows.groupby(apart, sort=False, dropna=False) if apart else [((), rows)]
        for values, group in groups:
            pairs = zip(apart, values, strict=True)
            parts = [f"{key}={cell_of(value)}" for key, value in pairs if not pd.isna(value)]
            steps = group[axis] if axis else np.zeros(len(group))
            steps = group.layer.map(depths) if axis == "layer" else steps
            yield [*name, *parts], group.groupby(steps)[list(ROLES)].mean()
