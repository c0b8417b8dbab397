"""The empirical conjugate kernels of any module: of one layer, or of many from one pass."""

import torch
from torch import Tensor, nn

from nnrmt.empirical.features import LayerFeatures, Pool
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.products import gram, mirror_
from nnrmt.numerics.ranks import Group, Ranks
from nnrmt.numerics.samples import Source
from nnrmt.tracing.blocks import Layers
from nnrmt.tracing.function import Function, Select, plain_autograd
from nnrmt.tracing.inputs import Inputs

_USE_AN_OPERATOR = "pass fewer samples, or use ck_operator, which holds no n × n matrix"


def empirical_ck(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    layer: str | None = None,
    *,
    pool: Pool = "flatten",
    mask: bool = True,
    batch_statistics: bool = False,
    select: Select = None,
    dtype: torch.dtype | None = None,
    differentiable: bool = False,
    memory: float = 1e9,
    group: Group = None,
    progress: bool = True,
) -> Tensor:
    """The conjugate kernel of a model: the Gram matrix of one layer's features.

    K[i, j] = ⟨h(x_i), h(x2_j)⟩ / size(h), of shape (n, n2), for the flattened features h.

    Args:
        model: Deterministic, so with its dropout in eval mode. It is not changed.
        x: n samples, in any form that `empirical_ntk` takes.
        x2: n2 samples; by default `x`.
        layer: A name from `model.named_modules()`; h is its output, or the first item of that.
            By default h is the input of the last `nn.Linear` that runs or, without one, of the
            last product with a weight. A layer that runs more than once is read the last time.
        pool: How a sample's tokens or pixels become h, as in `layer_kernels`.
        mask: Whether the kernel is that of the sequences without their padding, as there.
        batch_statistics: Whether `x` is one batch by whose statistics every batch norm works,
            as in training. The same statistics then normalise `x2`.
        select: In place of `layer`, takes h from what the model returns: a key, an index, or a
            function of the output, or of the output and the batch.
        dtype: `torch.float32` or `torch.float64`, for the work and the kernel.
        differentiable: Whether gradients flow from the kernel to `x`, `x2` and the parameters.
            By default it is detached.
        memory: About how many bytes a forward pass may use.
        group: A `torch.distributed` process group whose ranks share the work. Each passes the
            same arguments, and gets the whole result.
        progress: Whether a call that lasts over two seconds shows a bar.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.empirical_ck(torch.nn.Linear(2, 1), torch.tensor([[1.0, 1.0], [2.0, 0.0]]))
        tensor([[1., 1.],
                [1., 2.]])
    """
    with Ranks(group) as ranks:
        inputs = Inputs(model, x, x2, dtype)
        if not differentiable:
            inputs.warn_of_detaching("Pass differentiable=True.")
        ranks.refuse_gradients(differentiable)
        _require_room(inputs, 1, 0)
        options = pool, mask, batch_statistics, memory
        ranks.agree(model=model, x=inputs.x, x2=inputs.x2, options=(layer, select, *options))
        with plain_autograd(inputs.device):
            function = Function(model, [], inputs.dtype, select, attached=differentiable)
            features = LayerFeatures.of_one(function, inputs, layer, *options)
            return kernels_of(features, inputs, progress, ranks)[0]


def layer_kernels(
    model: nn.Module,
    x: Source,
    layers: Layers = None,
    pool: Pool = "mean",
    *,
    x2: "Source | None" = None,
    mask: bool = True,
    batch_statistics: bool = False,
    dtype: torch.dtype | None = None,
    memory: float = 1e9,
    group: Group = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """The conjugate kernels of many layers, by name, from one pass through the model.

    Each is K[i, j] = ⟨h(x_i), h(x2_j)⟩ / size(h), for the layer's pooled output h. The arguments
    that are not listed are those of `empirical_ck`.

    Args:
        layers: Names from `model.named_modules()`, or patterns such as "encoder.layer.*". By
            default the main blocks, in running order: the repeated ones and what feeds the first
            or, in a plain stack, each hidden layer after its activation. "name#2" is a module's
            second run, and "name<" is the input of an `nn.Linear`.
        pool: Takes the "mean", the "first" or the "last" of a sample's tokens or pixels, or
            "flatten"s them.
        mask: Whether to obey an `attention_mask` or a `key_padding_mask` among the inputs. The
            kernels are then those of the sequences without their padding, on whichever side.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Examples:
        >>> import torch, nnrmt
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
        >>> {name: k.shape for name, k in nnrmt.layer_kernels(model, torch.eye(3)).items()}
        {'1': torch.Size([3, 3]), '3': torch.Size([3, 3])}
    """
    with Ranks(group) as ranks:
        inputs = Inputs(model, x, x2, dtype)
        inputs.warn_of_detaching("Only empirical_ck takes differentiable=True.")
        _require_room(inputs, 1, 0)
        options = pool, mask, batch_statistics, memory
        ranks.agree(model=model, x=inputs.x, x2=inputs.x2, options=(layers, *options))
        with plain_autograd(inputs.device):
            function = Function(model, [], inputs.dtype)
            features = LayerFeatures(
                function, inputs, lambda calls: calls.chosen(layers), *options, is_thorough=False
            )
            kernels = kernels_of(features, inputs, progress, ranks)
    return dict(zip(features.layers, kernels, strict=True))


def kernels_of(
    features: LayerFeatures, inputs: Inputs, progress: bool, ranks: Ranks | None = None
) -> list[Tensor]:
    """The Gram matrix of each layer's features, over their number."""
    ranks, kernels = ranks or Ranks(), []
    _require_room(inputs, len(features.sizes), sum(features.sizes))
    ranks.agree_closely("the layers' features", features.sample)
    for factors in zip(*(features(x, progress, ranks) for x in inputs.sets), strict=True):
        first, last = factors[0], factors[-1]
        if ranks.size > 1:
            kernel = ranks.concatenate(first[ranks.part(len(first))] @ last.T, len(first))
            kernel = mirror_(kernel) if first is last else kernel
        else:
            kernel = first @ last.T if first.requires_grad or last.requires_grad else gram(*factors)
        kernels.append(inputs.result(kernel.div_(first.shape[1])))
    return kernels


def _require_room(inputs: Inputs, kernels: int, features: int) -> None:
    n, n2 = len(inputs.x), len(inputs.x2)
    size = (kernels * n * n2 + sum(map(len, inputs.sets)) * features) * inputs.dtype.itemsize
    name = f"The CK of {n:,} × {n2:,} samples" + f" at {kernels} layers" * (kernels > 1)
    require_memory(size, name, inputs.device, _USE_AN_OPERATOR)
