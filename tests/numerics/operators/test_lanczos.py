"""The iterations, on planted spectra that are hard for them."""

import numpy as np
import pytest
import torch

from nnrmt import AccuracyWarning, InputError, ks_distance
from nnrmt.numerics.operators import DenseOperator, FactorOperator, distance, lanczos
from tests.numerics.operators.contract import draw
from tests.numerics.operators.planted import MatrixFree, N, planted, ranks

SPECTRA = {
    "flat": 1 + ranks() / N,
    "steep": ranks() ** -3,
    "singular": (ranks() <= 200) / ranks(),
    "atoms": 1.0 + 2 * (ranks() <= 200) + ranks() * (ranks() < 10),
    "triples": 1e-20 * (ranks() / 3).ceil() ** -0.5,
    "zero": 0 * ranks(),
}


pytestmark = pytest.mark.usefixtures("always_estimating")


@pytest.mark.parametrize("name", SPECTRA)
def test_the_spectrum_is_within_its_error(name):
    spectrum = MatrixFree(planted(SPECTRA[name])).spectrum(0.06)
    assert ks_distance(SPECTRA[name], spectrum) <= spectrum.error <= 0.06
    assert ks_distance(1.5 * SPECTRA[name] + 1e-8, spectrum) > spectrum.error


@pytest.mark.parametrize("name", SPECTRA)
def test_top_finds_every_copy_of_an_eigenvalue(name):
    exact = SPECTRA[name].sort(descending=True).values[:12]
    found = MatrixFree(planted(SPECTRA[name])).top(12)[0]
    torch.testing.assert_close(found, exact, rtol=0, atol=1e-10 * float(exact[0]) or 1e-14)


def test_the_error_sets_the_number_of_steps():
    flat, steep = (MatrixFree(planted(SPECTRA[name])) for name in ("flat", "steep"))
    flat.spectrum(0.1), steep.spectrum(0.1)
    assert steep.products > 3 * flat.products


def test_too_few_steps_are_reported(monkeypatch):
    monkeypatch.setattr(lanczos, "_MOST_STEPS", 30)
    with pytest.warns(AccuracyWarning, match="after 30 Lanczos steps"):
        assert MatrixFree(planted(SPECTRA["steep"])).spectrum(0.1).error > 0.1


def test_the_density_and_the_quantiles_of_a_uniform_spectrum():
    for kind, tolerance in ((DenseOperator, 0.1), (MatrixFree, 0.2)):
        spectrum = kind(planted(SPECTRA["flat"])).spectrum(0.04)
        np.testing.assert_allclose(spectrum.pdf([0.9, 1.3, 1.7, 2.1]), [0, 1, 1, 0], rtol=tolerance)
        np.testing.assert_allclose(spectrum.quantile([0.25, 0.5]), [1.25, 1.5], atol=0.04)


def test_a_narrow_factor_is_exact():
    factor = draw(5 * N, 6)
    op, exact = FactorOperator(factor), torch.linalg.svdvals(factor).numpy() ** 2
    spectrum = op.spectrum()
    assert (spectrum.error, spectrum.atoms) == (0, [(0, 1 - 6 / len(factor))])
    np.testing.assert_allclose(spectrum.eigenvalues[:-7:-1], exact)
    np.testing.assert_allclose(spectrum.cdf(1.001 * exact), 1 - np.arange(6) / len(factor))
    np.testing.assert_allclose(op.top(8)[0], np.r_[exact, 0, 0])


@pytest.mark.parametrize("step", [0, 1e-10, 1])
def test_the_distance_between_two_kernels(step):
    f, change = draw(2, N, 30)
    g = f + step * change
    exact = float((step * (f @ change.T + change @ f.T) + step**2 * change @ change.T).norm())
    assert distance(FactorOperator(f), FactorOperator(g)) == pytest.approx(exact, 1e-5, 0)
    for kind, tolerance in ((DenseOperator, 1e-5), (MatrixFree, 0.01)):  # four standard errors
        assert distance(kind(f @ f.T), kind(g @ g.T)) == pytest.approx(exact, tolerance, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DenseOperator(torch.eye(2), symmetric=False).spectrum(), "without x2"),
        (lambda: DenseOperator(torch.eye(2)).top(3), "k=3"),
        (lambda: DenseOperator(torch.eye(2)).spectrum(0), "tolerance=0"),
        (lambda: DenseOperator(-torch.eye(2)).spectrum(), "Gram matrix"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_an_argument_that_requires_grad_is_told_that_it_gets_none():
    op, v = DenseOperator(torch.eye(3)), torch.ones(3, requires_grad=True)
    for call in (op.__matmul__, op.alignment, op.spectrum().cdf):
        with pytest.warns(UserWarning, match="requires grad"):
            call(v)
