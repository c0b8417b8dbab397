"""The memory that each study takes, so that one which cannot fit is refused before it starts.

The counts are measured by tests/studies/peaks.py. They leave out the finite-width equations, which
give way with a note where they find no room, and a model of the user's, whose size is unknown.
"""

from typing import NamedTuple

from nnrmt.architectures.base import Footprint
from nnrmt.numerics.tensors import CPU, fits_in_memory, require_memory
from nnrmt.studies import OVER_WIDTHS
from nnrmt.studies.setup import Setup


class _Peak(NamedTuple):
    """How many float64 arrays of each size a study holds at once, with both the CK and the NTK."""

    square: int  # n × n
    cross: int = 0  # n_test × n
    per_layer: int = 0  # n × n, for each of the model's dense layers
    parameters: int = 2
    features: int = 3


_OF_A_MODULE = {
    "concentration": _Peak(8, per_layer=5),
    "kernels": _Peak(8, per_layer=5),
    "learning_curve": _Peak(14),
    "ridge": _Peak(9, 8),
    "training": _Peak(9, parameters=5, features=6),
}
# These hold no network, but their theory has more to say.
_OF_A_STREAM = {
    "concentration": _Peak(31),
    "kernels": _Peak(25),
    "learning_curve": _Peak(20),
    "quadratic_form": _Peak(10),
    "ridge": _Peak(30, 18),
    "spectrum": _Peak(21),
}
_SHARE_OF_THE_CK = 0.85
_COPIES_OF_THE_ROWS, _COPIES_IN_AN_OPERATOR, _COPIES_OF_THE_SAMPLED_FORMS = 4, 3, 24
_WORKSPACE = 1e8  # bytes


def fits_densely(study: str, setup: Setup) -> bool:
    """Whether there is room for the study with its kernels as n × n matrices."""
    size = dense_size(study, setup)
    return all(fits_in_memory(size, device) for device in (CPU, setup.compute.device))


def require_room(study: str, setup: Setup) -> None:
    if study == "outliers":  # which streams its rows, and guards its own matrices
        return
    n, n_test = setup.data.sizes(setup.n, setup.n_test)
    sizes = [f"n={n}", *[f"n_test={n_test}"] * (n_test > n)]
    sizes += [f"dim={setup.dim}"] * bool(setup.dim) + [f"width={_width(study, setup)}"]
    if setup.is_matrix_free:
        size = 8.0 * _COPIES_IN_AN_OPERATOR * _footprint(study, setup).parameters
    else:
        size = dense_size(study, setup)
    for device in (CPU, setup.compute.device):
        require_memory(size, f"study={study} at {', '.join(sizes)}", device)


def dense_size(study: str, setup: Setup) -> float:
    """The bytes that the study holds at its peak, found without loading any rows."""
    n, n_test = setup.data.sizes(setup.n, setup.n_test)
    if setup.architecture.is_streamed and study in _OF_A_STREAM:
        peak, model = _OF_A_STREAM[study], Footprint()
    elif study in _OF_A_MODULE:
        peak, model = _OF_A_MODULE[study], _footprint(study, setup)
    else:
        return 0  # the study has no meaning for this model, and will say so
    values: float = n * ((peak.square + peak.per_layer * model.layers) * n + peak.cross * n_test)
    values *= 1 if setup.compute.needs_ntk else _SHARE_OF_THE_CK
    values += _COPIES_OF_THE_ROWS * (n + n_test) * setup.data.columns(setup.dim)
    values += peak.parameters * model.parameters
    if model.layers or study == "training":  # otherwise the rows pass in blocks
        values += peak.features * (n + n_test) * model.features
    if study == "quadratic_form":
        values += _COPIES_OF_THE_SAMPLED_FORMS * setup.trials * setup.width
    return 8 * values + _WORKSPACE


def _footprint(study: str, setup: Setup) -> Footprint:
    return setup.architecture.footprint(setup.data.columns(setup.dim), _width(study, setup))


def _width(study: str, setup: Setup) -> int:
    climbs = study in OVER_WIDTHS and not setup.architecture.fixed_by
    return max(setup.widths) if climbs and setup.widths else setup.width
