"""The Frobenius norm from products, by Hutch++ (Meyer, Musco, Musco and Woodruff, 2021)."""

import math

import torch

from nnrmt.numerics.operators.symmetric import Symmetric

_BLOCK, _MOST_BLOCKS = 16, 64
_ERROR = 0.005  # the relative standard error of the squared norm


def frobenius_norm(matrix: Symmetric) -> float:
    """The share of the leading directions is summed exactly, and that of the rest by sampling."""
    leading = torch.linalg.qr(matrix.times(matrix.signs(_BLOCK, 0, "leading"))).Q
    head = float(matrix.times(leading).square().sum())
    tails = leading.new_empty(0)
    for block in range(_MOST_BLOCKS):
        probes = matrix.signs(_BLOCK, 0, "rest", block)
        images = matrix.times(probes - leading @ (leading.T @ probes))
        tails = torch.cat([tails, images.square().sum(0)])
        square = head + float(tails.mean())
        if float(tails.std()) <= _ERROR * square * math.sqrt(len(tails)):
            break
    return math.sqrt(square)
