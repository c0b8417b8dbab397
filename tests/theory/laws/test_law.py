from functools import partial

import numpy as np
import pytest
import torch

import nnrmt

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
LAWS = [
    nnrmt.MarchenkoPastur(0.5),
    nnrmt.DeformedSemicircle([1.0, 2.0], 0.5),
    nnrmt.DeformedMarchenkoPastur([1.0, 2.0], 2).affine(-1, 3),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("law", LAWS, ids=["plain", "semicircle", "affine"])
def test_a_law_takes_a_tensor_as_it_takes_an_array(law, device):
    t = torch.tensor([[0.5], [1.25]], dtype=torch.bfloat16, device=device)
    same = np.array([[0.5], [1.25]])
    assert (law.pdf(same) > 0).all()
    for function in (law.pdf, law.cdf, law.stieltjes):
        np.testing.assert_array_equal(function(t), function(same))
    np.testing.assert_array_equal(law.stieltjes((1j * t.float()).conj()), law.stieltjes(-1j * same))


@pytest.mark.parametrize("device", DEVICES)
def test_the_functions_of_rows_and_spectra_take_tensors(device):
    x = torch.eye(30, device=device)
    limit = nnrmt.ridge_limit("relu", 1, 0.1, spectrum=x.diagonal())
    assert limit == pytest.approx(nnrmt.ridge_limit("relu", 1, 0.1, spectrum=[1.0]))
    assert nnrmt.phi0("relu", x).device == nnrmt.psi0("relu", x).device == x.device
    (law,) = nnrmt.deep_ck_laws("relu", x, [120])
    assert law.support() == pytest.approx((0.25, 2.25))


def test_an_argument_that_requires_grad_is_told_that_it_gets_none():
    law, t = LAWS[0], torch.tensor([0.5, 1.25], requires_grad=True)
    others = nnrmt.DeformedMarchenkoPastur, nnrmt.DeformedSemicircle
    calls = [law.pdf, law.cdf, law.stieltjes, partial(nnrmt.ks_distance, law=law)]
    for call in calls + [partial(kind, ratio=0.5) for kind in others]:
        with pytest.warns(UserWarning, match="requires grad") as caught:
            call(t)
        assert [warning.filename for warning in caught] == [__file__]
    with torch.no_grad():
        np.testing.assert_array_equal(law.pdf(t), law.pdf([0.5, 1.25]))
