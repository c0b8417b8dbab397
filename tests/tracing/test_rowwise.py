"""Whatever is proven row-wise really is: each row is what its sample gives in any other batch.

Every axis has the length of the batch, so that a call along the wrong one raises no error.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnrmt.numerics.samples import Batch
from nnrmt.tracing import rowwise
from nnrmt.tracing.function import Function

N = 3
AXES = [*range(-3, 3), (0, 1), (-1, 1), (-2, -1), (), None]
SHAPES = [(), (1,), (N,), (1, N), (N, 1), (N, N), (1, N, N), (N, N, N)]
INDICES = [0, -1, slice(None), slice(1, None), None, ..., [2, 0, 1]]

# Each step is a function of the tensor, of the model's input, and of the choices of one program.
STEPS = {
    "tanh": lambda h, x, c: h.tanh(),
    "softmax": lambda h, x, c: h.softmax(c.axis),
    "F.log_softmax": lambda h, x, c: F.log_softmax(h, dim=c.axis or 0),
    "sum": lambda h, x, c: h.sum(c.axis, keepdim=c.flag),
    "mean": lambda h, x, c: torch.mean(h, dim=c.axis, keepdim=c.flag),
    "axis=": lambda h, x, c: h.sum(axis=c.axis, keepdims=True),
    "squeeze": lambda h, x, c: h.squeeze(c.axis),
    "size": lambda h, x, c: h / h.size(c.axis),
    "len": lambda h, x, c: h / len(h),
    "flatten": lambda h, x, c: h.flatten(c.axis),
    "reshape": lambda h, x, c: h.reshape(-1, *c.shape),
    "index": lambda h, x, c: h[c.index],
    "transpose": lambda h, x, c: h.transpose(c.axis, -1),
    "cumsum": lambda h, x, c: h.cumsum(c.axis),
    "pad": lambda h, x, c: F.pad(h, (1, -1) * c.count),
    "constant": lambda h, x, c: h * c.constant,
    "constant first": lambda h, x, c: torch.sub(c.constant, other=h),
    "skip": lambda h, x, c: h + x,
    "in place": lambda h, x, c: h.clone().mul_(x),
    "h @ W": lambda h, x, c: torch.matmul(h, other=c.constant),
    "W @ h": lambda h, x, c: c.constant @ h,
    "keywords": lambda h, x, c: torch.matmul(other=h, input=c.constant),
    "h @ x": lambda h, x, c: h @ x,
    "linear": lambda h, x, c: F.linear(h, c.constant, c.bias),
    "conv": lambda h, x, c: F.conv1d(h, c.constant, padding=1),
    "pool": lambda h, x, c: (F.avg_pool1d if c.flag else F.avg_pool2d)(h, 3, 1, 1),
    "layer norm": lambda h, x, c: F.layer_norm(h, c.shape),
    "group norm": lambda h, x, c: F.group_norm(h, 1),
    "batch norm": lambda h, x, c: torch.batch_norm(h, *[None] * 4, True, 0.0, 1e-5, False),
}


class Step(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.name, self.axis, self.shape = map(rng.choice, ([*STEPS], AXES, SHAPES))
        self.flag, self.count = rng.random() < 0.5, rng.randint(1, 3)
        self.index = tuple(rng.choices(INDICES, k=self.count))
        self.constant, self.bias = normal(rng, *self.shape), normal(rng, N)


class Program(nn.ModuleList):
    def forward(self, x):
        h = x
        for step in self:
            h = STEPS[step.name](h, x, step)
        return h


def normal(rng, *shape):
    generator = torch.Generator().manual_seed(rng.getrandbits(31))
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def is_rowwise(program, x, other):
    """Whether each sample gives the same row among others, in another place, and in a pair."""
    output = program(x)
    try:
        moved = [program(torch.cat([other[1:], x[[i]]]))[-1] for i in range(N)]
        paired = [program(x[[i, i]])[0] for i in range(N)]
    except (IndexError, RuntimeError, ValueError):
        return False
    found = map(torch.stack, (moved, paired))
    return all(rows.shape == output.shape and torch.allclose(rows, output) for rows in found)


def proven_programs(count=3000):
    """The steps of each random program that is proven, and whether it really is row-wise."""
    rng = random.Random(0)
    for _ in range(count):
        program = Program(Step(rng) for _ in range(rng.randint(1, 2)))
        x, other = normal(rng, 2, *[N] * rng.randint(1, 3))
        try:
            program(x)
        except (IndexError, RuntimeError, TypeError, ValueError):
            continue
        function = Function(program, [], torch.float64)
        if function.run(Batch((x,), {})) in function.guard.rows:
            yield [step.name for step in program], is_rowwise(program, x, other)


def test_whatever_is_proven_is_rowwise():
    found = list(proven_programs())
    assert [names for names, is_right in found if not is_right] == []
    never = {"axis=", "len", "transpose", "cumsum", "W @ h", "keywords", "h @ x", "batch norm"}
    assert {name for names, _ in found for name in names} == STEPS.keys() - never


@pytest.mark.parametrize("listener", [None, lambda *_: None])
def test_a_plain_network_is_proven_and_so_needs_no_probes(listener):
    layers = nn.Conv1d(N, N, 1), nn.BatchNorm1d(N), nn.ReLU(), nn.Flatten(), nn.Linear(N * N, 1)
    function = Function(nn.Sequential(*layers).eval(), [], torch.float64)
    output = function.run(Batch((torch.ones(N, N, N),), {}), listener=listener)
    assert output in function.guard.rows


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("softmax", lambda input, dim: dim != 0),  # which lets softmax(-2) of a matrix through
        ("matmul", lambda input, other: True),
        ("pad", lambda *args, **kwargs: True),
        ("layer_norm", lambda *args, **kwargs: True),
    ],
)
def test_a_planted_fault_is_found(name, condition, monkeypatch):
    for func in rowwise.functions_named(name):
        monkeypatch.setitem(rowwise._LAYERS, func, condition)
    assert not all(is_right for _, is_right in proven_programs())
