"""nnrmt study=ridge data=my_data.Stripes data.size=12"""

import torch
from torch import Tensor
from torch.utils.data import Dataset


class Stripes(Dataset):
    """Noisy images whose faint stripes run across (class 0) or down (class 1)."""

    def __init__(self, size: int = 8, count: int = 2000) -> None:
        self.labels = torch.arange(count) % 2
        across = torch.randn(count, 1, size, 1).abs() * torch.arange(size)[:, None].cos()
        stripes = torch.where(self.labels.view(-1, 1, 1, 1) == 0, across, across.mT)
        self.images = stripes / 2 + torch.randn(count, 1, size, size)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.images[index], self.labels[index]
