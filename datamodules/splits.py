"""Split a labeled data set into training and test images."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from bench.common.errors import DataError
from datamodules.discovery import (
    Item,
    Listing,
    Splits,
    has_labels,
    list_directory,
    list_table_images,
    select_held_out_directory,
    select_split_table,
)
from datamodules.label_files import find_adjacent_table, find_label_tables
from datamodules.split_directories import HELD_OUT_NAMES, TRAINING_NAMES, find_split_directories

log = logging.getLogger(__name__)

HOLDOUT_MODULUS = 5  # An image is held out if this divides the hash of its name.


def split_directory(path: Path) -> Splits:
    """Return the splits in `path`, or else hold out images. Both use the training class indices."""
    train, held_out = find_split_directories(path)
    test = select_held_out_directory(held_out)
    tables = find_label_tables(path) if path.is_dir() and not (test and has_labels(test)) else []
    train_table = select_split_table(tables, TRAINING_NAMES)
    test_table = select_split_table(tables, HELD_OUT_NAMES)
    if train_table and test_table:
        training, testing = list_table_images(train_table), list_table_images(test_table)
    elif train and test and not tables:
        testing = _list_labeled_images(test)
        # Class directories have names, which cannot be matched to the indices of a test table.
        table = None if testing.class_directories else find_adjacent_table(train)
        training = list_table_images(table, train) if table else _list_labeled_images(train)
    else:
        split = train or test
        source = split if split and (not tables or has_labels(split)) else path
        return hold_out_by_name(_list_labeled_images(source), path)
    return Splits(training, remap_labels(testing, training.class_directories, test or path))


def hold_out_by_name(listing: Listing, path: Path | str) -> Splits:
    """Split `listing`, the images of the data set `path`, into training and test images."""
    train: list[Item] = []
    test: list[Item] = []
    for item in listing.items:
        # By name only, so that neither the seed nor a new file moves an image to the other split.
        name_hash = int.from_bytes(hashlib.sha256(item.name.encode(errors="replace")).digest())
        (train if name_hash % HOLDOUT_MODULUS else test).append(item)
    count = len(listing.items)
    if not train or not test:
        raise DataError(f"{path} has too few images ({count}) to split. Add train/ and test/.")
    log.info("%s has no train/ and test/: %d of %d images are held out.", path, len(test), count)
    return Splits(replace(listing, items=train), replace(listing, items=test))


def _list_labeled_images(path: Path) -> Listing:
    listing = list_directory(path)
    if not listing.is_labeled:
        raise DataError(f"{path} has no labels: it needs one directory per class, or a labels.csv.")
    return listing


def remap_labels(test: Listing, training_classes: list[str], path: Path) -> Listing:
    """Return `test`, the images of `path`, with labels that index `training_classes`."""
    if bool(training_classes) != bool(test.class_directories):
        layout = "class names" if training_classes else "class indices"
        raise DataError(f"{path} must be labeled by {layout}, like the training split.")
    if not training_classes:
        return test
    labels = {name: index for index, name in enumerate(training_classes)}
    items = []
    for item in test.items:
        name = test.class_directories[item.label or 0]
        if name not in labels:
            raise DataError(f"{path} has the class {name!r}, which the training split lacks.")
        target = None if item.target is None else labels.get(test.class_directories[item.target])
        items.append(replace(item, label=labels[name], target=target))
    return replace(test, items=items, class_directories=training_classes)
