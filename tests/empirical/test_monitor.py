import copy
import math
from contextlib import nullcontext

import pytest
import torch
from numpy.testing import assert_allclose
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import nnrmt
from nnrmt.empirical import monitor as monitoring
from tests.empirical.oracle import batch_ntk, looped_ntk, summed
from tests.numerics.operators.contract import cosine

pytestmark = pytest.mark.filterwarnings("error")


def centred(matrix):
    return matrix - matrix.mean(0) - matrix.mean(1, keepdim=True) + matrix.mean()


def in_float64(model):
    return copy.deepcopy(model).double().eval()


def assert_spectrum(monitor, name, kernel):
    monitor.log(0)
    exact = torch.linalg.eigvalsh(kernel.detach())
    assert_allclose(monitor.eigenvalues[0][name], exact, rtol=0, atol=1e-12 * float(exact[-1]))


def problem():
    torch.manual_seed(0)
    layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 3)
    layers[1].running_var.fill_(0.5)  # as if fitted
    return nn.Sequential(*layers), torch.randn(12, 4), torch.arange(12) % 3


def train(model, x, y, after_backward):
    torch.manual_seed(1)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(5):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        after_backward(step)
        optimiser.step()


def test_the_numbers_are_those_of_the_features():
    model, x, y = problem()
    monitor = nnrmt.KernelMonitor(model, x, y, kernels=["ck"])

    def kernel():
        h = in_float64(model)[:4](x.double()).detach()
        return h @ h.T / 16

    initial = kernel()
    train(model, x, y, lambda step: None)
    k, same = kernel(), (y[:, None] == y).double()
    expected = {
        "ck/lambda_min": torch.linalg.eigvalsh(k)[0],
        "ck/lambda_max": torch.linalg.eigvalsh(k)[-1],
        "ck/effective_rank": k.trace() ** 2 / (k @ k).trace(),
        "ck/alignment": cosine(k, same),
        "ck/centred_alignment": cosine(centred(k), centred(same)),
        "ck/drift": (k - initial).norm() / initial.norm(),
    }
    assert monitor.log(5) == pytest.approx({tag: float(value) for tag, value in expected.items()})
    assert_allclose(monitor.eigenvalues[5]["ck"], torch.linalg.eigvalsh(k), atol=1e-13)


@pytest.mark.parametrize("batch_statistics", [False, True])
def test_monitoring_logs_to_the_writer_and_leaves_the_training_as_it_was(
    tmp_path, batch_statistics
):
    (watched, x, y), (plain, _, _) = problem(), problem()
    with SummaryWriter(tmp_path) as writer:
        monitor = nnrmt.KernelMonitor(
            watched, x, y, writer, every=2, weights="0", batch_statistics=batch_statistics
        )
        train(watched, x, y, monitor.log)
    train(plain, x, y, lambda step: None)
    assert all(map(torch.equal, watched.state_dict().values(), plain.state_dict().values()))
    assert all(module.training for module in watched.modules())

    events = EventAccumulator(str(tmp_path)).Reload()
    logged = {event.step: event.value for event in events.Scalars("kernels/ntk/drift")}
    assert logged == pytest.approx({step: monitor.history[step]["ntk/drift"] for step in (0, 2, 4)})
    assert {"kernels/ck/eigenvalues", "weights/0.weight/eigenvalues"} < {
        *events.Tags()["histograms"]
    }
    assert len(events.Scalars("weights/0.weight/edge")) == 3


@pytest.mark.parametrize("matrix_free", [False, True])
def test_batch_norm_that_was_never_fitted_uses_the_statistics_of_the_samples(matrix_free):
    model, x, y = problem()
    model[1].reset_running_stats()
    monitor = nnrmt.KernelMonitor(model, x, matrix_free=matrix_free)
    assert not nnrmt.KernelMonitor(model, x, batch_statistics=False).batch_statistics
    train(model, x, y, lambda step: None)  # which fits them, but must not change the kind of kernel
    twin = in_float64(model)
    twin[1].train()
    assert_spectrum(monitor, "ntk", summed(batch_ntk(twin, x.double())))
    h = twin[:4](x.double())
    assert_spectrum(monitor, "ck", h @ h.T / 16)


