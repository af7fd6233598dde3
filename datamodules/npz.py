"""Read images and labels from a NumPy .npz archive, without pickle."""

import logging
import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.common.arrays import Array
from bench.common.errors import DataError
from datamodules.discovery import Listing, Splits
from datamodules.in_memory import MAX_BYTES, MAX_IMAGE_COUNT, list_rows
from datamodules.split_directories import HELD_OUT_NAMES, TRAINING_NAMES

log = logging.getLogger(__name__)

IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr0")
LABEL_KEYS = ("labels", "label", "y", "arr1")
TARGET_KEYS = ("targets", "target")  # The labels, if there are no others.
MAX_COMPRESSION_RATIO = 100  # Real images reach about 30, as sparse float64 arrays.
ALWAYS_ALLOWED_BYTES = 2**26


def read_npz(path: Path) -> Listing | Splits:
    """Return the images of `path`, as splits if it has keys such as x_train and x_test."""
    arrays = _load_arrays(path)
    train, test = (
        next(filter(None, (_find_keys(arrays, split) for split in splits)), [])
        for splits in (TRAINING_NAMES, (*HELD_OUT_NAMES, ""))
    )
    if not (key_groups := [keys for keys in (train, test) if keys]):
        raise DataError(
            f"{path} has no array named images or x; it has {', '.join(arrays) or 'none'}."
        )
    if unused_keys := [key for key in arrays if key not in train + test]:
        log.warning("%s: the arrays %s are not used.", path, ", ".join(unused_keys))
    text_arrays = [
        arrays[key].astype(str).ravel()
        for keys in key_groups
        for key in keys[1:]
        if arrays[key].dtype.kind in "SU"
    ]
    class_names = np.unique(np.concatenate(text_arrays)).tolist() if text_arrays else []
    listings = []
    for keys in key_groups:
        classes = [_convert_classes(arrays[key], class_names) for key in keys[1:]]
        try:
            listing = list_rows((arrays[keys[0]], *classes))
        except DataError as error:
            raise DataError(f"{path} ({', '.join(keys)}): {error}") from error
        listings.append(replace(listing, class_directories=class_names if classes else []))
    return Splits(*listings) if train and test else listings[0]


def _load_arrays(path: Path) -> dict[str, Array]:
    limit = min(MAX_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size))
    try:
        with zipfile.ZipFile(path) as archive:
            members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
            # zipfile stops at the declared size only for the two methods that NumPy writes.
            if any(info.compress_type > zipfile.ZIP_DEFLATED for info in members):
                raise ValueError("its compression method is not NumPy's")
            if (byte_count := sum(info.file_size for info in members)) > limit:
                raise ValueError(f"it expands to {byte_count:,} bytes; the limit is {limit:,}")
            arrays = {}
            for info in members:
                with archive.open(info) as file:
                    array = np.atleast_1d(np.lib.format.read_array(file, allow_pickle=False))
                if len(array) > MAX_IMAGE_COUNT:
                    raise ValueError(f"{info.filename} has more than {MAX_IMAGE_COUNT:,} rows")
                arrays[info.filename.removesuffix(".npy")] = array
            return arrays
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.error, zlib.error) as error:
        raise DataError(f"Cannot read {path} as .npz: {str(error).rstrip('.')}.") from error


def _find_keys(arrays: dict[str, Array], split: str) -> list[str]:
    """Return the keys of the images, labels and targets of `split`, or [] if it has no images."""
    keys = {re.sub(r"[\s_-]", "", key).lower(): key for key in arrays}
    images, labels, targets = (
        [keys[form] for name in names for form in (name + split, split + name) if form in keys][:1]
        for names in (IMAGE_KEYS, LABEL_KEYS, TARGET_KEYS)
    )
    return images and images + labels + targets


def _convert_classes(classes: Array, class_names: list[str]) -> Array:
    """Return names, one-hot rows and integral floats as indices, and other `classes` unchanged."""
    if classes.dtype.kind in "SU":
        return np.searchsorted(class_names, classes.astype(str))
    is_binary_matrix = classes.ndim == 2 and classes.shape[1] > 1 and np.isin(classes, (0, 1)).all()
    if is_binary_matrix and (classes.sum(1) == 1).all():
        return classes.argmax(1)
    if classes.dtype.kind == "f" and np.isfinite(classes).all() and not (classes % 1).any():
        return classes.astype(np.int64)
    return classes
