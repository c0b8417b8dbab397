"""`nnrmt.run`."""

from collections.abc import Mapping, Sequence
from typing import Any

from nnrmt.reporting.report import Report
from nnrmt.running.execute import execute
from nnrmt.running.keys import request_of


def run(study: str | Sequence[str] | Mapping[str, Any] | None = None, **keys: Any) -> Report:
    """Run a study, and return each measurement beside what the theory predicts.

    It takes the keys of the command line, with the same defaults, and gives the same numbers.
    It writes nothing, and changes neither your model nor your data.

    Args:
        study: "spectrum", "concentration", "ridge", "kernels", "training", "learning_curve",
            "outliers" or "quadratic_form", or a list of them. By default the first three.
        **keys: Any config key, such as `n`, `widths`, `ridges`, `kernels`, `trials` and `seed`.
            A group's key needs no prefix, as in `depth=2` for `model.depth`. Four take objects:

            - `model`: a name, an `nn.Module`, or a function of `width` that builds one.
            - `activation`: a name or a callable. It is centred and scaled unless `normalize=False`.
            - `data`: a name, a path, an array, `(x, y)`, a DataFrame or a `Dataset`. Objects are
              used whole and as they are, unless `n` or `preprocess` says otherwise.
            - `test_data`: likewise. Without it, a study that tests holds back some of `data`.

    Raises:
        InputError: A key is unknown, or its value cannot be used. The message gives the remedy.

    Examples:
        >>> import nnrmt
        >>> report = nnrmt.run("ridge", n=50, dim=20, widths=[25, 50, 200], kernels=["ck"])
        >>> errors = report.table.query("quantity == 'test_error' and ridge == 0.001")
        >>> int(errors.groupby("width").predicted.mean().idxmax())
        50
    """
    return Report(execute(request_of({"study": study, **keys})))
