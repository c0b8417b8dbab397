import pytest
import torch
from torch import nn

from nnrmt import InputError, mean_kernels
from tests.distributed.harness import on_ranks


@on_ranks
def test_the_mean_is_that_of_one_process(group):
    def build(width=8):
        built.append(width)
        return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))

    x, built = torch.randn(4, 3, dtype=torch.float64), []
    shared = mean_kernels(build, x, tolerance=0.15, group=group)
    assert len(built) < shared.draws
    alone = mean_kernels(build, x, tolerance=0.15)
    torch.testing.assert_close(vars(shared), vars(alone), rtol=1e-12, atol=0)
    with pytest.raises(InputError, match="differ in model"):
        mean_kernels(lambda: build(8 + group.rank()), x, group=group)
