"""The config groups as the objects that they stand for: studies, a network and a task's recipe."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import pandas as pd
from torch import nn

from nnrmt.activations import Activation
from nnrmt.activations.activation import BUILTIN
from nnrmt.architectures import Architecture, Cnn, Compute, Factory, Fixed, Mlp, TwoLayer
from nnrmt.data import sources
from nnrmt.data.files import read_file, read_frame
from nnrmt.data.sources import Recorded
from nnrmt.data.task import Recipe
from nnrmt.errors import InputError
from nnrmt.numerics.checks import finite, one_of, several, unknown_key
from nnrmt.numerics.randomness import ENTRY_LAWS, Entries
from nnrmt.running import plugins
from nnrmt.running.config import Config, defaults_of
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import STUDIES


def _parameters(function: Callable[..., Any], but: Collection[str]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in but]


_ARCHITECTURES = {kind.name: kind for kind in (TwoLayer, Mlp, Cnn)}
_SHAPED = {
    "sphere": sources.Sphere,
    "anisotropic": sources.Anisotropic,
    "gaussian_mixture": sources.Mixture,
}
_OF_A_RECIPE = _parameters(Recipe, but=["source", "test", "most_rows"])
_OF_A_FRAME = _parameters(read_frame, but=["frame", "labelled"])
_OF_A_FILE = _parameters(read_file, but=["path"])

Classes = Sequence[object] | None


def studies(config: Config) -> dict[str, Callable[..., Findings]]:
    """Each study, bound to those of the keys that it takes."""
    names = several("study", config.get("name"), partial(one_of, names=STUDIES))
    config = defaults_of("study", config) | config
    taken = {name: _parameters(STUDIES[name].function, but=["setup"]) for name in names}
    refuse_unknown("study.", config, ["name", *(key for keys in taken.values() for key in keys)])
    return {name: partial(STUDIES[name].function, **_only(config, taken[name])) for name in names}


def architecture(config: Config, compute: Compute) -> Architecture:
    sigma, weights = _activation(config["activation"]), _entries("weights", config["weights"])
    shared: Config = {"activation": sigma, "weights": weights, "compute": compute}
    defaults = defaults_of("model", config["model"])
    model = defaults | config["model"]
    if "_target_" not in model:
        kind = _ARCHITECTURES[one_of("model", model.get("name"), _ARCHITECTURES)]
        return _call("model", kind, model, **shared)
    own, rest = _split(model, defaults.keys() - {"_target_"})
    target, arguments = plugins.resolve("model", rest)
    if isinstance(target, nn.Module):
        refuse_unknown("model.", arguments, own)
        return Fixed(module=target, **own, **shared)
    return Factory(factory=target, arguments=arguments, **own, **shared)


def _entries(group: str, config: Config) -> Entries:
    mixed = config.get("name") == "gaussian_rademacher"
    refuse_unknown(f"{group}.", config, ["name", "variance", *["gaussian_share"] * mixed])
    try:
        return Entries(**config)
    except InputError as error:
        raise InputError(f"{group}.{error}") from None


def _activation(config: Config) -> Activation:
    own, rest = _split(config, ["normalize", "kinks"])
    if "kinks" in own:
        is_empty = isinstance(own["kinks"], list) and not own["kinks"]
        own["kinks"] = () if is_empty else several("activation.kinks", own["kinks"], finite)
    if "_target_" in config:
        function = plugins.activation_function(rest)
        if not isinstance(function, Activation):
            return Activation(function, **own)
        if own.get("kinks") or (function.normalize and own.get("normalize") is False):
            raise InputError("an Activation has its own normalize and kinks: set them in it.")
        return function
    name = one_of("activation", rest.pop("name", None), BUILTIN)
    takes = _parameters(BUILTIN[name], but=["z"]) if inspect.isfunction(BUILTIN[name]) else []
    refuse_unknown("activation.", config, ["name", "normalize", *takes])
    own |= {key: finite(f"activation.{key}", value) for key, value in rest.items()}
    return Activation(name, **own)


def recipe(config: Config, test_data: Any) -> Recipe:
    common, rest = _split(config, _OF_A_RECIPE)
    name = "custom" if "_target_" in config else config.get("name")
    one_of("data", name, [*ENTRY_LAWS, *_SHAPED, "digits", "file", "custom"])
    if name in (*ENTRY_LAWS, *_SHAPED):
        if test_data is not None:
            raise InputError(f"data={name} draws its own test rows: leave test_data out.")
        if name in _SHAPED:
            return Recipe(_call("data", _SHAPED[name], rest, _OF_A_RECIPE, ["entries"]), **common)
        refuse_unknown("data.", config, ["name", "variance", "gaussian_share", *_OF_A_RECIPE])
        return Recipe(sources.Synthetic(_entries("data", rest)), **common)

    chosen = rest.pop("classes", None)
    classes = None if chosen is None else several("data.classes", chosen, _label)
    test = _test_source(test_data, rest, classes)
    make: Callable[..., Recipe] = partial(Recipe, test=test, **common)
    if name == "digits":
        images, digits = _call("data", sources.digits, rest, [*_OF_A_RECIPE, "classes"])
        return make(Recorded(images, digits, classes))
    if name == "file":
        return make(_from_file(rest, classes))
    if isinstance(rest["_target_"], str):
        return make(Recorded.of(plugins.build("data", rest), classes))
    refuse_unknown("data.", rest, ["_target_", *_OF_A_FRAME, *_OF_A_RECIPE, "classes"])
    return make(_from_python(rest["_target_"], rest, classes), most_rows=None)


def _label(key: str, value: Any) -> str | float:
    if not isinstance(value, str | int | float):
        raise InputError(f"{key}={value} is no label: give a list of numbers or words.")
    return value


def _test_source(given: Any, config: Config, classes: Classes) -> Recorded | None:
    """The test data, which is read with the keys of `data`, so the two must be laid out alike."""
    if not isinstance(given, str):
        return None if given is None else _from_python(given, config, classes)
    if config.get("label_path") is not None:
        raise InputError(
            "test_data cannot share data.label_path: keep the labels in each file of samples."
        )
    return _from_file(_only(config, _OF_A_FILE) | {"path": given}, classes)


def _from_file(config: Config, classes: Classes) -> Recorded:
    file = _call("data", read_file, config, [*_OF_A_RECIPE, "classes"])
    notes = tuple(f"In {config['path']}: {note}" for note in file.notes)
    return Recorded(file.x, file.y, classes, notes, file.first_index)


def _from_python(given: Any, config: Config, classes: Classes) -> Recorded:
    first, *labels = given if isinstance(given, tuple | list) and given else [given]
    if not isinstance(first, pd.DataFrame):
        return Recorded.of(given, classes)
    frame = read_frame(first, labelled=bool(labels), **_only(config, _OF_A_FRAME))
    if frame.y is not None and labels:
        raise InputError("data.label_column and the pair's second item both give the labels.")
    labels = labels if frame.y is None else [frame.y]
    return Recorded.of((frame.x, *labels), classes, frame.notes)


def refuse_unknown(prefix: str, config: Config, known: Collection[str]) -> None:
    if (key := next((key for key in config if key not in known), None)) is not None:
        raise unknown_key(f"{prefix}{key}", config[key], [prefix + name for name in known])


def _call(
    group: str,
    function: Callable[..., Any],
    config: Config,
    also: Iterable[str] = (),
    but: Collection[str] = (),
    **given: Any,
) -> Any:
    """Call a function with a group's keys as its arguments, and refuse a key that nothing takes.

    `also` are keys that something else takes, and `but` are parameters that are no keys.
    """
    takes = _parameters(function, [*but, *given])
    refuse_unknown(f"{group}.", config, ["name", *takes, *also])
    return function(**_only(config, takes), **given)


def _only(config: Config, keys: Collection[str]) -> Config:
    return {key: value for key, value in config.items() if key in keys}


def _split(config: Config, keys: Collection[str]) -> tuple[Config, Config]:
    return _only(config, keys), _only(config, set(config) - set(keys))
