"""Resolve the `data` setting: a built-in name, a path or an in-memory object."""

from importlib import metadata
from pathlib import Path

from bench.common.errors import DataError
from bench.common.objects import is_object_reference, resolve_object
from datamodules.cifar import find_cifar100, read_cifar100
from datamodules.digits import read_digits
from datamodules.discovery import Item, Listing, Splits, list_directory
from datamodules.download import (
    NIPS2017,
    download_dataset,
    get_cache_directory,
    get_nips2017_directory,
)
from datamodules.label_files import warn_unused_label_files
from datamodules.npz import read_npz
from datamodules.parquet import find_parquet_files, read_parquet
from datamodules.registry import BUILT_IN_DATASETS
from datamodules.splits import hold_out_by_name, split_directory

SAMPLE_IMAGE_NAMES = {
    "scikit-image": ["chelsea", "coffee", "motorcycle_left", "rocket", "astronaut", "camera"],
    "scikit-learn": ["china", "flower"],
}


def list_data(data: str) -> Listing:
    """List the images of the setting `data`: its test split, if it has splits."""
    dataset = _resolve_dataset(data)
    if isinstance(dataset, Path):
        listing = list_directory(dataset)
        warn_unused_label_files(dataset, [listing.table_path], listing.is_labeled)
        return listing
    return dataset.test if isinstance(dataset, Splits) else dataset


def list_splits(data: str) -> Splits:
    """List the training and test images of the setting `data`, which must be labeled."""
    dataset = _resolve_dataset(data)
    if isinstance(dataset, Path):
        splits = split_directory(dataset)
        warn_unused_label_files(dataset, [split.table_path for split in splits], is_labeled=True)
        return splits
    if not all(
        split.is_labeled for split in (dataset if isinstance(dataset, Splits) else [dataset])
    ):
        raise DataError(f"data={data} has no labels. Try data=digits.")
    return dataset if isinstance(dataset, Splits) else hold_out_by_name(dataset, data)


def _resolve_dataset(data: str) -> Path | Listing | Splits:
    if is_object_reference(data):
        return resolve_object(data)
    if (
        data in BUILT_IN_DATASETS
        and Path(data).is_dir()
        and Path(data).resolve() != get_cache_directory() / data
    ):
        raise DataError(
            f"data={data} is both a built-in data set and a local directory. "
            f"Set data=./{data} for the directory."
        )
    if data == "samples":
        paths = [path for package in SAMPLE_IMAGE_NAMES for path in _find_sample_images(package)]
        return Listing([Item(path.name, path, None) for path in paths], side=299)
    if data == "nips2017":
        return download_dataset(NIPS2017, get_nips2017_directory())
    if data == "digits":
        return read_digits()
    if data == "cifar100":
        return read_cifar100(get_cache_directory() / data, download=True)
    path = Path(data).expanduser()
    if not path.exists():
        raise DataError(
            f"data={data} is neither a directory, a file nor one of {', '.join(BUILT_IN_DATASETS)}."
        )
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_npz(path)
    if files := find_parquet_files(path):
        return read_parquet(files)
    root = find_cifar100(path.resolve())
    return read_cifar100(root, download=False) if root else path


def _find_sample_images(package: str) -> list[Path]:
    """Search the metadata of `package`: the files move between releases, and it imports slowly."""
    files = metadata.files(package) or []
    images = {file.stem: file for file in files if file.suffix in (".png", ".jpg")}
    return [Path(images[name].locate()) for name in SAMPLE_IMAGE_NAMES[package]]
