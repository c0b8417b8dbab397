"""The command line as users type it, put as Hydra wants it; and Hydra's refusals, put in a line."""

import re

from hydra.errors import HydraException, MissingConfigException, OverrideParseException

from nnrmt.config import GROUPS, options
from nnrmt.errors import InputError
from nnrmt.sweeps.launch import parse

_MULTIRUN = ("-m", "--multirun")
_EXTRAS = {
    "joblib": "joblib",
    "slurm": "submitit",
    "submitit_local": "submitit",
    "submitit_slurm": "submitit",
}


def for_hydra(arguments: list[str]) -> list[str]:
    """-m may stand anywhere, a path needs no inner quotes, and a plug-in's argument needs no +."""
    ordered = sorted(arguments, key=lambda argument: argument not in _MULTIRUN)
    return [_override(a) if re.match(r"[+~]*[\w./]+=", a) else a for a in ordered]


def _override(text: str) -> str:
    key, _, value = text.partition("=")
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
        value = "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + "\\'" * bool(m[2]), value) + "'"
    return f"{key}={value}"


def explain(error: Exception, arguments: list[str]) -> InputError:
    from nnrmt.config.cases import KEYS

    text = " ".join(str(error).split())
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and name in _EXTRAS:
            extra = _EXTRAS[name]
            return InputError(f"{group}={name} is an extra: pip install hydra-{extra}-launcher.")
        if group:
            valid = ", ".join(error.options or options(group))
            return InputError(f"{group}={name} is unknown: choose from {valid}.")
    if match := re.match(r"Could not override '(.*?)'", text):
        given = next((a for a in arguments if a.startswith(f"{match[1]}=")), match[1])
        return InputError(f"{given} sets an unknown key: choose from {', '.join(KEYS)}.")
    if match := re.match(r"Ambiguous value for argument '\+*(.*?)'", text):
        return InputError(f"{match[1]} has several values: add -m to sweep, or [ ] for a list.")
    if isinstance(error, OverrideParseException):
        return InputError(f"{error.override} is no command or key=value: see nnrmt --help.")
    cause = (
        f" {' '.join(str(error.__cause__).split())}"
        if isinstance(error, HydraException) and error.__cause__
        else ""
    )
    return InputError((text + cause)[:400])
