import pytest

from nnrmt import InputError, empirical_ck, layer_kernels
from tests.distributed.harness import on_ranks
from tests.empirical.oracle import assert_matches
from tests.empirical.test_features import SENTENCES, Encoder, padded
from tests.empirical.zoo import randomised


@on_ranks
def test_the_ranks_give_one_processes_kernels(group):
    model, x, x2 = randomised(Encoder()), padded("left"), padded(sentences=SENTENCES[:1])
    for name, kernel in layer_kernels(model, x, group=group).items():
        assert_matches(kernel, layer_kernels(model, x, name)[name])
    assert_matches(empirical_ck(model, x2, x, group=group), empirical_ck(model, x2, x))
    with pytest.raises(InputError, match="differ"):
        layer_kernels(model, x, f"blocks.{min(group.rank(), 1)}", group=group)
