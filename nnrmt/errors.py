"""The ways in which nnrmt declines to give a number."""


class InputError(ValueError):
    """The request cannot be met as it stands. The message gives the cause and the remedy.

    The command line prints the message alone, without a traceback.
    """


class AccuracyError(ArithmeticError):
    """A numerical method failed its own check, so there is no result to return."""


class AccuracyWarning(UserWarning):
    """A result is less accurate than documented. The message gives the estimated error."""


def cause_of(error: BaseException) -> str:
    """An error in a line. A foreign one is told by the first error of its chain."""
    if isinstance(error, InputError):
        return " ".join(str(error).split())
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}".rstrip(": ")
