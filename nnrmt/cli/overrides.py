"""The command line as users type it, put as Hydra wants it; and Hydra's refusals, put in a line."""

import re
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import MissingConfigException, OverrideParseException

from nnrmt.cli.choices import with_own_options
from nnrmt.errors import InputError
from nnrmt.numerics.checks import unknown_key, unknown_value
from nnrmt.reporting.record import RECORD
from nnrmt.running.options import GROUPS, base, is_own, options
from nnrmt.sweeps.launch import SWEEP_CONFIG, parse

_EXTRAS = {
    "joblib": "joblib",
    "slurm": "submitit",
    "submitit_local": "submitit",
    "submitit_slurm": "submitit",
}


def for_hydra(arguments: list[str]) -> list[str]:
    """Flags may stand anywhere, paths need no inner quotes, and a plug-in's arguments no +."""
    is_override = re.compile(r"[+~]*[\w./]+=").match
    given = [argument for argument in arguments if is_override(argument)]
    flags = [argument for argument in arguments if not is_override(argument)]
    overrides = with_own_options([_override(text) for text in given])
    keys = {text.partition("=")[0] for text in overrides}
    if "test_data" in keys and "n_test" not in keys and "test_data=null" not in overrides:
        overrides.append("n_test=null")
    _check_folder(flags, overrides)
    return flags + overrides


def _check_folder(flags: list[str], overrides: list[str]) -> None:
    """Hydra would ignore the other mode's folder, and would mix a sweep with a run."""
    values = {each.key_or_group: each for each in parse(overrides)}
    is_sweep = bool({"-m", "--multirun"} & set(flags)) or "hydra.mode=MULTIRUN" in overrides
    right, wrong = "hydra.sweep.dir", "hydra.run.dir"
    right, wrong = (right, wrong) if is_sweep else (wrong, right)
    if right in values:
        folder = Path(values[right].get_value_element_as_str().strip("'\""))
        if (folder / (RECORD if is_sweep else SWEEP_CONFIG)).exists():
            holds = "a single run" if is_sweep else "a sweep"
            raise InputError(f"{right}={folder} holds {holds}: give another folder.")
    elif wrong in values:
        mode = "with" if is_sweep else "without"
        raise InputError(f"{wrong} has no effect {mode} -m: use {right}.")


def _override(text: str) -> str:
    key, _, value = text.partition("=")
    if key in (*GROUPS, "experiment") and value.startswith("["):  # Hydra would keep only the last
        if key != "study":
            raise InputError(f"{text} is a list, and a run takes one: sweep with -m {key}=a,b.")
        key = "study.name"
    if key.partition(".")[0] in GROUPS and "." in key:
        key = f"++{key}"  # the groups check their own keys, and can list the valid ones
    try:
        parse([f"{key}={value}"])
    except OverrideParseException:
        if re.search(r"""^[\[{'"]|,""", value):
            raise InputError(
                f"{text} cannot be read: close its brackets, or put text with a comma in inner "
                f"quotes, as in \"{key.lstrip('+')}='a,b'\"."
            ) from None
        value = QuotedString(value, Quote.single).with_quotes()
    return f"{key}={value}"


def explain(error: Exception, arguments: list[str]) -> InputError:
    text = " ".join(str(error).split())
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and name in _EXTRAS:
            extra = _EXTRAS[name]
            return InputError(f"{group}={name} is an extra: pip install hydra-{extra}-launcher.")
        if group:
            known = error.options or options(group)
            return unknown_value(group, name, [each for each in known if not is_own(group, each)])
    if match := re.match(r"Could not override '(.*?)'", text):
        given = next((a for a in arguments if a.startswith(f"{match[1]}=")), match[1])
        return unknown_key(match[1], given.partition("=")[2], [*GROUPS, "experiment", *base()])
    if match := re.match(r"Ambiguous value for argument '\+*(.*?)'", text):
        return InputError(
            f"{match[1]} has several values: add -m to sweep, or [ ] if it takes a list."
        )
    if isinstance(error, OverrideParseException):
        return InputError(f"{error.override} is no command or key=value: see nnrmt --help.")
    cause = " ".join(str(error.__cause__ or "").split())
    return InputError(f"{text} {cause}".strip()[:400])
