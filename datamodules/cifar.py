"""CIFAR-100 from the official archive."""

import http.client
import tarfile
from pathlib import Path

import torch

from bench.common.errors import DataError
from datamodules.discovery import Item, Listing, Splits

ARCHIVE_DIRECTORY = "cifar-100-python"


def find_cifar100(path: Path) -> Path | None:
    """Return torchvision's `root` if `path` is that directory or the extracted archive in it."""
    if path.name == ARCHIVE_DIRECTORY and (path / "meta").is_file():
        return path.parent
    return path if (path / ARCHIVE_DIRECTORY / "meta").is_file() else None


def read_cifar100(root: Path, download: bool) -> Splits:
    """Read both splits from `root`, which is downloaded first if `download` is set.

    The archive contains pickles, which torchvision loads only if their checksums are official.
    """
    from torchvision.datasets import CIFAR100  # Slow to import.

    listings = []
    for train in (True, False):
        try:
            dataset = CIFAR100(root, train, download=download and train)
        except (OSError, RuntimeError, http.client.HTTPException, tarfile.TarError) as error:
            reason = "Its checksums differ"
            if download:
                reason = f"Cannot download {CIFAR100.url}: {error}"
            raise DataError(
                f"{root / ARCHIVE_DIRECTORY} is not an official copy of CIFAR-100. {reason}. "
                f"`data` also accepts a directory with {ARCHIVE_DIRECTORY}/, or class directories."
            ) from error
        images = torch.from_numpy(dataset.data).permute(0, 3, 1, 2)
        items = [
            Item(f"{dataset.classes[label]}/{index:05}.png", image, label)
            for index, (image, label) in enumerate(zip(images, dataset.targets, strict=True))
        ]
        listings.append(Listing(items, dataset.classes))
    return Splits(*listings)