def test_the_kernels_can_be_made_in_float32():
    model, x, _ = problem()
    exact, narrow = (nnrmt.KernelMonitor(model, x, dtype=d).log(0) for d in (None, torch.float32))
    assert narrow == pytest.approx(exact, rel=1e-4, abs=1e-5)
    assert narrow != pytest.approx(exact, rel=1e-10)


@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.parametrize("scale", [0, 1e-200, 1e-100, 1e-15, 1e15, 1e30, 1e100, 1e200, math.nan])
def test_no_size_of_the_weights_stops_the_training(scale, matrix_free, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, False), nn.Linear(8, 1, False)).double()
    x, y = torch.randn(3, 4), [0, 1, 1]
    is_measured = scale < 1e200 and not (matrix_free and scale in (1e-100, 1e100))
    with SummaryWriter(tmp_path) as writer:
        monitor = nnrmt.KernelMonitor(model, x, y, writer, weights=True, matrix_free=matrix_free)
        before = monitor.log(0)
        for weight in model.parameters():
            weight.detach().mul_(scale)
        with nullcontext() if is_measured else pytest.warns(nnrmt.AccuracyWarning, match="as NaN"):
            after = monitor.log(1)
    assert list(after) == list(before)
    assert is_measured or all(math.isnan(after[tag]) for tag in after if "weight" not in tag)
    assert math.isnan(after["0.weight/lambda_max"]) != (scale < 1e200)
    events = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    for name in ("ck", "ntk") if is_measured else ():
        expected = before[f"{name}/lambda_max"] * scale**2
        assert after[f"{name}/lambda_max"] == pytest.approx(expected, rel=1e-9, abs=0)
        assert sum(events.Histograms(f"kernels/{name}/eigenvalues")[1].histogram_value.bucket) == 3
        if scale in (1e-100, 1e100):
            assert math.isnan(after[f"{name}/alignment"])
        elif scale**2:
            assert after[f"{name}/drift"] == pytest.approx(abs(scale**2 - 1))
            for tag in "effective_rank", "alignment", "centred_alignment":
                assert after[f"{name}/{tag}"] == pytest.approx(before[f"{name}/{tag}"]), tag


def test_chosen_parameters_and_several_layers():
    model, x, _ = problem()
    monitor = nnrmt.KernelMonitor(model, x, layer=["0", None, ""], parameters="*.bias")
    model, x = in_float64(model), x.double()
    biases = [model[index].bias for index in (0, 1, 4)]
    assert_spectrum(monitor, "ntk", summed(looped_ntk(model, x, parameters=biases)))
    for name, h in {"ck_0": model[0](x), "ck": model[:4](x), "ck_output": model(x)}.items():
        assert_spectrum(monitor, name, h @ h.T / h.shape[1])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 8), nn.Linear(8, 2)

    def pooled(self, ids, mask):
        return (self.embedding(ids) * mask[..., None]).sum(1).tanh()

    def forward(self, ids, mask):
        return {"logits": self.head(self.pooled(ids, mask))}


def test_a_bfloat16_model_on_masked_token_ids_is_measured_in_float64():
    torch.manual_seed(0)
    model, ids, mask = Tagger().bfloat16(), torch.randint(30, (20, 5)), torch.rand(20, 5) < 0.7
    x = {"mask": mask, "ids": ids}
    monitor = nnrmt.KernelMonitor(model, x, select="logits", weights=True)
    model = in_float64(model)

    def logits(rows):
        return model(ids[rows], mask[rows])["logits"]

    ntk = looped_ntk(logits, torch.arange(20), parameters=list(model.parameters()))
    assert_spectrum(monitor, "ntk", summed(ntk))
    assert_spectrum(monitor, "ck", model.pooled(ids, mask) @ model.pooled(ids, mask).T / 8)


