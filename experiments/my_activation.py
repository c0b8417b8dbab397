"""nnrmt activation=my_activation.soft_threshold activation.level=0.8"""

import torch
from torch import Tensor


def soft_threshold(z: Tensor, level: float = 0.5) -> Tensor:
    return z.sign() * torch.relu(z.abs() - level)
