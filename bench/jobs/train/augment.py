"""Random augmentation of a whole batch, on its device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def shift_and_flip(pixels: Tensor, shift: float, flip: bool) -> Tensor:
    """Translate each image of `pixels` (N, C, H, W) by up to the fraction `shift` of its shorter
    side, with reflection padding. With `flip`, also mirror it with probability 0.5."""
    count, _, height, width = pixels.shape
    padding, device = min(int(shift * min(height, width)), height - 1, width - 1), pixels.device
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    if flip:
        columns = columns.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1))
    padded = F.pad(pixels, [padding] * 4, mode="reflect").permute(0, 2, 3, 1)
    image_indices = torch.arange(count, device=device)[:, None, None]
    return padded[image_indices, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
