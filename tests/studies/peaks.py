"""Each study's peak memory, as a share of what its guard counts. Linux only.

    MALLOC_MMAP_THRESHOLD_=65536 python -m tests.studies.peaks [CASE ...]

The threshold makes freed arrays go back to the system, as large ones always do. Both figures are
differences between two sizes, which leaves out whatever does not grow.
"""

import gc
import re
import sys
from pathlib import Path

from nnrmt.studies.study import STUDIES
from tests.studies.helpers import run, setup_of

# The study, its sizes as multiples of n, and its other keys.
CASES = {
    "spectrum": ("spectrum", {"n": 2}, {}),  # below 512 rows, a workspace of 50 MB still grows
    "concentration": ("concentration", {}, {}),
    "ridge": ("ridge", {"n_test": 1}, {}),
    "kernels": ("kernels", {}, {}),
    "ck": ("kernels", {}, {"kernels": "ck"}),
    "columns": ("ridge", {"dim": 4, "n_test": 1 / 8}, {}),
    "quadratic_form": ("quadratic_form", {}, {}),
    "learning_curve": ("learning_curve", {}, {"splits": 1}),
    "training": ("training", {"width": 8}, {"steps": 1}),
    "wide_mlp": ("kernels", {"width": 3}, {"model": "mlp"}),
    "deep_mlp": ("kernels", {}, {"model": "mlp", "depth": 6}),
    "mlp_ridge": ("ridge", {"n_test": 1}, {"model": "mlp"}),
    "mlp_training": ("training", {"width": 2}, {"model": "mlp", "steps": 1}),
    "cnn_ridge": ("ridge", {"n_test": 1}, {"model": "cnn", "dim": 4, "width": 4, "widths": [4]}),
}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_and_count(case, n):
    study, shares, others = CASES[case]
    sizes = {
        key: int(share * n) for key, share in ({"dim": 1 / 8, "width": 1 / 2} | shares).items()
    }
    keys = {"n": n, "trials": 2, "theory": "cheap", "widths": [sizes["width"]], **sizes, **others}
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident("VmRSS")
    run(study, precision="float64", **keys)
    return resident("VmHWM") - before, STUDIES[study].dense_size(setup_of(study, **keys))


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        _, small, large = (peak_and_count(case, n) for n in (48, 256, 512))
        print(case, f"{(large[0] - small[0]) / (large[1] - small[1]):.2f}", flush=True)
