"""The `nnrmt` command. Heavy modules load only once they are needed, so that --help is quick."""

import io
import sys
from collections.abc import Sequence

from nnrmt.cli.usage import usage
from nnrmt.errors import AccuracyError, InputError


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for bad input, 130 after Ctrl-C, and 1 for any other failure."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # Windows' cp1252 has no ε
    if {"-h", "--help"} & set(arguments):
        print(usage())
        return 0
    try:
        from nnrmt.cli.commands import dispatch

        return dispatch(arguments)
    except (InputError, AccuracyError, OSError, MemoryError) as error:
        print(f"nnrmt: {str(error) or 'out of memory: choose a smaller size.'}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("nnrmt: interrupted.", file=sys.stderr)
        return 130
