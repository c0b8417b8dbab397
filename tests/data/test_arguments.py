"""The studies take tuples, mappings and a tokenizer's output, as the kernels do."""

from collections import UserDict

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nnrmt
from tests.studies.helpers import run, says, setup_of

SOURCE = torch.Generator().manual_seed(0)
IDS = torch.randint(1, 9, (10, 5), generator=SOURCE)
MASK = (torch.arange(5) < torch.randint(2, 6, (10, 1), generator=SOURCE)).long()
Y = torch.randn(10, generator=SOURCE, dtype=torch.float64)
TOKENS = UserDict(input_ids=IDS, attention_mask=MASK)  # which is no dict, as a tokenizer's is not
ITEMS = [{"input_ids": IDS[i], "attention_mask": MASK[i], "label": Y[i]} for i in range(10)]


class Encoder(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.embed, self.mix = nn.Embedding(9, width), nn.Linear(width, 3)
        self.head = nn.Linear(3, 1)

    def forward(self, input_ids, attention_mask):
        tokens = self.mix(self.embed(input_ids)).tanh()
        pooled = (tokens * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return {"tokens": tokens, "pooled": pooled, "logits": self.head(pooled)}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Encoder().double()


def spectrum(report, kernel):
    return report.arrays[f"kernels/{kernel}/eigenvalues"][0]


@pytest.mark.parametrize(
    ("data", "is_labelled"),
    [
        (TOKENS, False),
        ((TOKENS, Y), True),
        ({**TOKENS, "labels": Y}, True),
        (((IDS, MASK), Y), True),
        (((IDS.numpy(), MASK.numpy()),), False),
        ((IDS, MASK), False),
        (torch.utils.data.Subset(ITEMS, range(10)), True),
        (torch.utils.data.Subset([((IDS[i], MASK[i]), Y[i]) for i in range(10)], range(10)), True),
        (DataLoader(ITEMS, 4), True),
    ],
)
def test_each_form_gives_the_same_rows_with_their_labels(data, is_labelled):
    task = setup_of("ridge", model=Encoder, data=data, n=6, n_test=3).task
    rows = [*task.positions["train_rows"], *task.positions["test_rows"]]
    torch.testing.assert_close(task.arguments.tensors, [IDS[rows], MASK[rows]])
    assert task.is_labelled == is_labelled
    assert not is_labelled or torch.cat(task.labels(0, 0)).flatten().equal(Y[rows])


@pytest.mark.parametrize(("select", "meant"), [("logits", "logits"), (None, "pooled")])
def test_the_kernels_are_those_of_the_selected_output(model, select, meant):
    report = run("kernels", model=model, data=TOKENS, select=select)
    ck, ntk = nnrmt.empirical_ck(model, TOKENS), nnrmt.empirical_ntk(model, TOKENS, select=meant)
    for name, kernel in {"ck": ck, "ntk": ntk}.items():
        assert spectrum(report, name) == pytest.approx(torch.linalg.eigvalsh(kernel), abs=1e-10)
    assert says(report, "select= picks another") == (select is None)


@pytest.mark.parametrize("matrix_free", [False, True])
def test_ridge_regression_tests_on_other_tokens(model, matrix_free):
    train = {name: tensor[:7] for name, tensor in TOKENS.items()}
    test = {name: tensor[7:] for name, tensor in reversed(dict(TOKENS).items())}
    keys = {"data": (train, Y[:7]), "test_data": (test, Y[7:]), "matrix_free": matrix_free}
    table = run("ridge", model=model, select="logits", kernels=["ntk"], trials=1, **keys).table
    ntk = nnrmt.empirical_ntk(model, TOKENS, select="logits")
    outputs = ntk[7:, :7] @ torch.linalg.solve(ntk[:7, :7] + 1e-3 * torch.eye(7), Y[:7])
    measured = table.query("quantity == 'test_error'").measured.item()
    assert measured == pytest.approx(float((outputs - Y[7:]).square().mean()), rel=1e-5)


def test_a_pair_of_arrays_is_still_samples_and_labels():
    one_hot = nn.functional.one_hot(torch.arange(10) % 5)
    task = setup_of("kernels", data=(IDS, one_hot)).task
    assert task.arguments is None and task.is_classification


def test_a_dense_network_on_two_joined_inputs_has_the_limit_of_both():
    class Joined(nn.Sequential):
        def forward(self, a, b):
            return super().forward(torch.cat([a, b], 1))

    def build(kind):
        return lambda width: kind(nn.Linear(10, width), nn.Tanh(), nn.Linear(width, 1))

    a, b, keys = IDS / 9, MASK / 2, {"trials": 0, "width": 40, "kernels": ["ck"]}
    two = run("kernels", model=build(Joined), data=((a, b), Y), **keys).table
    one = run("kernels", model=build(nn.Sequential), data=(torch.cat([a, b], 1), Y), **keys).table
    both = one.merge(two, on=[key for key in ("quantity", "rank") if key in one]).dropna(axis=1)
    assert list(both.limit_x) == pytest.approx(list(both.limit_y))
    assert two.predicted.isna().all()  # the finite-width theory sees only the first input


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"data": TOKENS, "model": "mlp"}, "takes one array"),
        ({"data": {"input_ids": IDS.tolist()}}, "return_tensors"),
        ({"data": (IDS, IDS)}, r"data=\(\(a, b\), y\)"),
        ({"data": (TOKENS, Y[:4])}, "4 labels"),
        ({"data": TOKENS, "select": "absent"}, "keys 'tokens'"),
        ({"data": TOKENS, "select": lambda out: out}, "needs one tensor"),
        ({"data": TOKENS, "test_data": IDS}, "same entries"),
        ({"data": DataLoader([{"input_ids": IDS[0, :k]} for k in (2, 3)])}, "one length"),
    ],
)
def test_what_cannot_be_fed_is_refused(model, keys, cause):
    with pytest.raises(nnrmt.InputError, match=cause):
        run("ridge", **{"model": model, "task": "regression"} | keys)
