"""Each config group as the object that it stands for. A key that nothing takes is refused."""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from nnrmt.activations import Activation, as_activation
from nnrmt.activations.builtin import BUILTIN
from nnrmt.config import Config, plugins
from nnrmt.data import sources
from nnrmt.data.files import read_file
from nnrmt.data.task import Recipe
from nnrmt.errors import InputError
from nnrmt.numerics.checks import finite, one_of, several
from nnrmt.numerics.entries import ENTRY_LAWS, Entries
from nnrmt.studies import STUDIES
from nnrmt.studies.models import Cnn, Custom, Mlp, Model, TwoLayer
from nnrmt.studies.report import Report

_MODELS: dict[str, Callable[..., Model]] = {"two_layer": TwoLayer, "mlp": Mlp, "cnn": Cnn}
_SHAPED = {
    "sphere": sources.Sphere,
    "anisotropic": sources.Anisotropic,
    "gaussian_mixture": sources.Mixture,
}


def studies(config: Config) -> dict[str, Callable[..., Report]]:
    """Each study, bound to those of the options that it takes."""
    names = several("study", config.get("name"), partial(one_of, names=STUDIES))
    taken = {name: _parameters(STUDIES[name], but=["setup"]) for name in names}
    refuse_unknown("study.", config, ["name", *(key for keys in taken.values() for key in keys)])
    return {name: partial(STUDIES[name], **_only(config, taken[name])) for name in names}


def activation(config: Config) -> Activation:
    own, rest = _split(config, ["normalize", "kinks"])
    if "kinks" in own:
        own["kinks"] = (
            several("activation.kinks", own["kinks"], finite) if own["kinks"] != [] else ()
        )
    if "_target_" in config:
        return Activation(plugins.activation_function(rest), **own)
    name = one_of("activation", rest.pop("name", None), BUILTIN)
    takes = _parameters(BUILTIN[name], but=["z"]) if inspect.isfunction(BUILTIN[name]) else []
    refuse_unknown("activation.", config, ["name", "normalize", *takes])
    if not rest and own.get("normalize", True) is True:
        return as_activation(name)
    own |= {key: finite(f"activation.{key}", value) for key, value in rest.items()}
    return Activation(name, **own)


def entries(group: str, config: Config) -> Entries:
    mixed = config.get("name") == "gaussian_rademacher"
    refuse_unknown(f"{group}.", config, ["name", "variance", *["gaussian_share"] * mixed])
    try:
        return Entries(**config)
    except InputError as error:
        raise InputError(f"{group}.{error}") from None


def model(config: Config) -> Model:
    if "_target_" in config:
        own, rest = _split(config, _parameters(Custom, but=["factory", "arguments"]))
        factory, arguments = plugins.resolve("model", rest)
        return Custom(factory=factory, arguments=arguments, **own)
    return _call("model", _MODELS[one_of("model", config.get("name"), _MODELS)], config)


def data(config: Config) -> Recipe:
    shared = _parameters(Recipe, but=["source"])
    recipe, rest = _split(config, shared)
    name = "custom" if "_target_" in config else config.get("name")
    one_of("data", name, [*ENTRY_LAWS, *_SHAPED, "digits", "file", "custom"])
    if name in ENTRY_LAWS:
        refuse_unknown("data.", config, ["name", "variance", "gaussian_share", *shared])
        return Recipe(sources.Synthetic(entries("data", rest)), **recipe)
    if name in _SHAPED:
        return Recipe(_call("data", _SHAPED[name], rest, shared, but=["entries"]), **recipe)

    chosen = rest.pop("classes", None)
    classes = None if chosen is None else several("data.classes", chosen, lambda key, label: label)
    if name == "custom":
        return Recipe(sources.Recorded.of(plugins.build("data", rest), classes), **recipe)
    if name == "digits":
        images, digits = _call("data", sources.digits, rest, [*shared, "classes"])
        return Recipe(sources.Recorded(images, digits, classes), **recipe)
    file = _call("data", read_file, rest, [*shared, "classes"])
    notes = tuple(f"In {rest['path']}: {note}" for note in file.notes)
    return Recipe(sources.Recorded(file.x, file.y, classes, notes), **recipe)


def refuse_unknown(prefix: str, config: Config, known: Collection[str]) -> None:
    if (key := next((key for key in config if key not in known), None)) is not None:
        raise InputError(
            f"{prefix}{key}={config[key]} sets an unknown key: "
            f"choose from {', '.join(prefix + name for name in dict.fromkeys(known))}."
        )


def _call(
    group: str,
    function: Callable[..., Any],
    config: Config,
    also: Iterable[str] = (),
    but: Collection[str] = (),
) -> Any:
    takes = _parameters(function, but)
    refuse_unknown(f"{group}.", config, ["name", *takes, *also])
    return function(**_only(config, takes))


def _parameters(function: Callable[..., Any], but: Collection[str]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in but]


def _only(config: Config, keys: Collection[str]) -> Config:
    return {key: value for key, value in config.items() if key in keys}


def _split(config: Config, keys: Collection[str]) -> tuple[Config, Config]:
    return _only(config, keys), _only(config, set(config) - set(keys))
