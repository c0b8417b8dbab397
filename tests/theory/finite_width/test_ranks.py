"""A CK's eigenvalues by rank and its labels' shares, against plain draws of deep networks."""

import numpy as np
import pytest
import torch

from nnrmt.theory.answers import Refusal
from nnrmt.theory.finite_width.ranks import ranked, top_share
from tests.theory.finite_width.networks import (
    OneLayer,
    as_users_write_them,
    assert_describes,
    chain_of,
    draw,
    gaussian_rows,
    is_near,
    ladder_of,
    rows,
)


@pytest.mark.parametrize("kind", ["iid", "default", "kaiming", "biased"])
def test_the_largest_eigenvalue_of_one_layer_has_its_mean_and_its_spread(kind):
    net = OneLayer(gaussian_rows(100, 100)) if kind == "iid" else as_users_write_them(kind)
    largest = net.spectra("ck", 80, 100)[:, -1]
    assert_describes(ranked(net.ladder, "ck", 80).largest(), largest, 0.02, 0.4)


@pytest.mark.parametrize(("activation", "bias"), [("tanh", 0), ("relu", 0.1)])
def test_the_recursion_follows_each_rank_and_several_columns_of_labels(activation, bias):
    x, _, parity, _ = rows("digits", 80, 0)
    y, chain = torch.cat([parity, 10 * x[:, 20:22]], dim=1), chain_of(64, 80, 3, activation, bias)
    ladder, generator = ladder_of(lambda width: chain, x), torch.Generator().manual_seed(0)
    kernel, limit = ranked(ladder, "ck", 80), ladder.kernel("ck", 80).limit.eigenpairs
    draws = [torch.linalg.eigh(draw(chain, "ck", x, 80, generator)) for _ in range(80)]
    values = np.stack([values for values, _ in draws])
    for rank in (1, 2, 3, 5):
        assert is_near(kernel.eigenvalue(rank), values[:, -rank], 0.04)
        share = np.mean([top_share(vectors, y, rank) for _, vectors in draws])
        assert kernel.label_share(y, rank) == pytest.approx(share, abs=0.04)
    assert abs(top_share(limit[1], y, 5) - share) > 0.04
    assert not is_near(float(limit[0][-2]), values[:, -2], 0.04)
    assert kernel.largest().std == pytest.approx(values[:, -1].std(), rel=0.4)


def test_labels_with_a_mean_overlap_the_constant_that_biases_add():
    x, _, y, _ = rows("digits", 60, 0)
    chain, generator = chain_of(64, 60, 3, "erf", 0.2), torch.Generator().manual_seed(0)
    draws = [torch.linalg.eigh(draw(chain, "ck", x, 60, generator))[1] for _ in range(40)]
    share = np.mean([top_share(vectors, y + 2, 3) for vectors in draws])
    kernel = ranked(ladder_of(lambda width: chain, x), "ck", 60)
    assert share > 0.6 and kernel.label_share(y + 2, 3) == pytest.approx(share, abs=0.04)


def test_the_outlier_from_the_noise_in_the_rows_norms_is_not_passed_off():
    x, chain = gaussian_rows(80, 80), chain_of(80, 80, 5, "abs")
    kernel, generator = ranked(ladder_of(lambda w: chain, x), "ck", 80), torch.Generator()
    with pytest.raises(Refusal, match="rows' norms"):
        kernel.eigenvalue(1)
    drawn = [torch.linalg.eigvalsh(draw(chain, "ck", x, 80, generator))[-1] for _ in range(30)]
    assert not is_near(kernel.spectrum.eigenvalues[0], np.array(drawn), 0.1)


def test_the_lowest_ranks_are_withheld_and_those_beyond_the_width_are_zero():
    kernel = ranked(as_users_write_them("default").ladder, "ck", 30)
    assert kernel.eigenvalue(31) == 0
    with pytest.raises(Refusal):
        kernel.eigenvalue(28)
