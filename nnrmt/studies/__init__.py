"""One file a study. Each takes a `Setup` and its options, returns `Findings`, writes nothing."""

from collections.abc import Callable

from nnrmt.studies.concentration import concentration
from nnrmt.studies.findings import Findings
from nnrmt.studies.kernels import kernels
from nnrmt.studies.learning_curve import learning_curve
from nnrmt.studies.outliers import outliers
from nnrmt.studies.quadratic_form import quadratic_form
from nnrmt.studies.ridge import ridge
from nnrmt.studies.spectrum import spectrum
from nnrmt.studies.training import training

STUDIES: dict[str, Callable[..., Findings]] = {
    "spectrum": spectrum,
    "concentration": concentration,
    "ridge": ridge,
    "outliers": outliers,
    "quadratic_form": quadratic_form,
    "kernels": kernels,
    "training": training,
    "learning_curve": learning_curve,
}
MATRIX_FREE = {"kernels", "ridge"}  # which can do without n × n matrices
NEED_TEST_ROWS = {"ridge"}
USE_RIDGES = {"ridge", "learning_curve"}
OVER_WIDTHS = {"concentration", "ridge", "training"}  # the others run at `width` alone
