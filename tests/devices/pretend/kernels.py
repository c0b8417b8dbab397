"""The calls in which a GPU's kernel behaves otherwise than the CPU's."""

import torch
from torch.backends import cudnn

_RANDOM = """rand randn randint randperm rand_like randn_like randint_like normal normal_ uniform_
    kaiming_uniform_ random_ bernoulli bernoulli_ exponential_ multinomial dropout dropout1d
    dropout2d alpha_dropout rrelu scaled_dot_product_attention multi_head_attention_forward lstm
    gru"""
_DRAW = set(_RANDOM.split())
_CONVOLUTIONS = {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}
_MISSING_ON_MPS = {"linalg_eigh", "linalg_eigvalsh"}


def launch(card, name, func, args, kwargs):
    kind = card.device.type
    if name in ("numpy", "__array__"):
        if not kwargs.get("force"):
            raise TypeError(f"can't convert {card.device} device type tensor to numpy")
        return func(*args, **kwargs).copy()
    if kind == "mps" and name in _MISSING_ON_MPS:
        raise NotImplementedError(f"{name} is not currently implemented for the MPS device")
    if name in _DRAW:
        with card.drawing():
            return func(*args, **kwargs)
    if kind == "cuda" and name == "mm" and "out_dtype" in kwargs:
        if torch.backends.cuda.matmul.allow_fp16_accumulation:
            raise RuntimeError("out_dtype is not supported with allow_fp16_accumulation")
        return func(*(matrix.to(kwargs["out_dtype"]) for matrix in args))
    if kind == "cuda" and name in _CONVOLUTIONS and cudnn.conv.fp32_precision == "tf32":
        args = (*map(_as_tf32, args[:2]), *args[2:])
    return func(*args, **kwargs)


def _as_tf32(tensor):
    """Cut to 11 significant bits, by Veltkamp's split, whose derivative is exactly 1."""
    if tensor.dtype != torch.float32:
        return tensor
    exact = tensor.detach()
    stretched = exact * (2**13 + 1)
    return tensor + (stretched - (stretched - exact) - exact)
