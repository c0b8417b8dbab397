"""`study=layers` against plain formulas, and its limits against wide networks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import nnrmt
from tests.empirical.test_features import SENTENCES, Encoder, padded
from tests.empirical.zoo import chain, randomised, samples
from tests.studies.helpers import run, says


def by_layer(report, column="measured"):
    return report.table.groupby(["quantity", "layer"], sort=False)[column].mean()


def off_diagonal_cosine(h):
    unit = F.normalize(h, dim=1)
    return float((unit @ unit.T)[~torch.eye(len(h), dtype=torch.bool)].mean())


@torch.no_grad()
def test_the_numbers_of_padded_sentences():
    model, y = randomised(Encoder()), torch.tensor([1.0, -1, 1, -1, 1, 1]).double()
    report = run("layers", model=model, data=(padded("left"), y > 0), quantities="cheap")
    seen = []
    with model.blocks[1].register_forward_hook(lambda m, i, h: seen.append(h[:, 0])):
        for ids in SENTENCES:
            model(ids[None], torch.ones_like(ids)[None])
    h = torch.stack([tokens.mean(0) for tokens in seen])
    kernel, centred = h @ h.T, (h - h.mean(0)) @ (h - h.mean(0)).T
    exact = {
        "squared_norm": np.mean([float(tokens.square().mean()) for tokens in seen]),
        "token_cosine": np.mean([off_diagonal_cosine(t) for t in seen if len(t) > 1]),
        "cosine": off_diagonal_cosine(h),
        "effective_rank": float(kernel.trace() ** 2 / kernel.square().sum()),
        "alignment": float(y @ kernel @ y / kernel.norm() / 6),
        "centred_effective_rank": float(centred.trace() ** 2 / centred.square().sum()),
        "centred_alignment": float(y @ centred @ y / centred.norm() / (6 - 6 * y.mean() ** 2)),
    }
    assert by_layer(report).xs("blocks.1", level="layer").to_dict() == pytest.approx(exact)
    alike = nnrmt.cka(nnrmt.layer_kernels(model, padded()), unbiased=True)
    assert report.arrays["layers/cka"] == pytest.approx(alike.to_numpy())
    assert says(report, "unequal lengths") and report.table.limit.isna().all()


def test_a_planted_decay_and_a_planted_probe():
    basis = torch.linalg.qr(torch.cat([torch.ones(40, 1), samples(40, 30)], 1))[0][:, 1:]
    x = basis * torch.arange(1, 31) ** -0.75 + 1
    model = randomised(chain(nn.Identity(), nn.Linear(30, 2), nn.Linear(2, 1)))
    found = by_layer(run("layers", model=model, data=(x, basis[:, 3]), layers=["0", "1"]))
    assert found["decay_exponent", "0"] == pytest.approx(1.5)
    assert found["loo_error", "0"] < 1e-6 and found["loo_error", "1"] > 0.5 / 40


@pytest.mark.parametrize(("outputs", "tolerance"), [(2, 1e-9), (40, 0.05)])
def test_the_shares_of_the_ntk(outputs, tolerance):
    model = chain(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, outputs))
    model, x = randomised(model), samples(60, 4)
    traces = [
        float(k.sum()) for k in nnrmt.empirical_ntk_by_layer(model, x, diagonal=True).values()
    ]
    report = run("layers", model=model, data=x, quantities="ntk_share")
    exact = dict(zip(["1", "3", "(rest)"], np.divide(traces, sum(traces)), strict=True))
    assert by_layer(report)["ntk_share"].to_dict() == pytest.approx(exact, abs=tolerance)
    assert says(report, "standard error") == (outputs > 10)


def convolutional(width):
    first, second = nn.Conv1d(2, width, 3, padding=1), nn.Conv1d(width, width, 3, padding=1)
    return chain(
        first,
        nn.GroupNorm(1, width),
        nn.ReLU(),
        second,
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(4 * width, 1),
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"model": "mlp", "depth": 2, "bias_std": 0.5, "n": 8, "dim": 6},
        {"model": convolutional, "data": samples(8, 2, 4), "pool": "mean"},
        {"model": convolutional, "data": samples(8, 2, 4), "pool": "last"},
    ],
    ids=["mlp", "mean", "last"],
)
def test_wide_networks_are_near_their_limits(keys):
    table = run("layers", width=200, trials=5, **keys).table
    assert table.limit.notna().equals(table.measured.notna())
    quantities = ["squared_norm", "cosine", "token_cosine", "ntk_share", "effective_rank"]
    groups = table[table.quantity.isin(quantities)].groupby(["quantity", "layer"])
    measured, limit = groups.measured.mean(), groups.limit.mean()
    allowed = 4 * groups.measured.sem() + 8 / 200 * limit.abs()  # a bias of order n/width
    assert ((measured - limit).abs() < allowed).all()
    assert ((measured - 1.3 * limit).abs() > allowed).mean() > 0.7


def test_collapsed_samples_have_no_centred_numbers():
    keys = {"model": "mlp", "depth": 6, "weight_std": 0.02, "bias_std": 1, "activation": "tanh"}
    report = run("layers", n=10, dim=5, width=20, trials=1, **keys)
    for column in "measured", "limit":
        last = by_layer(report, column).xs("activation#6", level="layer")
        assert last.cosine == pytest.approx(1) and last.effective_rank == pytest.approx(1)
        assert last[["centred_effective_rank", "loo_error", "decay_exponent"]].isna().all()
    assert np.isnan(report.arrays["layers/cka"][-1]).all() and says(report, "within rounding")


def test_tensorboard_steps_through_the_layers(tmp_path):
    keys = {"model": "mlp", "n": 8, "dim": 6, "width": 16, "trials": 1, "figures": False}
    report = run("layers", quantities="cosine", **keys)
    events = EventAccumulator(str(report.save(tmp_path))).Reload()
    points = {e.step: e.value for e in events.Scalars("layers/ck/cosine/measured")}
    assert points == pytest.approx(dict(enumerate(by_layer(report)["cosine"], 1)))


@pytest.mark.parametrize("keys", [{"pool": "max"}, {"quantities": "cosines"}, {"n": 3}])
def test_refusals(keys):
    with pytest.raises(nnrmt.InputError):
        run("layers", **{"n": 8, "dim": 4, "width": 8} | keys)


def test_deep_networks_turn_chaotic_on_the_edge():
    keys = {"activation": "tanh", "normalize": False, "width": 150, "n": 4, "hidden_layers": 24}
    table = run("criticality", bias_stds=[0.3], trials=4, **keys).table
    assert table.limit[0] == pytest.approx(nnrmt.criticality("tanh", 1, 0.3).critical_weight_std)
    assert abs(table.measured.mean() - table.limit[0]) < 4 * table.measured.sem() < 0.2
