import itertools
from unittest import mock

import pytest
import torch
from torch import nn

from nnrmt import InputError
from nnrmt.numerics.ranks import Ranks
from nnrmt.numerics.samples import Samples
from tests.distributed.harness import on_ranks


@on_ranks
def test_work_is_shared_out_and_gathered(group):
    with Ranks(group) as ranks:
        costs = [6, 1, 1, 2, 2, 3, 3]
        shares = ranks.gather(ranks.share(range(7), costs))
        assert sorted(itertools.chain(*shares)) == list(range(7))
        assert {sum(costs[i] for i in share) for share in shares} == {18 // ranks.size}
        for n in (1, 7):
            rows = torch.arange(2.0 * n).view(n, 2)
            assert torch.equal(ranks.concatenate(rows[ranks.part(n)], n), rows)
        with mock.patch("nnrmt.numerics.ranks._MESSAGE", 3):
            ranks.sum_(rows.T)
        assert torch.equal(rows, ranks.size * torch.arange(14.0).view(7, 2))


@on_ranks
def test_ranks_that_differ_are_refused(group):
    model, x, is_odd = nn.Linear(2, 2), torch.ones(3, 2), group.rank() == 1
    with Ranks(group) as ranks:
        ranks.agree(model=model, x=Samples.of({"x": x}), select=lambda out: out, a=x.to_sparse())
        ranks.agree_closely("outputs", x + 1e-6 * is_odd)
    model.bias.data[0] += 1e-6 * is_odd
    for thing in (model, nn.LeakyReLU(0.1 * is_odd), Samples.of(x + is_odd), is_odd):
        with pytest.raises(InputError, match="0 and 1 differ in thing"), Ranks(group) as ranks:
            ranks.agree(x=x, thing=thing)
    with pytest.raises(InputError, match="differ in outputs"), Ranks(group) as ranks:
        ranks.agree_closely("outputs", x + 0.01 * is_odd)
    with pytest.raises(InputError, match="different steps"), Ranks(group) as ranks:
        ranks.sum_(torch.ones(2 + is_odd))


@on_ranks
def test_an_error_on_one_rank_ends_them_all_with_its_cause(group):
    def endless(ranks):
        while True:
            ranks.check_in()

    for others in (endless, lambda ranks: ranks.sum_(torch.ones(2)), lambda ranks: None):
        for kind, elsewhere in ((InputError, InputError), (ZeroDivisionError, RuntimeError)):
            with (
                mock.patch("nnrmt.numerics.ranks._PATIENCE", 0),
                pytest.raises(kind if group.rank() == 1 else elsewhere, match="the cause"),
                Ranks(group) as ranks,
                ranks,
            ):
                ranks.check_in()
                if ranks.rank == 1:
                    raise kind("the cause")
                others(ranks)
    with ranks:
        assert ranks.sum_(torch.ones(1)) == ranks.size


def test_what_is_no_group_is_refused():
    with pytest.raises(InputError, match="not a process group"):
        Ranks("world")
