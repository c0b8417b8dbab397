"""`layer_kernels` against one plain pass with its Gram products, and the weights' spectra.

The plain pass runs under `no_grad` on batches of the best of two sizes, with hooks that pool.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import NO_PEER, Row, ask_peer, medians
from benchmarks.module_ntk import resnet18
from nnrmt import layer_kernels, weight_spectra
from nnrmt.numerics.randomness import seeded_globals

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Encoder(nn.Module):
    """A transformer of MiniLM's size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(30_000, width)
        block = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, batch_first=True)
        self.blocks = nn.ModuleList(block() for _ in range(6))

    def forward(self, ids: Tensor, attention_mask: Tensor) -> Tensor:
        h = self.embed(ids)
        for block in self.blocks:
            h = block(h, src_key_padding_mask=~attention_mask)
        return h


def run(peer_python: str | None) -> list[Row]:
    return [*passes(), against_weightwatcher(peer_python)]


def passes(n: int = 256, width: int = 384) -> Iterator[Row]:
    with seeded_globals(0):
        encoder, ids = Encoder(width).eval(), torch.randint(30_000, (n, 24))
        padded = torch.arange(24) < torch.randint(6, 25, (n, 1))
        dense = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(width, width), nn.ReLU())))
        cases = {
            "6 transformer blocks, 6 to 24 tokens": (encoder, (ids, padded)),
            "the same, with no padding": (encoder, (ids, torch.ones_like(padded))),
            "ResNet-18, 3 × 32 × 32": (resnet18().eval(), (torch.randn(n, 3, 32, 32),)),
            "8 dense layers": (dense, (torch.randn(8 * n, width),)),
        }
    for name, (model, x) in cases.items():
        ours = partial(layer_kernels, model, x, progress=False)
        kernels = ours()
        plain: Callable[..., Any] = partial(_plain, model, x, list(kernels))
        times = medians(1, ours=ours, whole=partial(plain, len(x[0])), parts=partial(plain, 32))
        ratio, exact = times["ours"] / min(times["whole"], times["parts"]), plain(32)
        gap = max(float((kernels[k] - exact[k]).abs().max() / exact[k].max()) for k in kernels)
        what = f"{len(kernels)} layers' kernels of {name}, n = {len(x[0])}"
        measured = f"{times['ours']:.2f} s, {ratio:.2f} of the plain pass"
        yield Row(what, measured, "at most 2", ratio <= 2, f"{gap:.0e} from the plain pass")


@torch.no_grad()
def _plain(model: nn.Module, x: tuple[Tensor, ...], names: list[str], size: int) -> dict[str, Any]:
    features: dict[str, list[Tensor]] = {name: [] for name in names}

    def pool(name: str, module: nn.Module, inputs: Any, h: Tensor) -> None:
        if h.ndim == 3:
            h = (h * batch[1][..., None]).sum(1) / batch[1].sum(1, keepdim=True)
        features[name].append(h.mean((2, 3)) if h.ndim == 4 else h)

    hooks = [model.get_submodule(k).register_forward_hook(partial(pool, k)) for k in names]
    for batch in zip(*(tensor.split(size) for tensor in x), strict=True):
        model(*batch)
    for hook in hooks:
        hook.remove()
    return {k: (h := torch.cat(parts)) @ h.T / h.shape[1] for k, parts in features.items()}


def against_weightwatcher(python: str | None) -> Row:
    what = "`weight_spectra` of MiniLM's blocks, against WeightWatcher"
    if python is None:
        return Row(what, NO_PEER, "", None)
    import transformers

    model = transformers.AutoModel.from_pretrained(MINILM).encoder
    ours = weight_spectra(model)
    problems = [{"weight": model.get_parameter(name).detach().numpy()} for name in ours.index]
    answers = ask_peer(python, "weightwatcher_tails.py", problems)
    theirs = {key: np.array([answer[key] for answer in answers]) for key in answers[0]}
    gaps = (ours.tail_exponent - theirs["alpha"]).abs() / ours.tail_error
    error = max((ours[k] / theirs[k] - 1).abs().max() for k in ("lambda_max", "stable_rank"))
    measured = (
        f"of {len(gaps)} exponents {(gaps < 1e-6).sum()} are equal, and {(gaps < 1).sum()} within "
        f"a standard error; {ours.is_power_law.sum()} are power laws"
    )
    return Row(what, measured, "", None, f"{error:.0e} in λ_max and the stable rank")
