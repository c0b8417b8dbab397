"""One file a study, which declares itself with `@study`. It returns `Findings`, and writes nothing.

study       `Setup`, which a study takes, and `Study`, which says what it needs
findings    each measurement beside what was expected of it
charts      figures as plain descriptions
"""

import importlib
import pkgutil
from collections.abc import Callable

from nnrmt.studies import study as _study
from nnrmt.studies.findings import Findings

for _module in pkgutil.iter_modules(__path__, prefix=f"{__name__}."):
    importlib.import_module(_module.name)

STUDIES: dict[str, Callable[..., Findings]] = {n: s.function for n, s in _study.STUDIES.items()}
MATRIX_FREE = {"kernels", "ridge"}
NEED_TEST_ROWS = {"ridge"}
USE_RIDGES = {"ridge", "learning_curve"}
OVER_WIDTHS = {"concentration", "ridge", "training"}
