"""The float64 operations that take most of a kernel's time.

On a CPU torch leaves them to MKL, which on AMD processors takes two to three times as long as NumPy
and SciPy do. So there they go to those, with no copy.
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional


def arcsin(values: Tensor) -> Tensor:
    return torch.from_numpy(np.arcsin(values.numpy())) if values.is_cpu else values.asin()


def sqrt(values: Tensor) -> Tensor:
    return torch.from_numpy(np.sqrt(values.numpy())) if values.is_cpu else values.sqrt()


class RowSums:
    """Weighted sums of `count` rows: the i-th is Σ_t weights[i, t]·tensor[rows[i, t]]."""

    def __init__(self, rows: Tensor, weights: Tensor, count: int, device: torch.device) -> None:
        self._rows, self._weights = rows.to(device), weights.to(device)
        if device.type == "cpu":
            starts = np.arange(len(rows) + 1) * rows.shape[1]
            entries = weights.flatten().numpy(), rows.flatten().numpy(), starts
            self._matrix = sparse.csr_array(entries, (len(rows), count))

    def __call__(self, tensor: Tensor) -> Tensor:
        flat = tensor.flatten(1)
        if flat.is_cpu:
            sums = torch.from_numpy(self._matrix @ flat.numpy())
        else:
            sums = functional.embedding_bag(
                self._rows, flat, mode="sum", per_sample_weights=self._weights
            )
        return sums.view(-1, *tensor.shape[1:])
