"""Every study on a GPU. Its neurons differ from the CPU's, but its theory must not."""

import numpy as np
import pytest

from nnrmt.studies import STUDIES
from tests.studies.helpers import run

pytestmark = pytest.mark.cuda
SIZES = {"n": 64, "dim": 64, "n_test": 32, "widths": [128, 512], "width": 512, "trials": 2}


@pytest.mark.parametrize("study", STUDIES)
def test_each_study_matches_float64_and_the_cpus_theory(study):
    def table(device, precision):
        return run(study, activation="tanh", device=device, precision=precision, **SIZES).table

    auto, exact, cpu = table("cuda", "auto"), table("cuda", "float64"), table("cpu", "float64")
    steady = ~auto.quantity.str.startswith("ks_distance")  # one eigenvalue can move it by 1/n
    assert np.allclose(auto.measured[steady], exact.measured[steady], rtol=0.02, atol=1e-9)
    if study != "training":  # whose limits are each network's own initial values
        assert np.allclose(exact.limit, cpu.limit, equal_nan=True)


@pytest.mark.parametrize("model", [{"name": "mlp", "depth": 2}, {"name": "cnn"}], ids=str)
@pytest.mark.parametrize("study", ["kernels", "concentration", "ridge", "training"])
def test_other_models_run(study, model):
    sizes = SIZES | {"n": 16, "widths": [8, 16], "width": 16, "trials": 1}
    report = run(study, activation="tanh", model=model, device="cuda", **sizes)
    assert np.isfinite(report.table.measured).all()
