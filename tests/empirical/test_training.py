import pytest
import torch
from torch.autograd.functional import hessian, jacobian

from nnrmt import MLP, TwoLayerNet
from nnrmt.empirical.training import Method, Trainer, sharpness
from nnrmt.models import wide_axes
from nnrmt.numerics.randomness import gaussian

X = gaussian((12, 5), 0, "rows") / 5**0.5
Y = X[:, :1].sign()


def trained(net, width, method, rate, steps, axes=None):
    def outputs(rows, test):
        return net(X)

    parameters = dict(net.double().named_parameters())
    return list(Trainer(outputs, parameters, Y, method, rate, width, axes).descend(steps))


def test_a_richness_is_the_centred_network_over_its_scale_at_the_raised_rate():
    net, same = (TwoLayerNet(5, 16, "tanh").double() for _ in range(2))
    start, losses = same(X).detach(), []
    optimiser = torch.optim.SGD(same.parameters(), 0.5 * 3**2 * 16)
    for _ in range(4):
        optimiser.zero_grad()
        losses.append(((same(X) - start) / (3 * 16**0.5) - Y[:, 0]).square().mean())
        (losses[-1] / 2).backward()
        optimiser.step()
    assert trained(net, 16, Method(richness=3), 0.5, 3) == pytest.approx([x.item() for x in losses])


@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.5), ("adam", 0.03)])
def test_at_a_fixed_richness_each_layer_moves_as_far_at_any_width(optimizer, rate):
    def drifts(width, is_scaled):
        net = MLP(5, [width] * 2, "tanh", bias_std=0.5)
        before = [net.ck(X, layer=layer) for layer in (1, 2)]
        method = Method("squared_error", optimizer, 0.5, 0.01, 2 if is_scaled else None)
        trained(net, width, method, rate, 5, wide_axes(net))
        return torch.stack([(net.ck(X, layer=k + 1) - before[k]).norm() for k in range(2)])

    rich, plain = ((drifts(512, each) / drifts(64, each)).log().abs() for each in (True, False))
    assert rich.max() < 0.4
    assert optimizer == "adam" or plain.max() > 0.4  # Adam moves a neuron alike without it too


@pytest.mark.parametrize("as_products", [False, True])
@pytest.mark.parametrize(
    ("loss", "k"), [("squared_error", 2), ("cross_entropy", 1), ("cross_entropy", 3)]
)
def test_the_sharpness_of_a_linear_model_is_the_top_of_its_hessian(loss, k, as_products):
    x, w = gaussian((20, k, 6), 0, "features"), gaussian((6,), 0, "weights")
    y = x[:, :, 0].sign() if k == 1 else torch.eye(k).double()[torch.arange(20) % k]
    half = 0.5 if loss == "squared_error" else 1
    top = torch.linalg.eigvalsh(hessian(lambda w: half * Method(loss).error(x @ w, y), w))[-1]
    ntk = torch.einsum("iap,jbp->ijab", *[jacobian(x.matmul, w)] * 2)
    given = (lambda v: torch.einsum("ijab,jb->ia", ntk, v)) if as_products else ntk
    assert sharpness(given, x @ w, loss) == pytest.approx(float(top))
