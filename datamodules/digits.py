"""scikit-learn's handwritten digits (Alpaydin and Kaynak 1998), which need no download."""

import torch
import torch.nn.functional as F

from datamodules.discovery import Item, Listing, Splits

SIDE = 32  # Upscaled from 8 px, which is too small for the strides of most networks.


def read_digits() -> Splits:
    """Return the first two thirds of the digits for training, and the rest for testing."""
    from sklearn.datasets import load_digits  # Slow to import.

    digits = load_digits()
    pixels = F.interpolate(torch.tensor(digits.images)[:, None] / 16, SIDE, mode="bilinear")
    images = (255 * pixels).round().byte().expand(-1, 3, -1, -1)
    items = [
        Item(f"{label}/{index:04}.png", image, label)
        for index, (image, label) in enumerate(zip(images, digits.target.tolist(), strict=True))
    ]
    names, train_count = list("0123456789"), 2 * len(items) // 3
    return Splits(Listing(items[:train_count], names), Listing(items[train_count:], names))
