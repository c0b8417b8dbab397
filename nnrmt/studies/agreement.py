"""Name each quantity whose measurement contradicts its prediction."""

import numpy as np

from nnrmt.studies.charts import describe
from nnrmt.studies.findings import Findings
from nnrmt.studies.schema import KEYS, own_keys

_STANDARD_ERRORS, _SHARE = 4, 0.15


def disagreements(findings: Findings) -> list[str]:
    """A sentence for each kernel and quantity, which gives its worst case."""
    rows = findings.resolved().dropna(subset=["measured", "predicted"])
    keys = [key for key in (*KEYS, *own_keys(rows)) if key not in ("study", "trial", "resolution")]
    trials = rows.assign(gap=rows.measured - rows.predicted).groupby(keys, dropna=False, sort=False)
    means = trials[["measured", "predicted", "predicted_std", "resolution"]].mean()
    # A few trials may agree by chance, so the theory's own spread counts too.
    error = np.fmax(trials.gap.sem(), means.predicted_std / np.sqrt(trials.size())).fillna(0)
    gap = (means.measured - means.predicted).abs()
    means["share"] = (gap / means.predicted.abs()).fillna(np.inf)
    is_off = (gap > np.fmax(_STANDARD_ERRORS * error, means.resolution)) & (means.share > _SHARE)

    sentences = []
    for (kernel, quantity), cases in means[is_off].reset_index().groupby(keys[:2], sort=False):
        worst = cases.loc[cases.share.idxmax()]
        where = describe({key: worst[key] for key in keys[2:]})
        others = f", and so it is in {len(cases) - 1} more case(s)" * (len(cases) > 1)
        sentences.append(
            f"The {describe({'kernel': kernel})}'s {quantity} in study={findings.study} is over "
            f"{_STANDARD_ERRORS} standard errors and {_SHARE:.0%} from its prediction"
            f"{f' at {where}' * bool(where)}: {worst.measured:.3g} measured, "
            f"{worst.predicted:.3g} predicted{others}."
        )
    return sentences
