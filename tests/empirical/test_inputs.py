"""What all the kernel functions share: dtypes, back ends, progress and the refusal of a huge n."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

from nnrmt import InputError, ck_operator, empirical_ck, empirical_ntk, ntk_operator
from nnrmt.numerics import products, progress
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.empirical.zoo import Net, chain, mlp, randomised, samples


def dense(operator, *args, **options):
    op = operator(*args, **options)
    return op @ torch.eye(op.shape[1])


NTKS = pytest.mark.parametrize("ntk", [empirical_ntk, partial(dense, ntk_operator)])
KERNELS = pytest.mark.parametrize(
    "kernel",
    [empirical_ntk, empirical_ck, partial(dense, ntk_operator), partial(dense, ck_operator)],
)


class Masked(nn.Module):
    """The mean over the tokens that are not padding, which have the id 0."""

    def __init__(self):
        super().__init__()
        self.embedding, self.body, self.head = (
            nn.Embedding(9, 30),
            nn.Linear(30, 30),
            nn.Linear(30, 2),
        )
        self.gain = nn.Parameter(torch.ones(30))

    def forward(self, ids, mask=None, as_dict=False):
        mask = (ids > 0 if mask is None else mask)[..., None]
        hidden = self.body(self.embedding(ids) * self.gain / 3).tanh()
        logits = self.head((hidden * mask).sum(1) / mask.sum(1))
        return {"hidden": hidden, "logits": logits} if as_dict else logits


MODEL = randomised(Masked())
MASK = torch.arange(40) < torch.tensor([1, 40, 3, 3, 2, 7])[:, None]
IDS = (samples(6, 40, tokens=8) + 1) * MASK
SENTENCES = [ids[mask] for ids, mask in zip(IDS, MASK, strict=True)]


class Items(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


FORMS = {
    "tuple": (IDS + ~MASK, MASK),
    "arrays": ((IDS + ~MASK).numpy(), MASK.numpy()),
    "mapping": {"mask": MASK, "ids": IDS + ~MASK, "as_dict": False},
    "data set": TensorDataset(IDS, torch.arange(6)),
    "data set of mappings": Items(
        [{"ids": i + ~m, "mask": m} for i, m in zip(IDS, MASK, strict=True)]
    ),
    "shuffling loader": DataLoader(TensorDataset(IDS, torch.arange(6)), 4, shuffle=True),
    "data set of many lengths": Items(SENTENCES),
    "loader that pads each batch": DataLoader(
        SENTENCES, 2, collate_fn=partial(nn.utils.rnn.pad_sequence, batch_first=True)
    ),
}


@KERNELS
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_samples_gives_the_kernel_of_the_tensor(kernel, form):
    exact = kernel(MODEL, IDS)
    assert_matches(kernel(MODEL, FORMS[form]), exact)
    assert_matches(kernel(MODEL, IDS[:2], FORMS[form], memory=3e5), exact[:2])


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


@NTKS
@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        ("*.bias", "body.bias head.bias"),
        (["*.gain", "b?dy"], "gain body.weight body.bias"),
        ("*ead*", "head.weight head.bias"),
    ],
)
def test_parameters_by_pattern(ntk, patterns, names):
    exact = looped_ntk(MODEL, IDS, parameters=[*map(MODEL.get_parameter, names.split())])
    assert_matches(ntk(MODEL, IDS, parameters=patterns), summed(exact))


@KERNELS
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_a_narrow_model_has_a_float32_kernel(kernel, narrow):
    def forward(m, x):
        return m.f(x.to(narrow) if x.is_floating_point() else m.e(x).mean(1))

    model = randomised(Net(forward, e=nn.Embedding(50, 4), f=mlp())).to(narrow)
    for x in samples(200, 3, tokens=50), samples(20, 4).to(narrow):
        wide = copy.deepcopy(model).double()
        h = x.double() if x.is_floating_point() else None
        exact = kernel(wide, x) if h is None else kernel(wide.f, h)
        found = kernel(model, x)
        assert found.dtype == torch.float32
        assert_matches(found, exact, 1e-5)
        assert_matches(kernel(model, x, dtype=torch.float64), exact)


def graph_model(forward):
    adjacency = (samples(7, 7) > 0).double()
    return randomised(
        Net(forward, f=nn.Linear(4, 3), head=nn.Linear(3, 2), a=adjacency, x=samples(7, 4))
    )


@KERNELS
def test_a_graph_model_is_refused_with_the_recipe(kernel):
    model = graph_model(lambda m, x: m.head((m.a @ m.f(x)).tanh()))
    with pytest.raises(InputError, match=r"adjacency.*x = torch\.arange\(n\)"):
        kernel(model, model.x)


def test_the_recipe_for_a_graph():
    model, nodes = graph_model(lambda m, i: m.head((m.a @ m.f(m.x)).tanh()[i])), torch.arange(7)
    assert_matches(empirical_ntk(model, nodes), summed(looped_ntk(model, nodes)))
    h = (model.a @ model.f(model.x)).tanh().detach()
    assert_matches(empirical_ck(model, nodes), h @ h.T / 3)


@pytest.mark.parametrize("order", [1, -1])
def test_the_ck_of_a_head_with_an_adapter_is_that_of_its_input(order):
    def forward(m, x):
        h = m.body(x)
        terms = [lambda: m.head(h), lambda: m.up(m.down(m.dropout(h))) * 0.5][::order]
        return terms[0]() + terms[1]()

    parts = {"down": nn.Linear(3, 2, False), "up": nn.Linear(2, 4, False), "dropout": nn.Dropout()}
    model, x = randomised(Net(forward, body=mlp(), head=nn.Linear(3, 4), **parts)), samples(5, 4)
    h = model.body(x).detach()
    assert_matches(empirical_ck(model, x), h @ h.T / 3)


@NTKS
@pytest.mark.parametrize("backend", products.available_backends())
def test_the_back_end_is_obeyed(ntk, backend, monkeypatch):
    calls, multiply = [], products.OneDnnProducts.multiply
    monkeypatch.setattr(
        products.OneDnnProducts, "multiply", lambda *a: calls.append(a) or multiply(*a)
    )
    model, x = (
        randomised(chain(nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 1))),
        samples(200, 300),
    )
    exact = ntk(model, x[:3])
    assert_matches(ntk(model.float(), x.float(), backend=backend)[:3, :3], exact, 1e-5)
    assert bool(calls) == (backend == "onednn")
    with pytest.raises(InputError, match="backend=mkl is unknown"):
        ntk(model, x, backend="mkl")


@KERNELS
@pytest.mark.parametrize("shown", [True, False])
def test_progress(kernel, shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    kernel(MODEL, IDS, progress=shown)
    out, err = capsys.readouterr()
    assert (out, "%" in err) == ("", shown)
