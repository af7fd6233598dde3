import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.tensor(0.5))
        self.feature = nn.Identity()

    def forward(self, x):
        score = self.feature(x).mean((1, 2, 3)) - self.level
        return torch.stack([-score, score], 1)
