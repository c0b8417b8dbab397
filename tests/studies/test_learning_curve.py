import numpy as np
import pytest
import torch

import nnrmt
from tests.studies.helpers import DIGITS, agree, means, run, says, setup_of


def test_the_measured_curve_follows_the_prediction_through_the_peak():
    keys = {"n": 300, "width": 100, "trials": 2, "sizes": [50, 100, 220], "splits": 12}
    report = run("learning_curve", **keys, **DIGITS)
    ck, ntk = (means(report, "test_error", kernel, by="size") for kernel in ("ck", "ntk"))
    assert agree(ck, 0.07) and agree(ntk, 0.07)
    assert ck.measured.idxmax() == ck.predicted.idxmax() == 100
    assert ck.limit.is_monotonic_decreasing and ck.limit[100] < ck.measured[100] / 2
    assert not says(report, "no effect")
    assert len(report.plot().axes) == 2


def test_the_prediction_is_the_functions_on_the_trials_own_kernel():
    keys = {"n": 60, "dim": 30, "width": 500, "sizes": 30, "splits": 1, "precision": "float64"}
    setup, table = setup_of("learning_curve", **keys), run("learning_curve", **keys).table
    x, y = setup.task.x, setup.task.labels(0, 1)[0]
    row = table.query("kernel == 'ntk' and trial == 1")
    drawn = nnrmt.TwoLayerNet(30, 500, "relu", setup.seeds[1]).ntk(x)
    for column, kernel in [("predicted", drawn), ("limit", nnrmt.expected_ntk("relu", x))]:
        assert row[column].item() == pytest.approx(float(nnrmt.learning_curve(kernel, y, [30])))
    alone = run("learning_curve", **keys, trials=0).table
    assert alone.measured.isna().all()
    assert alone.limit.tolist() == pytest.approx(table.query("trial == 0").limit.tolist())


def test_a_fixed_module_has_a_curve_and_duplicate_rows_have_no_prediction():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(30, 300), torch.nn.Tanh(), torch.nn.Linear(300, 1))
    x, y = torch.randn(100, 30), torch.randn(100)
    keys = {"model": model, "sizes": [60], "splits": 40, "kernels": ["ntk"], "trials": 1}
    plain = run("learning_curve", data=(x, y), **keys).table
    assert plain.measured.item() == pytest.approx(plain.predicted.item(), rel=0.08)
    twice = run("learning_curve", data=(x[:50].repeat(2, 1), y[:50].repeat(2)), **keys)
    assert np.isnan(twice.table.predicted.item()) and says(twice, "duplicate rows")


def test_a_size_must_leave_rows_to_test_on():
    with pytest.raises(nnrmt.InputError, match=r"study.sizes=\[20\] .* from 1 to 19"):
        run("learning_curve", n=20, sizes=[20])
