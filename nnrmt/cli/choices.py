"""The options that are not in conf/: the presets, and the user's own functions and files."""

from urllib.parse import quote

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override, ValueType
from omegaconf import OmegaConf

from nnrmt.errors import InputError
from nnrmt.numerics.checks import unknown_key
from nnrmt.running.options import GROUPS, default_choices, is_own, keys_of, option, options
from nnrmt.sweeps.launch import parse

_LISTED = (ValueType.ELEMENT, ValueType.SIMPLE_CHOICE_SWEEP, ValueType.CHOICE_SWEEP)


def store_presets() -> None:
    store = ConfigStore.instance()
    for name, path in options("experiment").items():
        if f"{name}.yaml" not in store.repo.get("experiment", ()):
            store.store(name, OmegaConf.load(path), "experiment", "_global_")


def with_own_options(overrides: list[str]) -> list[str]:
    """Tell Hydra of options such as my_file.snake, and refuse a key that no option takes."""
    parsed, rewritten = parse(overrides), list(overrides)
    chosen = {group: [name] for group, name in default_choices().items()}
    is_known = True  # a preset or a glob may choose other options
    for index, each in enumerate(parsed):
        group = each.key_or_group
        if group == "experiment" or (group in GROUPS and each.value_type not in _LISTED):
            is_known = False
        elif group in GROUPS and not each.is_delete():
            names = _names(each)
            chosen[group] = names
            if any(is_own(group, name) for name in names):
                rewritten[index] = f"{group}={','.join(_stored(group, name) for name in names)}"
    for group, names in chosen.items() if is_known else ():
        _check_keys(group, names, parsed)
    return rewritten


def _names(override: Override) -> list[str]:
    values = override.sweep_iterator() if override.is_sweep_override() else [override.value()]
    return [str(getattr(value, "text", value)) for value in values]


def _stored(group: str, name: str) -> str:
    """Hydra would read a slash as a subgroup, so a path is percent-encoded."""
    if not is_own(group, name):
        return name
    alias = quote(name, safe="").replace("~", "%7E")
    ConfigStore.instance().store(f"{alias}.yaml", option(group, name), group, "_global_")
    return alias


def _check_keys(group: str, names: list[str], overrides: list[Override]) -> None:
    taken = [keys_of(group, name) for name in names]
    known = sorted(f"{group}.{key}" for keys in taken for key in keys or ())
    for each in overrides if None not in taken else ():
        key, value = ".".join(each.key_or_group.split(".")[:2]), each.input_line or ""
        if key == f"{group}._target_":
            raise InputError(
                f"{key} is for {group}=custom, not {','.join(names)}. Or name your own as an "
                f"option, as in {group}=my_file.name."
            )
        if len(names) > 1 and key.startswith(f"{group}.") and key not in known:
            raise unknown_key(key, value.partition("=")[2], known)
