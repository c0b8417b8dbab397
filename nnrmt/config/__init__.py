"""From a composed config to the plain arguments of the studies."""

from pathlib import Path
from typing import Any

Config = dict[str, Any]

# A wheel holds the two folders inside the package, and a checkout holds them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
_HOME = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF, EXPERIMENTS = _HOME / "conf", _HOME / "experiments"
GROUPS = ("study", "activation", "weights", "model", "data")


def options(group: str) -> dict[str, Path]:
    """The files of a config group, or of the presets, by name."""
    folder = EXPERIMENTS if group == "experiment" else CONF / group
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
