import copy

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import nnrmt


def problem():
    torch.manual_seed(0)
    layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 3)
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
        h = copy.deepcopy(model).double().eval()[:4](x.double()).detach()
        return h @ h.T / 16

    initial = kernel()
    train(model, x, y, lambda step: None)
    k, same = kernel(), (y[:, None] == y).double()
    expected = {
        "ck/lambda_min": torch.linalg.eigvalsh(k)[0],
        "ck/lambda_max": torch.linalg.eigvalsh(k)[-1],
        "ck/effective_rank": k.trace() ** 2 / (k @ k).trace(),
        "ck/alignment": (k * same).sum() / k.norm() / same.norm(),
        "ck/drift": (k - initial).norm() / initial.norm(),
    }
    assert monitor.log(5) == pytest.approx({tag: float(value) for tag, value in expected.items()})


def test_monitoring_logs_to_the_writer_and_leaves_the_training_as_it_was(tmp_path):
    (watched, x, y), (plain, _, _) = problem(), problem()
    with SummaryWriter(tmp_path) as writer:
        monitor = nnrmt.KernelMonitor(watched, x, y, writer, every=2)
        train(watched, x, y, monitor.log)
    train(plain, x, y, lambda step: None)
    assert all(map(torch.equal, watched.state_dict().values(), plain.state_dict().values()))
    assert all(module.training for module in watched.modules())

    events = EventAccumulator(str(tmp_path)).Reload()
    logged = {event.step: event.value for event in events.Scalars("kernels/ntk/drift")}
    assert logged == pytest.approx({step: monitor.history[step]["ntk/drift"] for step in (0, 2, 4)})
    assert "kernels/ck/eigenvalues" in events.Tags()["histograms"]
