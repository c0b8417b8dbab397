"""The NTK from its definition: one sample, one output and one backward pass at a time."""

import torch

from tests.empirical.zoo import samples


def jacobian(model, x, parameters, create_graph=False):
    rows = []
    for sample in x:
        outputs = model(sample[None].clone()).flatten()
        for output in outputs:
            gradients = torch.autograd.grad(
                output, parameters, None, True, create_graph, materialize_grads=True
            )
            rows.append(torch.cat([gradient.to_dense().flatten() for gradient in gradients]))
    return torch.stack(rows).unflatten(0, (len(x), -1))


def looped_ntk(model, x, x2=None, parameters=None):
    """(n, n2, k, k)."""
    parameters = parameters or [p for p in model.parameters() if p.requires_grad]
    left = jacobian(model, x, parameters)
    right = left if x2 is None else jacobian(model, x2, parameters)
    return torch.einsum("icp,jep->ijce", left, right)


def batch_jacobian(model, x, parameters=None, create_graph=False):
    """Of a model that runs on all of x at once, (n, k, P)."""
    parameters, rows = parameters or [p for p in model.parameters() if p.requires_grad], []
    for output in model(x).flatten():
        gradients = torch.autograd.grad(
            output, parameters, None, True, create_graph, materialize_grads=True
        )
        rows.append(torch.cat([gradient.flatten() for gradient in gradients]))
    return torch.stack(rows).unflatten(0, (len(x), -1))


def batch_ntk(model, x, parameters=None):
    """(n, n, k, k)."""
    rows = batch_jacobian(model, x, parameters)
    return torch.einsum("icp,jep->ijce", rows, rows)


def summed(full):
    return torch.einsum("...cc->...", full)


def assert_matches(actual, expected, tolerance=1e-8):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def assert_same_gradients(found, exact, inputs):
    assert_matches(found.detach(), exact.detach())
    weights = samples(*exact.shape, seed=3)
    gradients = [
        torch.autograd.grad((kernel * weights).sum(), inputs, materialize_grads=True)
        for kernel in (found, exact)
    ]
    assert_matches(*(torch.cat([g.flatten() for g in each]) for each in gradients))
    assert gradients[1][0].any()
