"""The memory that each study takes, so that one which cannot fit is refused before it starts."""

from nnrmt.numerics.tensors import CPU, fits_in_memory, require_memory
from nnrmt.studies.setup import Setup

# The float64 matrices of n × n, and of n_test × n, that a study holds at its peak.
_MATRICES = {"spectrum": (19, 0), "ridge": (14, 12)}
_OF_ANY_OTHER = (14, 0)


def fits_densely(study: str, setup: Setup) -> bool:
    """Whether there is room for the study with its kernels as n × n matrices."""
    size = dense_size(study, setup)
    return all(fits_in_memory(size, device) for device in (CPU, setup.compute.device))


def require_room(study: str, setup: Setup) -> None:
    if setup.is_matrix_free or study == "outliers":  # the latter streams its rows
        return
    n, n_test = setup.data.sizes(setup.n, setup.n_test)
    cause = f"study={study} at n={n}" + f" with n_test={n_test}" * (n_test > n)
    for device in (CPU, setup.compute.device):
        require_memory(dense_size(study, setup), cause, device)


def dense_size(study: str, setup: Setup) -> float:
    """The bytes that the study holds at its peak, found without loading any rows."""
    n, n_test = setup.data.sizes(setup.n, setup.n_test)
    square, cross = _MATRICES.get(study, _OF_ANY_OTHER)
    return 8 * n * (square * n + cross * n_test)
