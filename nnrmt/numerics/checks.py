"""Checks of single values. Each returns the value in its plain type, or names the remedy."""

import difflib
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from nnrmt.errors import InputError

T = TypeVar("T")


def _is_finite_number(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and -math.inf < value < math.inf  # isfinite overflows on a huge int


def whole(key: str, value: Any, least: int = 1) -> int:
    """A whole number, which may be written as 1e5."""
    if not _is_finite_number(value) or value != int(value) or value < least:
        raise InputError(f"{key}={value} is not allowed: give a whole number of at least {least}.")
    return int(value)


def finite(key: str, value: Any) -> float:
    if not _is_finite_number(value):
        raise InputError(f"{key}={value} is not allowed: give a finite number.")
    return float(value)


def positive(key: str, value: Any) -> float:
    if not _is_finite_number(value) or value <= 0:
        raise InputError(f"{key}={value} is not allowed: give a number above 0.")
    return float(value)


def non_negative(key: str, value: Any) -> float:
    if not _is_finite_number(value) or value < 0:
        raise InputError(f"{key}={value} is not allowed: give a number of at least 0.")
    return float(value)


def flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{key}={value} is not allowed: give true or false.")
    return value


def one_of(key: str, value: Any, names: Collection[str]) -> str:
    if not isinstance(value, str) or value not in names:
        raise unknown_value(key, value, names)
    return value


def unknown_value(key: str, value: Any, names: Iterable[str]) -> InputError:
    return InputError(f"{key}={value} is unknown: {_choice(str(value), names)}")


def unknown_key(key: str, value: Any, known: Iterable[str]) -> InputError:
    shown = value if isinstance(value, str | int | float) else "…"
    return InputError(f"{key}={shown} sets an unknown key: {_choice(key, known)}")


def _choice(given: str, known: Iterable[str]) -> str:
    names = list(dict.fromkeys(known))
    prefix = given[: given.rfind(".") + 1]  # which would make all of a group's keys look alike
    prefix *= any(name.startswith(prefix) for name in names)
    nearest = difflib.get_close_matches(
        given.removeprefix(prefix), [name.removeprefix(prefix) for name in names], n=1
    )
    if not nearest:
        return f"choose from {', '.join(names)}."
    full = prefix + nearest[0] if prefix + nearest[0] in names else nearest[0]
    return f"did you mean {full}? Choose from {', '.join(names)}."


def several(key: str, values: Any, check: Callable[[str, Any], T]) -> tuple[T, ...]:
    """One value or a list of them, each checked, in their order and without repeats."""
    values = values.tolist() if hasattr(values, "tolist") else values
    listed = [values] if isinstance(values, str) or not isinstance(values, Iterable) else values
    checked = tuple(dict.fromkeys(check(key, value) for value in listed))
    if not checked:
        raise InputError(f"{key}=[] is not allowed: give at least one value.")
    return checked
