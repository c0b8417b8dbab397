"""A config as the cases that it asks for: one, or one for each panel of a preset."""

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
from nnrmt.running import groups, recipes
from nnrmt.running.arguments import refuse_unknown
from nnrmt.running.limits import require_within_limits
from nnrmt.running.options import GROUPS, Config, base
from nnrmt.studies import MATRIX_FREE, NEED_TEST_ROWS
from nnrmt.studies.findings import Findings
from nnrmt.studies.memory import fits_densely
from nnrmt.studies.setup import Setup
from nnrmt.theory.approximations import KERNELS

_SIZES = ("n", "n_test", "dim", "width")


@dataclass(frozen=True)
class Case:
    """`keys` holds the values that set this panel apart from the others."""

    setup: Setup
    studies: dict[str, Callable[[Setup], Findings]]
    keys: Config


def cases_of(config: Config, overridden: Collection[str] = (), job: int = 0) -> list[Case]:
    """Every case, checked. `job` is the number of the sweep's worker, which picks its GPU."""
    if odd := [group for group in GROUPS if not isinstance(config.get(group), dict)]:
        raise InputError(f"{odd[0]}={config.get(odd[0])} is no option of that group: see --help.")
    blank = [k for k, value in leaves(config).items() if isinstance(value, str) and value == "???"]
    if unset := [key for key in base() if key not in config] + blank:
        raise InputError(f"{unset[0]} has no value: give it one, as in {unset[0]}=….")
    panels = leaves(config["panels"] or {})
    for key in panels:
        if clash := {key, key.split(".")[0]} & set(overridden):
            raise InputError(
                f"{clash.pop()} differs from panel to panel of this preset: use scale= to shrink "
                f"it, and panels.{key}=[…] or panels=null to take over."
            )
    counts = {len(values) if isinstance(values, list) else 0 for values in panels.values()}
    if len(counts) > 1 or 0 in counts:
        raise InputError(f"panels={panels} is not allowed: give lists that are all of one length.")
    changes = [
        dict(zip(panels, values, strict=True)) for values in zip(*panels.values(), strict=True)
    ]
    return [_case(config, change, job) for change in changes or [{}]]


def _case(config: Config, change: Config, job: int) -> Case:
    config = config | {group: dict(config[group]) for group in GROUPS}
    for key, value in change.items():
        group, _, name = key.rpartition(".")
        (config[group] if group in GROUPS else config)[name if group in GROUPS else key] = value
    refuse_unknown("", config, [*GROUPS, "experiment", *base()])
    _auto_or_flag("figures", config["figures"])
    require_within_limits(config)
    _shrink(config, positive("scale", config["scale"]))
    studies, sizes = groups.studies(config["study"]), _sizes(config)
    if not NEED_TEST_ROWS & set(studies):
        sizes["n_test"] = 0
    architecture = groups.architecture(config, _compute(config, job))
    setup = Setup(architecture, recipes.recipe(config["data"], config["test_data"]), **sizes)
    if (is_free := _auto_or_flag("matrix_free", config["matrix_free"])) is None:
        is_free = not all(fits_densely(name, setup) for name in MATRIX_FREE & set(studies))
    setup = replace(setup, is_matrix_free=is_free)
    return Case(setup, studies, {key: config.get(key, value) for key, value in change.items()})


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
        require_within_limits(config)


def device_of(name: Any, job: int = 0) -> torch.device:
    """Without an index, the workers of a sweep take the GPUs in turn."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(name)):
        raise InputError(f"device={name} is unknown: choose from auto, cpu, cuda, cuda:<index>.")
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or job % max(count, 1))
    if index >= count:
        raise InputError(f"device={name} needs a GPU, and torch sees {count}: use device=cpu.")
    return torch.device("cuda", index)