class Slope(nn.Module):
    def __init__(self):
        super().__init__()
        self.u = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))

    def forward(self, x):
        return torch.autograd.grad(self.u(x).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_that_differentiates_in_forward(mode, matrix_free):
    torch.manual_seed(0)
    model, x = Slope().double(), torch.randn(6, 1, dtype=torch.float64, requires_grad=True)
    ntk, h = summed(looped_ntk(model, x)), model.u[:2](x)
    with mode():
        monitor = nnrmt.KernelMonitor(model, x, matrix_free=matrix_free)
        assert_spectrum(monitor, "ntk", ntk)
        assert_spectrum(monitor, "ck", h @ h.T / 8)


def test_a_loader_brings_its_labels():
    model, x, y = problem()
    loader = DataLoader(TensorDataset(x, y), batch_size=5, shuffle=True)
    assert nnrmt.KernelMonitor(model, loader).log(0) == nnrmt.KernelMonitor(model, x, y).log(0)


def alignment_with(y, **options):
    """Of a kernel that is 1 within each of 50 classes of three, and 0 between them."""
    x = torch.eye(50).repeat(3, 1)
    monitor = nnrmt.KernelMonitor(nn.Linear(50, 1), x, y, kernels="ck", **options)
    return monitor.log(0)["ck/alignment"]


def test_many_class_ids_are_classes():
    ids = torch.arange(150) % 50
    for y in (ids, 7 * ids.numpy() + 100, [f"class {i}" for i in ids], torch.eye(50)[ids]):
        assert alignment_with(y) == pytest.approx(1)
    assert alignment_with(ids, task="regression") == pytest.approx(50**-0.5)
    for y, task, alignment in (
        (ids.float(), "regression", 50**-0.5),
        (torch.arange(150), "classification", 3**-0.5),
    ):
        assert alignment_with(y, task=task) == pytest.approx(alignment)
        with pytest.raises(nnrmt.InputError, match="task='regression'"):
            alignment_with(y)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_weights_stay_at_the_edge_until_a_spike_leaves_it(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(100, 100, 4)).to(device)  # entries of variance 1/1200
    x, weight = torch.ones(1, 100, 4), model[0].weight.detach()
    monitor = nnrmt.KernelMonitor(model, x, kernels=[], weights=True)
    before = monitor.log(0)
    weight += 0.01  # of squared singular value 4
    after = monitor.log(1)
    # Four standard errors of the entries' variance, and three Tracy–Widom scales.
    assert after["0.weight/edge"] == before["0.weight/edge"] == pytest.approx(30**2 / 1200, 0.02)
    assert before["0.weight/lambda_max"] == pytest.approx(before["0.weight/edge"], 0.06)
    assert (before["0.weight/outliers"], after["0.weight/outliers"]) == (0, 1)
    exact = torch.linalg.svdvals(weight.cpu().double().flatten(1)).flip(0) ** 2
    assert_allclose(monitor.eigenvalues[1]["0.weight"], exact)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_operators_take_over_where_matrices_would_not_fit(monkeypatch, always_estimating, device):
    model, x, y = problem()[0].to(device), torch.randn(600, 4), torch.arange(600) % 3
    dense = nnrmt.KernelMonitor(model, x, y, parameters="4")
    with monkeypatch.context() as patch, pytest.warns(nnrmt.AccuracyWarning, match="operators"):
        patch.setattr(monitoring, "fits_in_memory", lambda size, device: size < 1e7)
        free = nnrmt.KernelMonitor(model, x, y, parameters="4")
    train(model, x.to(device), y.to(device), lambda step: None)
    exact, found = dense.log(5), free.log(5)
    assert math.isnan(found.pop("ntk/lambda_min"))
    assert exact["ntk/drift"] > 0.1
    for tag, value in found.items():
        # The narrow CK is exact. The NTK's norms are within four standard errors.
        assert value == pytest.approx(exact[tag], 1e-9 if tag.startswith("ck") else 0.02), tag
    spectrum = free.spectra[5]["ntk"]
    assert nnrmt.ks_distance(dense.eigenvalues[5]["ntk"], spectrum, spectrum.resolution) < 0.02
    assert list(free.eigenvalues[5]) == ["ck"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [0, 1]}, "y has 2"),
        ({"y": 1}, "one label for each"),
        ({"y": ["a"] * 12, "task": "regression"}, "^task=regression"),
        ({"kernels": []}, "at least one"),
        ({"layer": []}, "at least one"),
        ({"layer": ["0", "9"]}, "no layer '9'"),
        ({"weights": "*.bias"}, "no matrix"),
        ({"matrix_free": "auto"}, "matrix_free=auto"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(nnrmt.InputError, match=message):
        nnrmt.KernelMonitor(*problem()[:2], **options)
