"""The parameters that the caller chooses, and the layers that they belong to."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import Tensor, nn

from nnrmt.errors import InputError

Selection = str | Tensor | Iterable[str | Tensor] | None

_LISTED = 30  # names in an error message


def chosen(model: nn.Module, parameters: Selection) -> list[str]:
    """The names of the chosen parameters, each once, as `named_parameters` gives them."""
    named = dict(model.named_parameters())
    if parameters is None:
        ids = {id(p) for p in named.values() if p.requires_grad}
    else:
        items = [parameters] if isinstance(parameters, str | Tensor) else parameters
        aliases = dict(model.named_parameters(remove_duplicate=False))
        ids = {id(p) for item in items for p in _matches(aliases, item)}
    if not ids:
        raise InputError(
            "There is no parameter to differentiate: the model has none that requires grad, or "
            "`parameters` is empty. Name some with parameters=[...]; frozen ones are accepted."
        )
    return [name for name, p in named.items() if id(p) in ids]


def layer_of(model: nn.Module, parameter: str) -> str:
    """The module that owns `parameter`, or its own name where that module is no layer."""
    owner = parameter.split(".parametrizations.")[0]
    if owner == parameter:
        owner = parameter.rpartition(".")[0]
    is_container = isinstance(model.get_submodule(owner), nn.ParameterList | nn.ParameterDict)
    return parameter if is_container or not owner else owner


def _matches(named: dict[str, nn.Parameter], item: str | Tensor) -> list[nn.Parameter]:
    if isinstance(item, str):
        prefix = item.removesuffix(".") + "."
        found = [p for name, p in named.items() if f"{name}.".startswith(prefix)]
        found = found or [p for name, p in named.items() if _fits(name, prefix)]
    else:
        found = [p for p in named.values() if p is item]
    if not found:
        what = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
        names = [*named] if len(named) <= _LISTED else [*[*named][:_LISTED], "…"]
        raise InputError(
            f"`parameters` holds {what}, which matches no parameter of the model. Pass the "
            "model's own tensors, names of its modules, patterns such as '*.bias', or some of: "
            f"{', '.join(names)}."
        )
    return found


def _fits(name: str, prefix: str) -> bool:
    """Whether a pattern fits a parameter or a module around it. `*.bias` fits `bias` too."""
    return any(fnmatchcase(f"{root}{name}.", f"{prefix}*") for root in ("", "."))
