"""The benchmarks run, at toy sizes and without their peers, and their oracles are right."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import (
    accuracy,
    cutoffs,
    grid,
    kernels,
    layers,
    module_ntk,
    oracles,
    precision,
    theory,
    training,
)
from benchmarks.harness import NO_GPU, NO_PEER, Row, gaussian_data
from nnrmt import MarchenkoPastur, empirical_ck, empirical_ntk


def test_the_table(monkeypatch, capsys):
    monkeypatch.setattr(theory, "run", lambda *_: [Row("|x|", "2×", "3×", False, "1e-7")])
    command.main(["theory"])
    assert r"| \|x\| | 2× | 3× | **no** | 1e-7 |" in capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["kernel"], "choose from kernels"), (["--freealg", "nowhere/python"], "cannot be run")],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err


def test_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "peak_gigabytes", lambda code: 1.0)
    rows = list(kernels.run(n=16, width=600))
    assert all(float(row.error) < 1e-5 for row in rows if row.error and "CPU" in row.what)
    if not torch.cuda.is_available():
        assert {(row.measured, row.met) for row in rows if "CUDA" in row.what} == {(NO_GPU, None)}


def test_the_floor_counts_the_products_of_a_dense_ntk():
    problem = module_ntk.PROBLEMS[0]  # one pass, then XXᵀ, DDᵀ, AAᵀ and 11ᵀ at half their cost
    assert problem.operations() == 2 * 256 * (256 + 2) * 4096 + 256**2 * (256 + 2 * 4096 + 1)


def test_the_rows_for_tensor_cores_in_emulation():
    rows = kernels.tensor_cores(kernels.Work(gaussian_data(16).float(), 600))
    assert all(1e-6 < float(row.error) < 1e-3 for row in rows if row.error)


def test_precision():
    assert [row.met for row in precision.run(n=16, width=2000) if "auto" in row.what] == [True] * 3


def test_theory_without_the_peers():
    for row in [*theory.smooth_kernels(None, n=8), theory.few_atoms(None, count=5)]:
        assert NO_PEER in row.measured and row.met is None
        assert float(row.error.split()[-1]) < 1e-8


def test_the_oracles_against_closed_forms():
    points, ratio = np.array([0.3, 1, 2]), 0.25
    density = np.sqrt((2.25 - points) * (points - 0.25)) / (2 * np.pi * ratio * points)
    assert oracles.marchenko_pastur_density(np.ones(1), ratio, points) == pytest.approx(density)
    assert oracles.mass(MarchenkoPastur(2.0)) == pytest.approx(1)
    # A clamp to [0, 50] is ReLU, whose kernel is the arc-cosine one.
    angle = 0.4
    found = oracles.clamp_kernels(np.array([[1, 0], [np.cos(angle), np.sin(angle)]]), 0, 50)
    phi = (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / (2 * np.pi)
    assert found["ck"][0] == pytest.approx([0.5, phi])
    psi = np.cos(angle) * (np.pi - angle) / (2 * np.pi)
    assert found["ntk"][0] == pytest.approx([1, phi + psi])


def test_layers(monkeypatch):
    monkeypatch.setattr(layers, "resnet18", lambda: torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3)))
    monkeypatch.setattr(layers, "medians", lambda _, **jobs: dict.fromkeys(jobs, 1.0))
    assert all(float(row.error.split()[0]) < 1e-5 for row in layers.passes(n=4, width=8))


def test_training():
    rows = training.step(4, 8000, training.Method(richness=1.0), 2), training.many_classes(30)
    assert "a plain loop" in rows[0].measured and "that with 3" in rows[1].measured


@pytest.mark.parametrize("norm", grid.NORMS[-2:])
def test_the_grids_own_kernels(norm):
    case = replace(next(grid.cases(0, 1)), norm=norm, depth=2, outputs=2)
    x = torch.tensor(case.x[:5])
    model = case.build(x.shape[1], 8).double()
    exact = {"ck": empirical_ck(model, x), "ntk": empirical_ntk(model, x)}
    torch.testing.assert_close(grid.kernels(model, x), exact)


def test_a_cutoff_lies_where_the_corrected_cells_begin_to_miss():
    effects = np.linspace(0, 1, 201)[:, None]
    measured = np.exp(2 * effects[:, 0]) * np.where(effects[:, 0] > 0.41, 2, 1)
    cells = pd.DataFrame({"measured": measured, "predicted": 1.0, "error": 0.0})
    slopes, found, verdicts = cutoffs.derive(cells, effects, is_corrected=True)
    assert (*slopes, *found) == (2, 0.4) and set(verdicts) == {"within 5%", "empty"}


def test_one_case_of_the_accuracy_grid(monkeypatch):
    monkeypatch.setattr(accuracy, "TRIALS", 2)
    case = replace(next(grid.cases(0, 1)), n=24, depth=1, widths=[16, 40, 80], ridges=[0.1])
    *_, whole = (row for row in accuracy.summary(accuracy.cells_of(case)) if row.what == "all")
    assert "within 15%" in whole.measured and whole.met is not None
