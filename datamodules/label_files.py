"""Find the label tables that belong to a directory, and report those that are not used."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from bench.common.errors import DataError
from datamodules.image_files import list_files, list_subdirectories
from datamodules.label_table import LabelTable, NoHeaderError, read_label_table
from datamodules.registry import EMBEDDED_IMAGE_SUFFIXES
from datamodules.split_directories import (
    KAGGLE_IMAGENET_DIRECTORY,
    get_split_root,
    parse_split_name,
)

log = logging.getLogger(__name__)

TABLE_NAMES = ("labels", "images", "dev_dataset")  # Such a file must be a valid table.
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
OTHER_LABEL_SUFFIXES = (".txt", ".json", ".mat", ".npy", ".xml", *EMBEDDED_IMAGE_SUFFIXES)
LABEL_NAME_PATTERN = re.compile("label|annot|truth|solution|meta|class|list|^gt$|^images$")
PLACEHOLDER_NAMES = ("sample_submission", "samplesubmission", "loc_sample_submission")  # Kaggle's.
MAX_REPORTED_FILES = 5


def find_label_tables(directory: Path) -> list[LabelTable]:
    """Return the label tables in `directory`: only the standard ones, if there are any."""
    tables, files = [], list_files(directory)
    for file in filter(_may_be_table, files):
        try:
            tables.append(read_label_table(file))
        except NoHeaderError:
            if file.stem.lower() in TABLE_NAMES:
                raise
    for file in [] if tables else files:
        if file.stem.lower() in TABLE_NAMES and file.suffix.lower() in SPREADSHEET_SUFFIXES:
            raise DataError(f"Save the label table {file} as CSV.")
    return [table for table in tables if table.is_standard] or tables


def find_adjacent_table(directory: Path) -> LabelTable | None:
    """Return the table beside the split `directory` that is named after it, such as val.txt."""
    if not (split := parse_split_name(directory.resolve().name)):
        return None
    for parent in _list_parents(directory):
        for file in list_files(parent):
            if parse_split_name(file.stem) == split and _may_be_table(file):
                try:
                    return read_label_table(file)
                except NoHeaderError:
                    continue
    return None


def find_image_directory(table: LabelTable) -> Path:
    """Return the directory to search for the images of `table`: its own, or that of its split."""
    root = get_split_root(table.path.parent)
    if (split := parse_split_name(table.path.stem)) and not table.is_standard:
        names = [name for name in list_subdirectories(root) if parse_split_name(name) == split]
        if len(names) == 1:
            return root / names[0]
    return root


def warn_unused_label_files(
    directory: Path, used_files: Collection[Path | None], is_labeled: bool
) -> None:
    """Log the files that may hold labels of the images in `directory` and are not `used_files`."""
    if not directory.is_dir():  # The user has named the table.
        return
    used = {file.resolve() for file in used_files if file}
    root = get_split_root(directory)
    subdirectories = [root / name for name in list_subdirectories(root)]
    # Class directories may hold a file per image or class, such as bounding boxes.
    if is_labeled and len(subdirectories) > 1:
        subdirectories = [
            path for path in subdirectories if _has_label_name(path.name) or path.name == "images"
        ]
    files = [file for path in (directory, *subdirectories) for file in list_files(path)]
    files += [
        file
        for parent in _list_parents(directory)
        for file in list_files(parent)
        if (_has_same_split(file, directory) if is_labeled else _has_label_name(file.stem))
    ]
    unused = [
        file for file in files if _may_hold_labels(file, is_labeled) and file.resolve() not in used
    ]
    if unused:
        log.warning(
            "data=%s has %s: %s. To read a table with the columns filename and label, set "
            "data=FILE.",
            directory,
            "label files that are ignored" if is_labeled else "no labels; these files are ignored",
            _format_paths(unused),
        )


def _list_parents(directory: Path) -> list[Path]:
    """Return the parent of `directory`, preceded by the root of Kaggle's layout if it is in one."""
    parent, depth = directory.resolve().parent, len(KAGGLE_IMAGENET_DIRECTORY.parts)
    is_kaggle = parent.parts[-depth:] == KAGGLE_IMAGENET_DIRECTORY.parts
    return [parent.parents[depth - 1], parent] if is_kaggle else [parent]


def _has_label_name(name: str) -> bool:
    return bool(LABEL_NAME_PATTERN.search(name.lower()) or parse_split_name(name))


def _has_same_split(file: Path, directory: Path) -> bool:
    split = parse_split_name(file.stem)
    return bool(split) and split == parse_split_name(directory.resolve().name)


def _may_be_table(file: Path) -> bool:
    suffix = file.suffix.lower()
    is_table = suffix in TABLE_SUFFIXES or (suffix == ".txt" and _has_label_name(file.stem))
    return is_table and file.stem.lower() not in PLACEHOLDER_NAMES


def _may_hold_labels(file: Path, is_labeled: bool) -> bool:
    suffix = file.suffix.lower()
    if suffix in OTHER_LABEL_SUFFIXES:
        is_prose = file.stem.lower().startswith(("readme", "licen"))
        return _has_label_name(file.stem) or not (is_labeled or is_prose)
    return suffix in (*TABLE_SUFFIXES, *SPREADSHEET_SUFFIXES)


def _format_paths(paths: list[Path]) -> str:
    omitted_count = len(paths) - MAX_REPORTED_FILES
    text = ", ".join(map(str, paths[:MAX_REPORTED_FILES]))
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
