import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.studies.helpers import means, run, says

KEYS = {"n": 600, "dim": 60, "n_test": 30, "width": 40, "trials": 1, "precision": "float64"}
KEYS |= {"theory": "cheap", "ridges": [0.1]}
WHERE = ["kernel", "quantity", "width"]


def both(study, **keys):
    free, dense = (run(study, matrix_free=way, **KEYS | keys) for way in (True, False))
    keys = WHERE + ["rank"] * ("rank" in dense.table)
    table = free.table.merge(dense.table, on=keys, suffixes=("", "_dense"), validate="one_to_one")
    return free, dense, table.set_index(WHERE[:2])


def test_the_spectra_are_the_dense_ones_and_what_cannot_be_had_is_empty(always_estimating):
    free, dense, table = both("kernels", kernels=["ck", "ntk", "psi"])
    assert list(table.measured["ck"]) == pytest.approx(list(table.measured_dense["ck"]), abs=1e-9)
    name = "kernels/ck/eigenvalues/40"
    assert free.arrays[name] == pytest.approx(dense.arrays[name], abs=1e-9)
    assert free.arrays["kernels/ck/top"] == pytest.approx(dense.arrays[name][:, :-11:-1])
    for kernel in ("ntk", "psi"):
        found, exact = table.measured[kernel], dense.arrays[f"kernels/{kernel}/eigenvalues/40"][0]
        assert np.isnan(found.pop("lambda_min"))
        others = table.measured_dense[kernel].drop("lambda_min")
        assert list(found) == pytest.approx(list(others), rel=0.02)
        assert free.arrays[f"kernels/{kernel}/top"][0] == pytest.approx(exact[:-11:-1], rel=1e-5)
        median = free.arrays[f"kernels/{kernel}/quantiles"][0, 100]
        assert np.mean(exact <= median) == pytest.approx(0.5, abs=0.02)
    assert table[["predicted", "limit"]].isna().all(axis=None)
    assert says(free, "NTK's λ_min, so it is empty") and says(free, "the theory needs one")


@pytest.mark.parametrize("model", ["two_layer", {"name": "mlp", "depth": 2}], ids=str)
def test_the_ridge_errors_are_the_dense_ones(model):
    table = both("ridge", model=model, widths=[10, 40], n=150)[2]
    assert len(table) == 8
    assert list(table.measured) == pytest.approx(list(table.measured_dense), rel=1e-5)


class Largest(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_a_run_whose_matrices_would_not_fit_switches_and_forms_none():
    keys = KEYS | {"n": 200_000, "dim": 3, "width": 8, "widths": [8], "kernels": ["ck"]}
    with Largest() as largest:
        report = run(["concentration", "kernels", "ridge"], **keys)
    assert 200_000 <= largest.size <= 200_000 * 100
    assert says(report, "Left out: study=concentration") and says(report, "No n × n matrix")
    assert 0.5 < means(report, "train_error").measured.item() < 1.5  # the noise has variance 1


def test_a_fit_that_does_not_converge_is_left_empty_and_the_others_stand():
    keys = {"n": 700, "n_test": 20, "dim": 3, "widths": [30], "trials": 1, "kernels": ["ntk"]}
    keys |= {"ridges": [0, 0.1], "activation": "tanh"}
    free, dense = (run("ridge", matrix_free=is_free, **keys) for is_free in (True, False))
    errors = [each.table.query("quantity == 'test_error'").measured for each in (free, dense)]
    assert errors[0].isna().tolist() == [True, False]
    assert errors[0].iloc[1] == pytest.approx(errors[1].iloc[1], rel=1e-5)
    assert any("ridge 0 are empty" in note for note in free.notes)
