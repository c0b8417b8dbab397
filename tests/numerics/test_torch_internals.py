"""Each private name of torch does what nnrmt needs of it, and is used in one file only."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nnrmt
from nnrmt.numerics import torch_internals as internals

X = torch.ones(3)


class Calling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, call, x):
        call()
        return x * 2


def test_the_version_counts_changes_in_place_also_through_a_view():
    x = torch.ones(3)
    before = internals.version_of(x)
    x.add(1)
    assert internals.version_of(x) == before
    x[:1].add_(1)
    assert internals.version_of(x) > before


def test_views():
    assert internals.is_view(X[:1])
    assert not internals.is_view(X + 1)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_transforms_are_seen_and_their_tensors_unwrapped(transform):
    seen = []

    def function(x):
        seen.extend([internals.is_transformed(), internals.unwrapped(x) is x, x])
        return x.sum()

    transform(function)(X)
    assert seen[:2] == [True, False]
    assert torch.equal(internals.unwrapped(seen[2]), X)
    assert not internals.is_transformed()
    assert internals.unwrapped(X) is X


def test_no_mode_sees_an_unobserved_call():
    with torch.device("meta"), internals.unobserved():  # the default device is such a mode
        assert torch.ones(1).is_cpu


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_known_while_torch_has_it():
    assert not internals.is_torchscript(nn.Tanh())
    if hasattr(torch.jit, "script"):
        assert internals.is_torchscript(torch.jit.script(nn.Tanh()))


def test_the_graph_has_each_node_once_and_its_leaves():
    leaf = torch.ones(3, requires_grad=True)
    hidden = leaf.sin()
    output = hidden * hidden + X
    nodes = list(internals.graph_of(output))
    assert len(nodes) == 4
    assert [internals.leaf_of(node) is leaf for node in nodes] == [False, False, False, True]
    assert internals.parents_of(nodes[1]) == [hidden.grad_fn] * 2


def test_custom_functions_and_checkpoints_are_known_by_their_nodes():
    leaf = torch.ones(3, requires_grad=True)
    outputs = leaf.sin(), Calling.apply(int, leaf), checkpoint(torch.sin, leaf, use_reentrant=True)
    nodes = [output.grad_fn for output in outputs]
    assert list(map(internals.is_custom_function, nodes)) == [False, True, True]
    assert list(map(internals.is_reentrant_checkpoint, nodes)) == [False, False, True]


def test_the_inside_of_a_custom_function_is_told_from_no_grad():
    seen = []
    Calling.apply(lambda: seen.append(internals.is_inside_custom_function()), X)
    for context in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with context():
            seen.append(internals.is_inside_custom_function())
    assert seen == [True, False, False, False]


@pytest.mark.parametrize(("keeps", "runs"), [(True, 1), (False, 2)])
def test_a_checkpoint_that_keeps_its_activations_runs_once(keeps, runs):
    calls, leaf = [], torch.ones(3, requires_grad=True)

    def block(x):
        calls.append(keeps and internals.keep_activations())
        return x.sin()

    checkpoint(block, leaf, use_reentrant=False).sum().backward()
    assert len(calls) == runs
    assert torch.equal(leaf.grad, X.cos())


def test_a_compiled_module_runs_uncompiled_and_has_its_old_names():
    graphs = []
    model = torch.compile(nn.Linear(3, 1), backend=lambda graph, _: graphs.append(graph) or graph)
    with internals.uncompiled():
        model(X)
    assert not graphs
    model(X)
    assert graphs
    names = [internals.uncompiled_name(name) for name, _ in model.named_parameters()]
    assert names == ["weight", "bias"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")
def test_the_product_of_onednn():
    a, b = torch.arange(6.0).view(2, 3) / 9, torch.arange(12.0).view(4, 3) / 9
    assert torch.allclose(internals.onednn_linear(a, b, "none"), a @ b.T)
    assert torch.allclose(internals.onednn_linear(a, b, "tanh"), (a @ b.T).tanh())


def private_names_of_torch():
    """Those of the attributes of its tensors and modules, and a few that only look public."""
    owners = torch.Tensor, nn.Module, nn.Linear(1, 1), nn.BatchNorm1d(1)
    names = {name for owner in owners for name in dir(owner) if re.match("_[^_]", name)}
    return names | {"_orig_mod", "debug_unwrap", "next_functions", "BackwardCFunction"}


def private_uses(source, names):
    """The private names of torch in some code: as attributes, imports, or strings."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            path = ast.unparse(node)
            is_own = path.startswith(("self._", "super()._"))
            if re.match(r"(torch|nn|F|Tensor)(\.\w+)*\._[^_]\w*$", path):
                yield path
            elif node.attr in names and not is_own:
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            if re.match(r"(import|from) torch\b.*[. ]_[^_]", ast.unparse(node)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant):
            is_node = re.fullmatch(r"\w+Backward\d*|AccumulateGrad", str(node.value))
            if is_node or node.value in names:
                yield node.value


def test_no_other_file_uses_a_private_name_of_torch():
    root, names = Path(nnrmt.__file__).parent, private_names_of_torch()
    uses = {
        path.relative_to(root).as_posix(): list(private_uses(path.read_text("utf-8"), names))
        for path in root.rglob("*.py")
    }
    assert uses.pop("numerics/torch_internals.py")
    assert {path: found for path, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    "line",
    [
        "x._version",
        "module._forward_hooks",
        "torch._C.f()",
        "torch.ops.mkldnn._linear_pointwise",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "import torch.utils._pytree",
        "getattr(model, '_orig_mod')",
        "node.name() == 'MulBackward0'",
    ],
)
def test_the_scan_finds_a_planted_use(line):
    assert list(private_uses(line, private_names_of_torch()))
