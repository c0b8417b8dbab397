import random
from collections import OrderedDict, UserDict

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    StackDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Samples, first_tensor, labelled, map_tensors, tensors_in

X, Y = torch.arange(14.0).view(7, 2), torch.arange(7)
PAIRS = TensorDataset(X, Y)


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
        DataLoader(PAIRS, 3, shuffle=True, drop_last=True),
        DataLoader(PAIRS, 3, sampler=SubsetRandomSampler(Y)),
        DataLoader(PAIRS, 3, sampler=WeightedRandomSampler(Y + 1, 7, replacement=False)),
        DataLoader(PAIRS, 3, sampler=DistributedSampler(PAIRS, num_replicas=1, rank=0)),
        DataLoader(PAIRS, batch_sampler=BatchSampler(RandomSampler(PAIRS), 3, False)),
        DataLoader(PAIRS, batch_sampler=[[5, 0, 3], [6], [2, 4, 1]]),
        DataLoader(PAIRS, None, sampler=BatchSampler(RandomSampler(PAIRS), 3, False)),
        DataLoader(PAIRS, None, sampler=[Y[4:], Y[:4]]),
        DataLoader(Stream(), 3, num_workers=2),
    ],
)
def test_pairs_are_read_in_order_without_a_draw_from_the_global_generator(source):
    state = torch.get_rng_state()
    samples, labels = labelled(source)
    assert torch.equal(samples.tensor, X)
    assert torch.equal(labels, Y)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"sampler": range(2, 6)}, [2, 3, 4, 5]),
        ({"sampler": SubsetRandomSampler([0, 1, 4, 6])}, [0, 1, 4, 6]),
        ({"sampler": DistributedSampler(PAIRS, 2, 0, shuffle=False)}, [0, 2, 4, 6]),
        ({"drop_last": True}, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_a_fixed_part_of_the_rows_in_ascending_order(options, rows):
    samples, labels = labelled(DataLoader(PAIRS, 3, **options))
    assert torch.equal(samples.tensor, X[rows])
    assert labels.tolist() == rows


@pytest.mark.parametrize(
    ("sampler", "cause"),
    [
        (SubsetRandomSampler([4, 0, 2]), "takes a part"),
        (RandomSampler(PAIRS, num_samples=1), "takes a part"),
        (DistributedSampler(PAIRS, num_replicas=2, rank=0), "takes a part"),
        (WeightedRandomSampler(Y + 1, 7), "repeats rows"),
        (RandomSampler(PAIRS, replacement=True), "repeats rows"),
        (iter(int, 1), "repeats rows"),
        (["a", "b"], "by their numbers"),
    ],
)
def test_a_sampler_that_leaves_the_order_of_the_labels_in_doubt(sampler, cause):
    with pytest.raises(InputError, match=rf"{cause}.*Subset\(loader.dataset"):
        Samples.of(DataLoader(PAIRS, 3, sampler=sampler))


def test_a_loaders_own_generator_is_left_as_it_was():
    generator = torch.Generator().manual_seed(0)
    before = generator.get_state()
    Samples.of(DataLoader(PAIRS, 3, shuffle=True, generator=generator))
    assert torch.equal(generator.get_state(), before)


def test_batches_of_one_length_each_are_put_in_order():
    rows = [torch.full((size,), i) for i, size in enumerate([1, 2, 2, 1, 3])]
    samples = Samples.of(DataLoader(rows, batch_sampler=[[4], [3, 0], [2, 1]]))
    assert [row.tolist() for part in samples.parts for row in part.args[0]] == [
        row.tolist() for row in rows
    ]


class Augmented(Dataset):
    def __init__(self, noise, size=7):
        self.noise, self.size = noise, size

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        return X[row % 7] + self.noise(row), row


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, 3)])
@pytest.mark.parametrize(
    "data",
    [
        Augmented(lambda row: random.random()),
        Augmented(lambda row: np.random.rand()),
        Augmented(lambda row: torch.rand(())),
        Augmented(lambda row, own=np.random.default_rng(0): own.random()),  # noqa: B008
        Augmented(lambda row: random.random() * (row == 199), 200),
    ],
    ids=["Python", "NumPy", "torch", "its own", "rarely"],
)
def test_random_augmentation_is_refused(data, wrap):
    before = random.getstate()
    with pytest.raises(InputError, match="random augmentation"):
        Samples.of(wrap(data))
    assert random.getstate() == before


def test_a_draw_that_changes_no_sample_is_allowed():
    assert torch.equal(Samples.of(Augmented(lambda row: random.random() < 0)).tensor, X)


def test_the_walk_over_nested_tensors():
    nested = (None, [X, {"a": OrderedDict(b=Y)}], "text")
    assert list(map(id, tensors_in(nested))) == [id(X), id(Y)]
    assert first_tensor(nested) is X
    assert first_tensor("text") is None
    assert map_tensors(len, nested) == (None, [7, {"a": OrderedDict(b=7)}], "text")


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
