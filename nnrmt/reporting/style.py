"""The look of saved figures: the keys `style` and `figure_size`."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of, positive

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_OURS = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.prop_cycle": f"cycler(color={_COLOURS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "figure.figsize": (4.8, 3.5),
    "savefig.dpi": 150,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.usetex": False,
}
_LEAST_INCHES, _MOST_INCHES = 1, 50


@dataclass(frozen=True)
class Style:
    """sheets: matplotlib styles, by name or path, which go on top of ours. size: in inches."""

    sheets: tuple[str, ...] = ()
    size: tuple[float, float] | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any], cwd: Path) -> "Style":
        """Style files are looked for in `cwd`."""
        given, size = config.get("style"), config.get("figure_size")
        names = [] if given is None else given if isinstance(given, list) else [given]
        sheets = tuple(_sheet(str(name), cwd) for name in names)
        return cls(sheets, None if size is None else _inches(size))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        from matplotlib import style

        with style.context([_OURS, *self.sheets]):
            yield


def _sheet(name: str, cwd: Path) -> str:
    from matplotlib import style  # it takes half a second to load

    path = cwd / (Path(name).expanduser() if name.startswith("~/") else name)
    if path.suffix != ".mplstyle":
        return one_of("style", name, ["default", *(s for s in style.available if s[0] != "_")])
    if not path.is_file():
        raise InputError(f"style={name} is not there: give the path of an .mplstyle file.")
    return str(path)


def _inches(size: Any) -> tuple[float, float]:
    sides = [positive("figure_size", side) for side in size] if isinstance(size, list) else []
    if len(sides) != 2 or not _LEAST_INCHES <= min(sides) <= max(sides) <= _MOST_INCHES:
        raise InputError(
            f"figure_size={size} is not allowed: give [width,height], each from {_LEAST_INCHES} "
            f"to {_MOST_INCHES} inches."
        )
    return sides[0], sides[1]
