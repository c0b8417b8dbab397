"""nnrmt study=kernels model=my_model.ResidualNet model.blocks=3"""

from torch import Tensor, nn


class ResidualNet(nn.Module):
    def __init__(self, dim: int, width: int, blocks: int = 2) -> None:
        super().__init__()
        self.embed, self.read_out = nn.Linear(dim, width), nn.Linear(width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
            for _ in range(blocks)
        )

    def forward(self, x: Tensor) -> Tensor:
        h = self.embed(x)
        for block in self.blocks:
            h = h + block(h)
        return self.read_out(h)
