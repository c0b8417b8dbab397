"""The largest values that a config may hold, which docs/configuration.md states."""

from nnrmt.errors import InputError
from nnrmt.reporting.record import leaves
from nnrmt.running.options import GROUPS, Config, defaults_of

_MOST = {
    **dict.fromkeys(["n", "n_test", "dim"], 1e9),
    **dict.fromkeys(["width", "widths"], 1e10),
    **dict.fromkeys(["trials", "study.splits", "data.components"], 1e5),
    **dict.fromkeys(["model.depth", "model.initialisations"], 1e4),
    "study.steps": 1e7,
}
_OF_ANY_NUMBER = 1e30  # whose tenth power float64 still holds
_LABELS = ("seed", "data.classes")  # which are no magnitudes


def require_within_limits(config: Config) -> None:
    """A plug-in's own arguments are its own affair."""
    ours = dict(config)
    for group in (group for group in GROUPS if "_target_" in config[group]):
        ours[group] = {key: config[group].get(key) for key in defaults_of(group, config[group])}
    for key, given in leaves(ours).items():
        most = _MOST.get(key, _OF_ANY_NUMBER)
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, int | float) and abs(value) > most and key not in _LABELS:
                raise InputError(f"{key}={value} is beyond the limit: give at most {most:g}.")
