"""The ways in which nnrmt declines to give a number."""


class InputError(ValueError):
    """The request cannot be met as it stands. The message gives the cause and the remedy.

    The command line prints the message alone, without a traceback.
    """


class AccuracyError(ArithmeticError):
    """A numerical method failed its own check, so there is no result to return."""


class AccuracyWarning(UserWarning):
    """A result is less accurate than documented. The message gives the estimated error."""
