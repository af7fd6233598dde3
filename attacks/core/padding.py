"""Forward passes at few batch sizes, because convolution libraries create a plan for each size."""

from collections.abc import Callable

import torch
from torch import Tensor


def forward_padded(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `forward(x)` in the dtype of `x` (N, C, H, W), computed on a padded batch."""
    multiple = max(1, 2 ** (len(x).bit_length() - 3))  # 1 to 8, 10, 12, 14, 16, 20, 24, ...
    if not len(x) % multiple:
        return forward(x).to(x.dtype)
    padding = x.detach()[:1].expand(-len(x) % multiple, -1, -1, -1)
    return forward(torch.cat([x, padding]))[: len(x)].to(x.dtype)
