"""Every study and every kind of model on a GPU."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from nnrmt.numerics.randomness import gaussian, seeded_globals
from nnrmt.studies import STUDIES
from tests.studies.helpers import run, says

pytestmark = pytest.mark.cuda
SIZES = {"n": 24, "dim": 36, "n_test": 8, "widths": [48, 96], "width": 96, "trials": 1}
X, Y = gaussian((16, 9), 0, "rows") / 3, gaussian((16,), 0, "labels")
SMALL = {"data": (X, Y), "widths": [8, 16], "width": 16, "trials": 1, "theory": "cheap"}
MLP, CNN = {"name": "mlp", "depth": 2}, {"name": "cnn", "depth": 1, "initialisations": 4}
TRAINING = {"name": "training", "steps": 1}


def factory(width):
    return nn.Sequential(nn.Linear(9, width), nn.ReLU(), nn.Linear(width, 1))


def assert_same(first, second, rtol=1e-6):
    pd.testing.assert_frame_equal(first.table, second.table, rtol=rtol, atol=1e-9)


@pytest.mark.parametrize("study", STUDIES)
def test_each_study_matches_float64_and_the_cpus_theory(study):
    """The GPU draws other neurons than the CPU, so only the theory is the same."""

    def table(device, precision):
        keys = SIZES | ({"steps": 1, "widths": [48]} if study == "training" else {})
        keys |= {"hidden_layers": 3, "bias_stds": [0]} if study == "criticality" else {}
        return run(study, device=device, precision=precision, theory="cheap", **keys).table

    auto, exact, cpu = table("cuda", "auto"), table("cuda", "float64"), table("cpu", "float64")
    steady = ~auto.quantity.str.startswith("ks_distance")  # one eigenvalue can move it by 1/n
    assert np.allclose(auto.measured[steady], exact.measured[steady], rtol=0.02, atol=1e-9)
    if study != "training":  # whose limits are each network's own initial values
        assert np.allclose(exact.limit, cpu.limit, equal_nan=True)


@pytest.mark.parametrize("model", [MLP, CNN], ids=["mlp", "cnn"])
def test_the_built_in_models_have_the_cpus_limits(model):
    studies = ["kernels", "concentration", "ridge", "learning_curve"]
    gpu, cpu = (run(studies, model=model, device=each, **SMALL).table for each in ("cuda", "cpu"))
    assert set(gpu.study) == set(studies) and np.isfinite(gpu.measured).all()
    assert gpu.limit.any() and np.allclose(gpu.limit, cpu.limit, equal_nan=True)


@pytest.mark.parametrize(
    ("study", "keys"),
    [
        (["kernels", "concentration", "ridge", "learning_curve"], {"initialisations": 4}),
        (["kernels", "ridge"], {"matrix_free": True}),
        (TRAINING | {"batch_size": 4, "optimizer": "adam"}, {}),
    ],
    ids=["dense", "matrix-free", "minibatches"],
)
def test_a_factory_draws_on_the_cpu_and_so_gives_its_numbers(study, keys):
    keys = SMALL | {"model": factory} | keys
    assert_same(run(study, device="cuda", **keys), run(study, **keys))


@pytest.mark.parametrize(("home", "device"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_module_and_its_data_may_live_anywhere_and_stay_there(home, device):
    with seeded_globals(0):
        module = factory(16)
    moved, studies = copy.deepcopy(module).to(home), {"name": ["ridge", "training"], "steps": 2}
    found = run(studies, model=moved, data=(X.to(home), Y.to(home)), device=device, trials=1)
    assert_same(found, run(studies, model=module, data=(X, Y), trials=1))
    assert {parameter.device.type for parameter in moved.parameters()} == {home}


def test_the_two_layer_network_without_matrices_matches_the_dense_one():
    free, dense = (
        run("kernels", device="cuda", precision="float64", matrix_free=is_free, **SMALL).table
        for is_free in (True, False)
    )
    both = free.merge(dense, on=["kernel", "quantity", "rank"]).dropna(subset="measured_x")
    assert len(both) > 4 and np.allclose(both.measured_x, both.measured_y)


def test_the_seed_fixes_lazy_layers_and_the_gpus_generator_is_left_alone():
    def lazy(width):
        return nn.Sequential(nn.LazyLinear(width), nn.ReLU(), nn.LazyLinear(1))

    def measured(seed, global_seed):
        torch.manual_seed(global_seed)
        before = torch.cuda.get_rng_state()
        report = run("kernels", model=lazy, initialisations=4, device="cuda", seed=seed, **SMALL)
        assert torch.cuda.get_rng_state().equal(before)
        return report.table.measured.dropna().tolist()

    assert measured(0, 1) == measured(0, 2) != measured(1, 2)


@pytest.mark.parametrize("study", ["kernels", TRAINING], ids=["kernels", "training"])
def test_convolutions_in_float32_are_not_in_tf32(study):
    """TF32, which is torch's default for them, would be wrong in the fourth digit."""
    keys = SMALL | {"model": CNN, "activation": "tanh", "widths": [16]}
    single, double = (
        run(study, device="cuda", precision=precision, **keys)
        for precision in ("float32", "float64")
    )
    rows = double.table.quantity.isin(["loss", "lambda_max", "effective_rank"])
    assert rows.any() and torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert np.allclose(single.table.measured[rows], double.table.measured[rows], rtol=5e-6, atol=0)


def test_float32_says_so_if_the_caller_has_chosen_tf32_products(request):
    keys = SMALL | {"model": factory(4), "device": "cuda", "precision": "float32"}
    choose = partial(setattr, torch.backends.cuda.matmul, "fp32_precision")
    request.addfinalizer(partial(choose, torch.backends.cuda.matmul.fp32_precision))
    for precision in ("tf32", "ieee"):
        choose(precision)
        assert says(run("kernels", **keys), "TF32") == (precision == "tf32")


def test_the_default_device_changes_nothing():
    keys = SIZES | {"data": "anisotropic", "theory": "cheap"}
    with torch.device("cuda"):
        found = run(["kernels", "ridge", "quadratic_form"], **keys)
    assert_same(found, run(["kernels", "ridge", "quadratic_form"], **keys))
