import numpy as np
import pytest

import nnrmt
from tests.studies.helpers import DIGITS, agree, means, run, setup_of

KERNELS = ["ck", "ntk", "psi"]


def test_the_errors_are_those_of_a_plain_solve():
    keys = {"widths": [12, 50], "ridges": [0, 0.3], "kernels": KERNELS, "precision": "float64"}
    keys |= {"n": 25, "dim": 8, "n_test": 10}
    setup = setup_of("ridge", **keys)
    x, x_test = setup.task.x, setup.task.x_test
    table = run("ridge", **keys).table.set_index(["kernel", "quantity", "ridge", "trial"])
    for width, penalty, trial in [(12, 0, 0), (50, 0.3, 2), (None, 0.3, 1)]:
        y, target = (labels.numpy() for labels in setup.task.labels(0, trial))
        if width:
            net = nnrmt.TwoLayerNet(8, width, "relu", setup.seeds[trial])
            ck, ntk = ((of(x), of(x_test, x)) for of in (net.ck, net.ntk))
        else:
            formulas = nnrmt.expected_ck, nnrmt.expected_ntk
            ck, ntk = ((of("relu", x), of("relu", x_test, x)) for of in formulas)
        psi = ntk[0] - ck[0], ntk[1] - ck[1]
        for kernel, (square, cross) in zip(KERNELS, [ck, ntk, psi], strict=True):
            alpha = np.linalg.pinv(square.numpy() + penalty * np.eye(25), rcond=1e-10) @ y
            errors = {"train": square.numpy() @ alpha - y, "test": cross.numpy() @ alpha - target}
            for name, residuals in errors.items():
                rows = table.loc[
                    [(kernel, f"{'' if width else 'kernel_'}{name}_error", penalty, trial)]
                ]
                found = rows[rows.width == width] if width else rows
                assert found.measured.item() == pytest.approx(np.mean(residuals**2), abs=1e-8)


def test_the_prediction_holds_through_the_peak_and_the_limit_beyond_it():
    keys = {"widths": [100, 200, 400, 3200], "ridges": [0.01], "trials": 12, "kernels": KERNELS}
    report = run("ridge", n=200, dim=200, n_test=400, **keys)
    test = means(report, "test_error")
    assert agree(test, 0.06, errors=2) and agree(means(report, "train_error"), 0.06)
    assert test.measured.idxmax() == 200 and test.measured[200] > 3 * test.limit[200]
    assert agree(means(report, "test_error", "ntk").loc[200:], 0.06)
    assert agree(means(report, "test_error", "psi").loc[400:], 0.06)
    for kernel in KERNELS:
        infinite = means(report, "kernel_test_error", kernel)
        assert infinite.measured.item() == pytest.approx(infinite.limit.item(), rel=0.1)


def test_on_digits_the_prediction_holds_for_error_and_accuracy():
    keys = {"widths": [150, 300, 1200], "ridges": [0.01], "trials": 12, "kernels": ["ck"]}
    report = run("ridge", n=300, n_test=500, **keys, **DIGITS)
    assert agree(means(report, "test_error"), 0.06, errors=0)
    assert agree(means(report, "test_accuracy"), 0.02)
    infinite = means(report, "kernel_test_error").measured.item()
    assert list(means(report, "test_error").limit) == pytest.approx([infinite] * 3)


def test_duplicate_rows_without_ridge_give_no_nan():
    x = np.random.default_rng(0).normal(size=(10, 6)) / 6**0.5
    data = np.tile(x, (4, 1))
    table = run("ridge", data=data, n=30, dim=None, widths=[5, 400], ridges=[0]).table
    assert np.isfinite(table.measured).all()
    rows = table.query(
        "width == 400 or (width == 5 and kernel == 'ck' and quantity == 'test_error')"
    )
    assert len(rows) and np.isfinite(rows.predicted).all()


def test_off_the_theorems_task_the_limit_is_the_infinite_width_kernels():
    for data in ("anisotropic", {"preprocess": ["whiten"]}, {"target": "single_index"}):
        report = run("ridge", data=data, n=20, dim=20, n_test=10, widths=[40])
        infinite = means(report, "kernel_test_error")
        assert infinite.limit.isna().all()
        assert means(report, "test_error").limit.item() == infinite.measured.item()


def test_other_models_stand_beside_their_own_expected_kernels():
    sizes = {"n": 20, "dim": 16, "n_test": 40, "ridges": [0.1], "trials": 2}
    deep = means(
        run("ridge", activation="tanh", model="mlp", depth=2, widths=[2000], **sizes), "test_error"
    )
    assert deep.measured.item() == pytest.approx(deep.limit.item(), rel=0.1)
    report = run("ridge", activation="tanh", model="cnn", depth=1, widths=[64], **sizes)
    one, infinite = (means(report, name) for name in ("test_error", "kernel_test_error"))
    assert (
        one.limit.item() == infinite.measured.item() == pytest.approx(one.measured.item(), rel=0.2)
    )


def test_the_ntks_peak_at_width_times_dim_is_predicted():
    keys = {"kernels": ["ntk"], "activation": "tanh", "widths": [19, 100], "ridges": [1e-6]}
    test = means(run("ridge", n=400, dim=20, trials=12, **keys), "test_error", "ntk")
    assert agree(test, 0.07) and test.predicted[19] > 30 * test.predicted[100]


def test_linear_features_that_span_the_inputs_give_least_squares():
    keys = {"kernels": ["ck"], "activation": "linear", "widths": [20], "ridges": [0]}
    report = run("ridge", n=80, dim=20, **keys)
    assert agree(means(report, "test_error"), 1e-6, errors=0)
    assert agree(means(report, "train_error"), 1e-6, errors=0)


def test_an_mlp_follows_its_scales_through_the_peak():
    keys = {"model": "mlp", "depth": 2, "weight_std": 1.5, "bias_std": 0.5, "kernels": ["ck"]}
    sizes = {"n": 100, "n_test": 200, "widths": [50, 100, 200], "ridges": [0.05], "trials": 20}
    report = run("ridge", activation="tanh", **keys, **sizes, **DIGITS)
    assert agree(means(report, "test_error"), 0.03) and agree(means(report, "test_accuracy"), 0.02)
    assert agree(means(report, "effective_dimension"), 0.01)
    assert not agree(means(report, "test_error").eval("predicted = limit"), 0.2)
