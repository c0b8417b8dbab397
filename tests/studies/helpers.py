import nnrmt
from nnrmt.data.sources import Recorded, Synthetic, digits
from nnrmt.data.task import Recipe
from nnrmt.studies.models import TwoLayer
from nnrmt.studies.setup import Setup


def setup_of(activation="relu", model=None, data=None, **keys):
    sigma = (
        nnrmt.Activation(activation) if not isinstance(activation, nnrmt.Activation) else activation
    )
    return Setup(sigma, model or TwoLayer(), data or Recipe(Synthetic()), progress=False, **keys)


def on_digits(**keys):
    return setup_of(data=Recipe(Recorded(*digits()), ("centre", "unit_norm")), dim=None, **keys)


def means(report, quantity, kernel="ck", by="width"):
    """The means over the trials, with the standard error of measured − predicted."""
    rows = report.table().query("quantity == @quantity and kernel == @kernel")
    groups = rows.assign(gap=rows.measured - rows.predicted).groupby(by, dropna=False)
    return groups[["measured", "predicted", "limit"]].mean().assign(error=groups.gap.sem())


def agree(found, share, errors=3):
    """Within the theory's own accuracy, and some standard errors."""
    allowed = share * found.predicted.abs() + errors * found.error
    return len(found) > 0 and ((found.measured - found.predicted).abs() <= allowed).all()
