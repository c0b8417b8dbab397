"""The compiled rules. A C++ compiler takes too long here, so the traced graph is run as it is."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nnrmt import limit_kernels
from nnrmt.theory.limits import fusion
from tests.theory.limits.zoo import conv, dense

COMPILE = torch.compile


@pytest.fixture
def job():
    """Kernels of several tiles, with two equal samples, and with taps both few and many."""
    x = torch.randn(5, 2, 6, 6, dtype=torch.float64)
    x[4] = x[0]

    def kernels(activation=nn.ReLU):
        torch.manual_seed(0)
        layers = conv(2, 32, padding=1), activation(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model = nn.Sequential(*layers, dense(32, 32), nn.ReLU(), dense(32, 1))
        return limit_kernels(model, x, kernels=["ntk"], memory=1e6).ntk

    return kernels


def compile_by(monkeypatch, backend):
    monkeypatch.setattr(fusion, "LEAST_SECONDS", 0)
    monkeypatch.setattr(torch, "compile", backend)


def test_one_graph_of_the_rules_serves_every_tile(job, monkeypatch):
    expected, graphs, calls = job(), [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *tensors: calls.append(None) or graph(*tensors)

    compile_by(monkeypatch, lambda f, options, **how: COMPILE(f, backend=backend, **how))
    assert_close(job(), expected, rtol=1e-13, atol=0)
    assert len(graphs) == 1 and len(calls) > 3
    assert set(fusion._OPTIONS) <= set(torch._inductor.list_options())


def no_compiler(known):
    raise RuntimeError("No working C++ compiler found")


@pytest.mark.parametrize("compiled", [no_compiler, lambda known: {"ntk": torch.ones(5, 5)}])
def test_a_compiler_that_fails_or_errs_is_done_without(job, monkeypatch, compiled):
    expected = job()
    compile_by(monkeypatch, lambda *args, **options: compiled)
    assert job().equal(expected)


def test_short_work_and_series_are_not_compiled(job, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda *args, **options: calls.append(None))
    job()
    monkeypatch.setattr(fusion, "LEAST_SECONDS", 0)
    job(nn.Tanh)
    assert not calls
