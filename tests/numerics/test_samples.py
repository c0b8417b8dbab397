from collections import UserDict

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, StackDataset, Subset, TensorDataset

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Samples, labelled

X, Y = torch.arange(14.0).view(7, 2), torch.arange(7)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X.numpy(), Y.tolist(), strict=True)


@pytest.mark.parametrize(
    "source",
    [
        TensorDataset(X, Y),
        Stream(),
        DataLoader(TensorDataset(X, Y), batch_size=3),
        DataLoader(TensorDataset(X, Y), batch_size=3, shuffle=True),
    ],
)
def test_pairs_are_read_in_order_without_a_draw_from_the_global_generator(source):
    state = torch.get_rng_state()
    samples, labels = labelled(source)
    assert torch.equal(samples.tensor, X)
    assert torch.equal(labels, Y)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_tuple_is_positional_and_a_mapping_is_keywords():
    (batch,) = Samples.of((X.numpy(), Y, None))[[4, 1]].batches(5)
    assert [batch.args[0].tolist(), batch.args[1].tolist()] == [[[8, 9], [2, 3]], [4, 1]]
    assert batch.args[2] is None

    samples = Samples.of(UserDict(x=X, ids=Y, flag=True)).to(dtype=torch.float64)
    assert samples.tensor is None
    assert [len(batch) for batch in samples.batches(3)] == [2, 2, 3]
    x, ids, flag = samples.parts[0].kwargs.values()
    assert (x.dtype, ids.dtype, flag) == (torch.float64, torch.int64, True)


def test_items_may_hold_several_arguments():
    (part,) = Samples.of(StackDataset(TensorDataset(X, Y), Y)).parts
    assert torch.equal(part.args[1], Y)
    (part,) = Samples.of(StackDataset(x=X, ids=Y)).parts
    assert torch.equal(part.kwargs["x"], X)


def test_batches_keep_lengths_of_their_own():
    rows = Subset([torch.full((size,), i) for i, size in enumerate([1, 2, 2, 1, 3])], range(5))
    samples = Samples.of(DataLoader(rows, 2, collate_fn=lambda b: pad_sequence(b, True)))
    assert [batch.args[0].shape for batch in samples.batches(9)] == [(4, 2), (1, 3)]
    assert [batch.args[0][:, 0].tolist() for batch in samples[[4, 2, 0]].parts] == [[4], [2, 0]]
    assert (len(samples[3:]), len(Samples.of(rows).parts)) == (2, 4)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([[1.0]], "not list"),
        ({"input_ids": [[1, 2]]}, r"x\['input_ids'\].*return_tensors"),
        ((X, Y[:3]), r"\(7, 2\), \(3,\).*one row for each sample"),
        ((X, np.full(7, np.nan)), r"x\[1\] holds NaN"),
        (np.array(["a"]), "real tensor"),
        (X.to_sparse(), "sparse"),
        (torch.tensor(1.0), "no samples"),
        (TensorDataset(X[:0]), "no samples"),
        (Subset([object()], [0]), "not made of tensors"),
    ],
)
def test_refusals(source, message):
    with pytest.raises(InputError, match=message):
        Samples.of(source)
