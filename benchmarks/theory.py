"""The expected kernels against neural-tangents, and the spectral laws against freealg.

Everything of ours is float64. Errors are the largest absolute ones, against the plain methods of
benchmarks/oracles.py.
"""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from benchmarks import oracles
from benchmarks.harness import NO_PEER, Row, ask_peer, gaussian_data, medians, seconds
from nnrmt.activations import Activation
from nnrmt.numerics.spectra import eigenvalues
from nnrmt.theory.kernels import expected_ck, expected_ntk
from nnrmt.theory.laws import DeformedMarchenkoPastur, DeformedSemicircle, Law

EXPECTED = {"ck": expected_ck, "ntk": expected_ntk}
CHECKED = 24  # the rows and columns that are compared with an oracle
POINTS = 400  # of a density


def run(neural_tangents: str | None, freealg: str | None) -> Iterator[Row]:
    """The arguments are the interpreters of the peers' environments, where there are any."""
    yield from smooth_kernels(neural_tangents)
    yield few_atoms(freealg)
    yield from many_atoms()
    yield from kinked_kernels()


def smooth_kernels(python: str | None, n: int = 1000) -> Iterator[Row]:
    """The peer runs in float64, as we do."""
    x, tanh, corner = gaussian_data(n), Activation("tanh"), np.s_[:CHECKED, :CHECKED]
    exact = oracles.tanh_kernels(x[:CHECKED].numpy(), tanh.raw_std)
    times = medians(15, **{name: partial(job, tanh, x) for name, job in EXPECTED.items()})
    for name, job in EXPECTED.items():
        what, target = f"`expected_{name}`, tanh, n = {n}", "100× neural-tangents, more accurate"
        ours, error = times[name], _gap(job(tanh, x).numpy()[corner], exact[name])
        if python is None:
            yield Row(what, f"{ours:.3g} s; {NO_PEER}", target, None, f"{error:.0e}")
            continue
        problem = {"std": tanh.raw_std, "get": "nngp" if name == "ck" else "ntk"}
        (peer,) = ask_peer(python, "neural_tangents_numerical.py", [problem | {"x": x.numpy()}])
        theirs, their_error = float(peer["seconds"]), _gap(peer["kernel"][corner], exact[name])
        yield Row(
            what,
            f"{theirs / ours:.0f}×: {ours:.3g} s against {theirs:.3g} s",
            target,
            theirs >= 100 * ours and error < their_error,
            f"{error:.0e} (peer {their_error:.0e})",
        )


def few_atoms(python: str | None, count: int = 100, ratio: float = 0.5) -> Row:
    atoms = np.linspace(0.5, 3, count)
    law = DeformedMarchenkoPastur(atoms, ratio)
    points = np.linspace(*law.support(), POINTS + 2)[1:-1]
    exact = oracles.marchenko_pastur_density(atoms, ratio, points)
    ours = medians(15, job=lambda: DeformedMarchenkoPastur(atoms, ratio).pdf(points))["job"]
    missing = abs(oracles.mass(law) - 1)
    what = f"deformed Marchenko–Pastur, {count} atoms, {POINTS} points"
    target = "no slower than freealg, mass 1 to 1e-6"
    error = f"mass {missing:.0e}, density {_gap(law.pdf(points), exact):.0e}"
    if python is None:
        return Row(what, f"{ours:.3g} s; {NO_PEER}", target, None, error)
    problem = {"atoms": atoms, "ratio": ratio, "points": points}
    (peer,) = ask_peer(python, "freealg_density.py", [problem])
    theirs = float(peer["seconds"])
    measured = f"{theirs / ours:.3g}×: {ours:.3g} s against {theirs:.3g} s"
    error += f" (peer {_gap(peer['density'], exact):.0e})"
    return Row(what, measured, target, ours <= theirs and missing < 1e-6, error)


def many_atoms(n: int = 2000, ratio: float = 0.25) -> Iterator[Row]:
    population = eigenvalues(expected_ck("tanh", gaussian_data(n)))

    def density(family: type[DeformedMarchenkoPastur | DeformedSemicircle]) -> Law:
        law = family(population, ratio)
        law.pdf(np.linspace(*law.support(), POINTS))
        return law

    for family in (DeformedMarchenkoPastur, DeformedSemicircle):
        ours = medians(3, job=partial(density, family))["job"]
        what = f"`{family.__name__}`, {n} eigenvalues, {POINTS} points and the edges"
        error = f"mass {abs(oracles.mass(density(family)) - 1):.0e}"
        yield Row(what, f"{ours:.2g} s", "at most 1 s", ours <= 1, error)


def kinked_kernels(n: int = 2000) -> Iterator[Row]:
    what, target = f"a clamp as a plain callable, {n} image patches", "under 20 s, right to 1e-5"
    if find_spec("sklearn") is None:
        yield Row(what, "scikit-learn, which has the images, is not installed", target, None)
        return
    x, (low, high) = _patches(n), (-0.5, 1.5)
    unit = torch.nn.functional.normalize(x)
    cosines = unit @ unit.T
    # The hardest entries are those of the most nearly parallel rows.
    closest = cosines.tril(-1).flatten().topk(CHECKED // 4).indices
    some = torch.cat([closest // n, closest % n, torch.arange(CHECKED // 2)])
    exact = oracles.clamp_kernels(x[some].numpy(), low, high)
    kernels: dict[str, Tensor] = {}

    def compute(name: str) -> None:
        clamp = Activation(lambda z: z.clamp(low, high), normalize=False)
        kernels[name] = EXPECTED[name](clamp, x)

    for name in EXPECTED:
        ours = seconds(partial(compute, name))
        error = _gap(kernels[name][some][:, some].numpy(), exact[name])
        label = f"`expected_{name}`, {what} of median cosine {cosines.median():.2f}"
        yield Row(label, f"{ours:.3g} s", target, ours < 20 and error < 1e-5, f"{error:.0e}")
    # A clamp is affine between its kinks, which allows a closed form. SELU is not.
    ours = seconds(partial(expected_ntk, torch.selu, x))
    yield Row(
        "`expected_ntk`, SELU as a plain callable, on the same",
        f"{ours:.3g} s",
        "under 20 s",
        ours < 20,
    )


def _patches(n: int, side: int = 32) -> Tensor:
    """Colour patches of scikit-learn's two photographs, uncentred, and of mean norm 1."""
    from sklearn.datasets import load_sample_images
    from sklearn.feature_extraction.image import extract_patches_2d

    patches = [
        extract_patches_2d(image, (side, side), max_patches=n // 2, random_state=0)
        for image in load_sample_images().images
    ]
    rows = torch.from_numpy(np.concatenate(patches)).flatten(1).double()
    return rows / rows.norm(dim=1).mean()


def _gap(values: np.ndarray, exact: np.ndarray) -> float:
    return float(np.abs(values - exact).max())
