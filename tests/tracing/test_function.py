"""What `select=` picks from the output of a model."""

import pytest

from nnrmt import (
    InputError,
    empirical_ck,
    empirical_ntk,
)
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.tracing.models import IDS, MASK, MODEL, NTKS


@NTKS
@pytest.mark.parametrize(
    "select",
    ["logits", lambda out: out["logits"], lambda out, x: out["logits"] * x["ids"].any(1)[:, None]],
)
def test_select_picks_the_output(ntk, select):
    kernel = ntk(MODEL, {"ids": IDS, "as_dict": True}, select=select)
    assert_matches(kernel, summed(looped_ntk(MODEL, IDS)))


def test_select_picks_the_features_of_a_ck():
    def pooled(out, x):
        return (out["hidden"] * x["mask"][..., None]).sum(1) / x["mask"].sum(1, keepdim=True)

    x = {"ids": IDS, "mask": MASK, "as_dict": True}
    h = pooled(MODEL(**x), x).detach()
    assert_matches(empirical_ck(MODEL, x, select=pooled), h @ h.T / 30)
    with pytest.raises(InputError, match="Pass one of them"):
        empirical_ck(MODEL, x, layer="body", select=pooled)


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (None, "returns dict with the keys 'hidden', 'logits'.*select="),
        ("scores", "KeyError.*'hidden', 'logits'"),
        (lambda out: out["logits"].argmax(1), "`select` returns a tensor of torch.int64"),
        (lambda out: out["logits"].log_softmax(0), "couples"),
        (lambda out: (out["hidden"] * MASK[..., None]).sum(1), "take two arguments"),
    ],
)
def test_a_bad_selection_is_explained(select, message):
    with pytest.raises(InputError, match=message):
        empirical_ntk(MODEL, {"ids": IDS, "as_dict": True}, select=select)
