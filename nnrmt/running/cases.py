"""A config, checked, as the cases that it asks for: one, or one for each panel of a preset."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from nnrmt.architectures import Compute
from nnrmt.errors import InputError
from nnrmt.numerics.checks import flag, non_negative, one_of, positive, several, whole
from nnrmt.numerics.products import BACKENDS, PRECISIONS, resolve_backend
from nnrmt.reporting.record import leaves
from nnrmt.running import groups
from nnrmt.running.config import CHOICES, GROUPS, Config, base, defaults_of
from nnrmt.running.groups import refuse_unknown
from nnrmt.running.presets import panel_changes
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import STUDIES, Setup
from nnrmt.theory.wang_zhu import KERNELS

_SIZES = ("n", "n_test", "dim", "width")
# The largest values that a config may hold, which docs/configuration.md states.
_MOST = {
    **dict.fromkeys(["n", "n_test", "dim"], 1e9),
    **dict.fromkeys(["width", "widths"], 1e10),
    **dict.fromkeys(["trials", "data.components"], 1e5),
    **dict.fromkeys(["model.depth", "model.initialisations"], 1e4),
    **{f"study.{key}": most for each in STUDIES.values() for key, most in each.limits.items()},
}
_OF_ANY_NUMBER = 1e30  # whose tenth power float64 still holds
_LABELS = ("seed", "data.classes")  # which are no magnitudes


@dataclass(frozen=True)
class PanelRun:
    """One setup with its studies. `keys` holds the values that set this panel apart."""

    setup: Setup
    studies: dict[str, Callable[[Setup], Findings]]
    keys: Config


def cases_of(config: Config, overridden: Collection[str] = (), job: int = 0) -> list[PanelRun]:
    """Every case, checked. `job` is the number of the sweep's worker, which picks its GPU."""
    if odd := [group for group in GROUPS if not isinstance(config.get(group), dict)]:
        raise InputError(f"{odd[0]}={config.get(odd[0])} is no option of that group: see --help.")
    blank = [k for k, value in leaves(config).items() if isinstance(value, str) and value == "???"]
    if unset := [key for key in base() if key not in config] + blank:
        raise InputError(f"{unset[0]} has no value: give it one, as in {unset[0]}=….")
    changes = panel_changes(config["panels"], overridden)
    return [_case(config, change, overridden, job) for change in changes]


def _case(config: Config, change: Config, overridden: Collection[str], job: int) -> PanelRun:
    config = config | {group: dict(config[group]) for group in GROUPS}
    for key, value in change.items():
        group, _, name = key.rpartition(".")
        (config[group] if group in GROUPS else config)[name if group in GROUPS else key] = value
    refuse_unknown("", config, [*CHOICES, *base()])
    _auto_or_flag("figures", config["figures"])
    _require_within_limits(config)
    _shrink(config, positive("scale", config["scale"]))
    studies, sizes = groups.studies(config["study"]), _sizes(config)
    declared = [STUDIES[name] for name in studies]
    if not any(study.takes_test_rows for study in declared):
        sizes["n_test"] = 0
    architecture = groups.architecture(config, _compute(config, job))
    recipe = groups.recipe(config["data"], config["test_data"])
    if all(study.spares_training_rows for study in declared if study.takes_test_rows):
        recipe = replace(recipe, holds_back="n_test" in overridden)
    setup = Setup(architecture, recipe, **sizes)
    if (is_free := _auto_or_flag("matrix_free", config["matrix_free"])) is None:
        is_free = any(each.can_be_matrix_free and not each.fits_densely(setup) for each in declared)
    is_alone = not (config["panels"] or config["figure"])  # a preset's figure is made in the run
    setup = replace(setup, is_matrix_free=is_free, defers_figures=is_alone)
    return PanelRun(setup, studies, {key: config.get(key, value) for key, value in change.items()})


def _sizes(config: Config) -> Config:
    def optional(key: str, check: Callable[[str, Any], Any]) -> Any:
        return None if config[key] is None else check(key, config[key])

    return {
        "n": optional("n", whole),
        "n_test": optional("n_test", partial(whole, least=0)),
        "dim": optional("dim", whole),
        "width": whole("width", config["width"]),
        "widths": optional("widths", partial(several, check=whole)),
        "ridges": several("ridges", config["ridges"], non_negative),
        "trials": whole("trials", config["trials"], least=0),
        "seed": whole("seed", config["seed"], least=0),
    }


def _compute(config: Config, job: int) -> Compute:
    device, backend = (
        device_of(config["device"], job),
        one_of("backend", config["backend"], BACKENDS),
    )
    return Compute(
        kernels=several("kernels", config["kernels"], partial(one_of, names=KERNELS)),
        device=device,
        precision=one_of("precision", config["precision"], ("auto", *PRECISIONS)),
        backend=resolve_backend(backend) if device.type == "cpu" else backend,
        is_thorough=one_of("theory", config["theory"], ("full", "cheap")) == "full",
        progress=flag("progress", config["progress"]),
        memory=positive("memory", config["memory"]),
    )


def _auto_or_flag(key: str, value: Any) -> bool | None:
    if not isinstance(value, bool) and value not in ("auto", None):
        raise InputError(f"{key}={value} is unknown: choose from auto, true, false.")
    return value if isinstance(value, bool) else None


def _shrink(config: Config, scale: float) -> None:
    def scaled(key: str, size: Any) -> int:
        return max(round(whole(key, size) * scale), 2)

    if scale != 1:
        config |= {key: scaled(key, config[key]) for key in _SIZES if config[key]}
        if config["widths"] is not None:
            config["widths"] = several("widths", config["widths"], scaled)
        _require_within_limits(config)


def device_of(name: Any, job: int = 0) -> torch.device:
    """The named device. Without an index, the workers of a sweep take the GPUs in turn."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(name)):
        raise InputError(f"device={name} is unknown: choose from auto, cpu, cuda, cuda:<index>.")
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or job % max(count, 1))
    if index >= count:
        raise InputError(f"device={name} needs a GPU, and torch sees {count}: use device=cpu.")
    return torch.device("cuda", index)


def _require_within_limits(config: Config) -> None:
    """Refuse a number beyond its limit. A plug-in's arguments are its own affair."""
    ours = dict(config)
    for group in (group for group in GROUPS if "_target_" in config[group]):
        ours[group] = {key: config[group].get(key) for key in defaults_of(group, config[group])}
    for key, given in leaves(ours).items():
        most = _MOST.get(key, _OF_ANY_NUMBER)
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, int | float) and abs(value) > most and key not in _LABELS:
                raise InputError(f"{key}={value} is beyond the limit: give at most {most:g}.")
