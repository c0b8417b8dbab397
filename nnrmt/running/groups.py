"""The groups `study`, `activation`, `weights` and `model` as the objects that they stand for."""

import inspect
from collections.abc import Callable
from functools import partial

from torch import nn

from nnrmt.activations import Activation
from nnrmt.activations.builtin import BUILTIN
from nnrmt.architectures import Architecture, Cnn, Compute, Factory, Fixed, Mlp, TwoLayer
from nnrmt.errors import InputError
from nnrmt.numerics.checks import finite, one_of, several
from nnrmt.numerics.entries import Entries
from nnrmt.running import plugins
from nnrmt.running.arguments import call, only, parameters, refuse_unknown, split
from nnrmt.running.options import Config, defaults_of
from nnrmt.studies import STUDIES
from nnrmt.studies.findings import Findings

_ARCHITECTURES = {kind.name: kind for kind in (TwoLayer, Mlp, Cnn)}


def studies(config: Config) -> dict[str, Callable[..., Findings]]:
    """Each study, bound to those of the keys that it takes."""
    names = several("study", config.get("name"), partial(one_of, names=STUDIES))
    config = defaults_of("study", config) | config
    taken = {name: parameters(STUDIES[name], but=["setup"]) for name in names}
    refuse_unknown("study.", config, ["name", *(key for keys in taken.values() for key in keys)])
    return {name: partial(STUDIES[name], **only(config, taken[name])) for name in names}


def architecture(config: Config, compute: Compute) -> Architecture:
    sigma, weights = _activation(config["activation"]), entries("weights", config["weights"])
    shared: Config = {"activation": sigma, "weights": weights, "compute": compute}
    defaults = defaults_of("model", config["model"])
    model = defaults | config["model"]
    if "_target_" not in model:
        kind = _ARCHITECTURES[one_of("model", model.get("name"), _ARCHITECTURES)]
        return call("model", kind, model, **shared)
    own, rest = split(model, defaults.keys() - {"_target_"})
    target, arguments = plugins.resolve("model", rest)
    if isinstance(target, nn.Module):
        refuse_unknown("model.", arguments, own)
        return Fixed(module=target, **own, **shared)
    return Factory(factory=target, arguments=arguments, **own, **shared)


def entries(group: str, config: Config) -> Entries:
    mixed = config.get("name") == "gaussian_rademacher"
    refuse_unknown(f"{group}.", config, ["name", "variance", *["gaussian_share"] * mixed])
    try:
        return Entries(**config)
    except InputError as error:
        raise InputError(f"{group}.{error}") from None


def _activation(config: Config) -> Activation:
    own, rest = split(config, ["normalize", "kinks"])
    if "kinks" in own:
        own["kinks"] = (
            () if own["kinks"] == [] else several("activation.kinks", own["kinks"], finite)
        )
    if "_target_" in config:
        function = plugins.activation_function(rest)
        if not isinstance(function, Activation):
            return Activation(function, **own)
        if own.get("kinks") or (function.normalize and own.get("normalize") is False):
            raise InputError("an Activation has its own normalize and kinks: set them in it.")
        return function
    name = one_of("activation", rest.pop("name", None), BUILTIN)
    takes = parameters(BUILTIN[name], but=["z"]) if inspect.isfunction(BUILTIN[name]) else []
    refuse_unknown("activation.", config, ["name", "normalize", *takes])
    own |= {key: finite(f"activation.{key}", value) for key, value in rest.items()}
    return Activation(name, **own)
