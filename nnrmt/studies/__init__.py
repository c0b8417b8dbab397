"""One file a study, which declares itself with `@study`. It returns `Findings`, and writes nothing.

study       `Setup`, which a study takes, and `Study`, which says what it needs
findings    each measurement beside what was expected of it
course      the training of one network, for the study `training`
charts      figures as plain descriptions
"""

import importlib
import pkgutil

from nnrmt.studies.study import STUDIES

__all__ = ["STUDIES"]

for _module in pkgutil.iter_modules(__path__, prefix=f"{__name__}."):
    importlib.import_module(_module.name)
