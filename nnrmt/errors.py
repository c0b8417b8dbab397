"""The ways in which nnrmt declines to give a number."""


class InputError(ValueError):
    """The request cannot be met as it stands. The message gives the cause and the remedy.

    It is a `ValueError`. The command line prints the message alone, without a traceback.

    Examples:
        >>> import nnrmt
        >>> nnrmt.Activation("rellu")
        Traceback (most recent call last):
        nnrmt.errors.InputError: activation=rellu is unknown: did you mean relu? ...
    """


class AccuracyError(ArithmeticError):
    """A numerical method failed its own check, so there is no result to return.

    It is an `ArithmeticError`: the request was valid, and the fault is not the caller's.

    Examples:
        >>> import nnrmt
        >>> try:
        ...     law = nnrmt.DeformedMarchenkoPastur([1.0, 2.0], ratio=0.5)
        ...     density = law.pdf(1.0)
        ... except nnrmt.AccuracyError:
        ...     density = None
    """


class AccuracyWarning(UserWarning):
    """A result is less accurate than documented. The message gives the estimated error.

    A study keeps these among its notes. Elsewhere, a filter turns them into errors.

    Examples:
        >>> import warnings, torch, nnrmt
        >>> twice = torch.eye(20).repeat(2, 2)  # each row has a duplicate
        >>> with warnings.catch_warnings(action="error", category=nnrmt.AccuracyWarning):
        ...     nnrmt.learning_curve(twice, torch.linspace(0, 1, 20).repeat(2), [20])
        Traceback (most recent call last):
        nnrmt.errors.AccuracyWarning: ...
    """


def cause_of(error: BaseException) -> str:
    """An error in a line. A foreign one is told by the first error of its chain."""
    if isinstance(error, InputError):
        return " ".join(str(error).split())
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}".rstrip(": ")
